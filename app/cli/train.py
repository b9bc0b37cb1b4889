"""`outrider train`."""

import json
import math
import shlex
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from app.bench import prompts as prompt_files
from app.bench.errors import BenchError
from engine.errors import ConfigError, RequestError

if TYPE_CHECKING:
    from proposers.training.run import Outcome, Show

_LINE_SECONDS = 15.0  # between lines of progress, where there is no terminal


@click.command(context_settings={"show_default": True})
@click.argument("model")
@click.option("--method", type=click.Choice(["mtp"]), default="mtp", help="The kind of head to train.")
@click.option(
    "--prompts",
    "prompt_file",
    required=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Prompts like those that you serve, as for `bench`.",
)
@click.option(
    "--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="The head's folder."
)
@click.option(
    "--minutes",
    type=click.FloatRange(0, 10**6, min_open=True),
    default=30.0,
    help="The time budget, including earlier runs in the same folder.",
)
@click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda"]),
    default="auto",
    help="auto takes a GPU if there is one.",
)
@click.option("--completions", is_flag=True, help="Take prompts as they are, not as chats.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def train(
    model: str,
    method: str,
    prompt_file: Path,
    out: Path,
    minutes: float,
    device: str,
    completions: bool,
    as_json: bool,
) -> None:
    """Fit a head to MODEL, from its own answers to your prompts. Run it again to resume."""
    began, console, printed = time.monotonic(), Console(stderr=True), [-_LINE_SECONDS]
    if math.isnan(minutes):
        raise click.BadParameter("nan is not a number.", param_hint="--minutes")
    columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}")
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        texts = [prompt.text for prompt in prompt_files.read(prompt_file)]
        with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
            task = bar.add_task("starting", total=60 * minutes)

            def show(seconds: float, doing: str) -> None:
                bar.update(task, completed=seconds, description=doing)
                if not console.is_terminal and seconds >= printed[0] + _LINE_SECONDS:
                    printed[0] = seconds
                    click.echo(f"{seconds / 60:.1f} of {minutes:g} minutes, {doing}", err=True)

            outcome = _train(model, texts, out, 60 * minutes, device, completions, show, began)
    except (BenchError, ConfigError, RequestError, ArithmeticError, OSError) as error:
        raise click.ClickException(str(error)) from None
    except KeyboardInterrupt:
        raise click.ClickException("Interrupted. The same command resumes from here.") from None
    finally:
        signal.signal(signal.SIGTERM, previous)
    _report(outcome, out, as_json)


def _train(
    model: str,
    texts: list[str],
    out: Path,
    budget: float,
    device: str,
    completions: bool,
    show: "Show",
    began: float,
) -> "Outcome":
    import torch

    from engine.model import describe
    from engine.model.spec import Runtime
    from engine.model.tokenizer import load_tokenizer
    from proposers.training.run import Run

    tokenizer = load_tokenizer(model)
    spec = describe.describe(model, tokenizer)
    chat = not completions and bool(tokenizer.chat_template)
    if chat:
        chats = [[{"role": "user", "content": text}] for text in texts]
        texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    prompts = tokenizer(texts, add_special_tokens=not chat, verbose=False)["input_ids"]
    device = ("cuda" if torch.cuda.is_available() else "cpu") if device == "auto" else device
    return Run(spec, Runtime(device=device, kv_cache_tokens=20480), prompts, out, show, began).complete(
        budget
    )


def _report(outcome: "Outcome", out: Path, as_json: bool) -> None:
    from engine.stats.counts import ratio
    from proposers.training.run import DEPTH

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
    setting = json.dumps({"method": "mtp", "model": str(out.resolve())})
    click.echo(f"Serve it with --speculative-config {shlex.quote(setting)}")
