"""`outrider check`: shows whether speculation or quantisation changes a model's output."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

import click
from click.core import ParameterSource

from app.bench import prompts as prompt_files
from app.check.speculation_check import AnswerComparison, SpeculationCheck
from app.cli.options import FILE, device_option, prompts_option
from app.config.quantization import NATIVE
from app.files.reading import read_prompts
from app.files.text import read_text
from app.server_client import ServerClient
from engine.model.spec import Runtime
from proposers.options import Dtype


@click.command(context_settings={"show_default": True})
@click.argument("model", required=False)
@click.option("--url", help="The server.")
@click.option("--quantization", "-q", type=click.Choice(NATIVE), help="Quantise MODEL as `serve` would.")
@click.option(
    "--original", help="The 16-bit model.  [default: MODEL with -q, or the one that its file names]"
)
@prompts_option(help="As for `bench`.")
@click.option(
    "--num-prompts",
    type=click.IntRange(1),
    help="How many prompts to take.  [default: 6 for a server, 12 for MODEL]",
)
@click.option(
    "--max-tokens",
    type=click.IntRange(4),
    help="The most tokens of each answer.  [default: 32 for a server, 96 for MODEL]",
)
@click.option("--text", "text_file", type=FILE, help="Score this text, and not answers to prompts.")
@click.option("--text-tokens", type=click.IntRange(1), default=1024, help="About how many of it to score.")
@click.option("--dtype", type=click.Choice(get_args(Dtype)), default="auto", help="Of both models.")
@device_option(help="Where MODEL runs; auto takes a GPU if there is one.")
@click.option("--api-key", envvar="OUTRIDER_API_KEY", help="The server's key.  [default: OUTRIDER_API_KEY]")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def check(
    model: str | None,
    url: str | None,
    prompt_file: Path | None,
    num_prompts: int | None,
    max_tokens: int | None,
    api_key: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Show what speculation or quantisation changes.

    With --url, show that speculation leaves that deployment's answers unchanged. Exits with 1 if it cannot.

    With MODEL, a GGUF file or a checkpoint with --quantization, measure its KL divergence from the 16-bit
    original, and how often their likeliest tokens agree.
    """
    context = click.get_current_context()
    if bool(model) == bool(url):
        raise click.UsageError("Give either --url, to check a server, or a quantised MODEL.")
    for each in context.command.params:
        given = context.get_parameter_source(str(each.name)) is ParameterSource.COMMANDLINE
        if url and given and each.name in options:
            raise click.UsageError(f"{each.opts[0]} is for a MODEL, and not for --url.")
        if options["text_file"] and given and each.name in ("prompt_file", "num_prompts", "max_tokens"):
            raise click.UsageError(f"{each.opts[0]} cannot be used with --text.")
    available = read_prompts(prompt_file) if prompt_file else prompt_files.BUILT_IN
    prompts = [
        each.bare_text("check") for each in prompt_files.select(available, num_prompts or (6 if url else 12))
    ]
    if model:
        _check_quality(model, prompts, max_tokens or 96, as_json, **options)
    elif url:
        _check_server(ServerClient(url, api_key), prompts, max_tokens or 32, as_json)


def _check_quality(
    model: str,
    prompts: list[str],
    max_tokens: int,
    as_json: bool,
    *,
    quantization: str | None,
    original: str | None,
    text_file: Path | None,
    text_tokens: int,
    dtype: str,
    device: str,
) -> None:
    text = read_text(text_file) if text_file else None
    import torch

    from app.check.quality import QualityCheck

    device = ("cuda" if torch.cuda.is_available() else "cpu") if device == "auto" else device
    checking = QualityCheck(model, original, Runtime(device, dtype, quantization, cuda_graphs=False))
    found = checking.on_prompts(prompts, max_tokens) if text is None else checking.on_text(text, text_tokens)
    if as_json:
        names = {"model": model, "quantization": quantization, "original": checking.original}
        click.echo(json.dumps(names | asdict(found), indent=1))
        return
    click.echo(
        f"{model}{f' in {quantization}' * bool(quantization)} against {checking.original}, "
        f"on {found.tokens:,} tokens:\n"
        f"KL divergence    {found.mean_kl:.5f} ± {found.standard_error:.5f}, "
        f"and {found.p99_kl:.5f} at the 99th percentile\n"
        f"Top-1 agreement  {found.top1_agreement:.1%}\n"
        f"Perplexity       {found.perplexity:.3f}, and the original's is {found.original_perplexity:.3f}"
    )


def _check_server(remote: ServerClient, prompts: list[str], max_tokens: int, as_json: bool) -> None:
    checking, comparisons = SpeculationCheck(remote, max_tokens), []
    for comparison in checking.run(prompts):
        comparisons.append(comparison)
        click.echo(_describe(comparison), err=as_json)
    outcomes = Counter(each.outcome for each in comparisons)
    accepted = sum(each.accepted for each in comparisons)
    if as_json:
        summary = {"passed": bool(accepted) and not outcomes["fault"], "tolerance": checking.tolerance}
        click.echo(json.dumps(summary | {"comparisons": list(map(asdict, comparisons))}, indent=1))
    if outcomes["fault"]:
        raise click.ClickException(
            f"Speculation changed {outcomes['fault']} of {len(comparisons)} answers by more "
            "than rounding explains."
        )
    if not accepted:
        raise click.ClickException(
            "No drafted token was accepted, so this shows nothing. Try other --prompts."
        )
    greedy = " Only greedy text is compared on the vLLM backend." * (len(checking.temperatures) == 1)
    click.echo(
        f"Passed: {outcomes['same']} answers were the same and {outcomes['near_tie']} parted "
        "at a floating-point "
        f"near-tie, with {accepted} drafted tokens accepted.{greedy}",
        err=as_json,
    )


def _describe(each: AnswerComparison) -> str:
    where = "" if each.position is None else f" at token {each.position + 1}"
    gap = "" if each.gap is None else f", scores {each.gap:.4f} apart"
    return (
        f"prompt {each.prompt}, temperature {each.temperature:g}, depth {each.depth}: "
        f"{each.outcome.replace('_', '-')}{where}{gap} ({each.accepted} accepted)"
    )
