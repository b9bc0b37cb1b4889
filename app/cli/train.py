"""The `outrider train` command: its flags, its progress bar and its printed result."""

import contextlib
import json
import shlex
import signal
import sys
import textwrap
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from app.cli.options import FOLDER, FiniteRange, device_option, prompts_option
from app.cli.results import print_result
from app.files.prompt import Prompt, PromptError
from app.files.reading import read_prompts
from engine.errors import ConfigError, RequestError

if TYPE_CHECKING:
    from proposers.training.offline.run import Show, TrainingResult

_LINE_SECONDS = 15.0  # the interval between progress lines when there is no terminal
_RESUMES = "Once that is mended, the same command resumes from what was saved."


@click.command(context_settings={"show_default": True})
@click.argument("model")
@click.option("--method", type=click.Choice(["mtp"]), default="mtp", help="The kind of head to train.")
@prompts_option(required=True, help="Prompts like those that you serve, as for `bench`.")
@click.option("--out", required=True, type=FOLDER, help="The head's folder.")
@click.option(
    "--work-dir",
    type=FOLDER,
    help="Where the prompts and answers are kept, so that a run can resume.  [default: OUT.training]",
)
@click.option(
    "--minutes",
    type=FiniteRange(0, 10**6, min_open=True),
    default=30.0,
    help="The time budget, including earlier runs in the same folder.",
)
@device_option(help="auto takes a GPU if there is one.")
@click.option("--completions", is_flag=True, help="Take prompts as they are, not as chats.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def train(
    model: str,
    method: str,
    prompt_file: Path,
    out: Path,
    work_dir: Path | None,
    minutes: float,
    device: str,
    completions: bool,
    as_json: bool,
) -> None:
    """Fit a head to MODEL, from its own answers to your prompts. Run it again to resume."""
    began, console, printed = time.monotonic(), Console(stderr=True), [-_LINE_SECONDS]
    columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}")
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        prompts = read_prompts(prompt_file)
        click.echo(f"Read {len(prompts):,} prompts. Opening {model}.", err=True)
        with (
            contextlib.redirect_stdout(sys.stderr),  # Libraries' output must not mix with the result.
            Progress(*columns, console=console, disable=not console.is_terminal) as bar,
        ):
            task = bar.add_task("starting", total=60 * minutes)

            def show(seconds: float, doing: str) -> None:
                bar.update(task, completed=seconds, description=doing)
                if not console.is_terminal and seconds >= printed[0] + _LINE_SECONDS:
                    printed[0] = seconds
                    click.echo(f"{seconds / 60:.1f} of {minutes:g} minutes, {doing}", err=True)

            outcome = _train(model, prompts, out, work_dir, 60 * minutes, device, completions, show, began)
    except (ConfigError, RequestError, OSError) as error:
        raise click.ClickException(str(error)) from None
    except KeyboardInterrupt:
        raise click.ClickException("Interrupted. The same command resumes from here.") from None
    finally:
        signal.signal(signal.SIGTERM, previous)
    print_result(lambda: _report(outcome, out, as_json))
    if outcome.write_error:
        raise click.ClickException(f"{outcome.write_error} {_RESUMES}")


def _train(
    model: str,
    prompts: list[Prompt],
    out: Path,
    work: Path | None,
    budget: float,
    device: str,
    completions: bool,
    show: "Show",
    began: float,
) -> "TrainingResult":
    import torch

    from engine.loader.tokenizer import load_tokenizer
    from engine.model.spec import Runtime
    from engine.native import describe
    from proposers.training.offline.run import TrainingRun
    from proposers.training.offline.run_folders import WriteError, default_work_folder

    tokenizer = load_tokenizer(model)
    spec = describe.describe(model, tokenizer)
    tokens = [_tokens(prompt, tokenizer, completions) for prompt in prompts]
    device = ("cuda" if torch.cuda.is_available() else "cpu") if device == "auto" else device
    work = work or default_work_folder(out)
    try:
        run = TrainingRun(spec, Runtime(device=device, kv_cache_tokens=20480), tokens, out, work, show, began)
        click.echo(f"Your prompts and their answers are kept in {work}, for resuming.", err=True)
        return run.complete(budget)
    except WriteError as error:
        raise ConfigError(f"{error} {_RESUMES}") from None
    except (torch.OutOfMemoryError, MemoryError):
        raise ConfigError(f"Memory ran out. Training needs all of {model} on one {device} device.") from None


def _tokens(prompt: Prompt, tokenizer: Any, completions: bool) -> list[int]:
    from jinja2 import TemplateError

    chat = bool(tokenizer.chat_template) and not (completions or prompt.completion)
    if not chat:
        text = prompt.bare_text("--completions" if completions else "a model with no chat template")
    else:
        try:
            text = tokenizer.apply_chat_template(
                prompt.messages, tools=list(prompt.tools) or None, add_generation_prompt=True, tokenize=False
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise PromptError(f"{prompt.origin}: the model's chat template refuses this: {error}") from None
    return list(tokenizer(text, add_special_tokens=not chat, verbose=False)["input_ids"])


def _report(outcome: "TrainingResult", out: Path, as_json: bool) -> None:
    from engine.stats.counts import ratio
    from proposers.training.offline.run import DEPTH

    scored, blind = outcome.acceptance, outcome.without_states
    figures: dict[str, Any] = {
        "minutes": outcome.seconds / 60,
        "training_tokens": outcome.tokens,
        "steps": outcome.steps,
        "prompts_set_aside": outcome.set_aside,
        "num_speculative_tokens": DEPTH,
        "tokens_per_round": ratio(scored.tokens, scored.rounds),
        "tokens_per_round_without_states": ratio(blind.tokens, blind.rounds),
        "acceptance_per_position": [count / scored.drafts for count in scored.accepted_per_position],
        **asdict(outcome.worth),
    }
    if as_json:
        click.echo(json.dumps(figures, indent=1))
        return
    click.echo(f"Trained on {outcome.tokens:,} tokens in {figures['minutes']:.1f} minutes.")
    click.echo(
        f"On {outcome.set_aside} prompts set aside, chains of {DEPTH} give "
        f"{figures['tokens_per_round'] or 1:.2f} "
        f"tokens per round ({figures['tokens_per_round_without_states'] or 1:.2f} with the "
        "hidden states zeroed)."
    )
    click.echo(f"\n{textwrap.fill(outcome.worth.verdict, 100)}\n{outcome.worth.advice}")
    if outcome.write_error:
        return
    setting = json.dumps({"method": "mtp", "model": str(out.resolve())})
    lead = "Serve it with" if outcome.worth.worth_serving else "To measure it all the same, serve it with"
    click.echo(f"{lead} --speculative-config {shlex.quote(setting)}")
