"""`outrider check`."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import click

from app.bench import prompts as prompt_files
from app.bench.errors import BenchError
from app.check import Check, Comparison
from app.remote import Remote, RemoteError


@click.command(context_settings={"show_default": True})
@click.option("--url", required=True, help="The server.")
@click.option(
    "--prompts",
    "prompt_file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="As for `bench`.",
)
@click.option("--num-prompts", type=click.IntRange(1), default=6)
@click.option("--max-tokens", type=click.IntRange(4), default=32)
@click.option("--api-key", envvar="OUTRIDER_API_KEY")
@click.option("--json", "as_json", is_flag=True, help="Print the comparisons as JSON.")
def check(
    url: str, prompt_file: Path | None, num_prompts: int, max_tokens: int, api_key: str | None, as_json: bool
) -> None:
    """Show that speculation leaves this deployment's answers unchanged. Exits with 1 if it cannot."""
    comparisons = []
    try:
        prompts = prompt_files.select(
            prompt_files.read(prompt_file) if prompt_file else prompt_files.BUILT_IN, num_prompts
        )
        checking = Check(Remote(url, api_key), max_tokens)
        for comparison in checking.run([prompt.text for prompt in prompts]):
            comparisons.append(comparison)
            click.echo(_describe(comparison), err=as_json)
    except (BenchError, RemoteError) as error:
        raise click.ClickException(str(error)) from None
    outcomes, accepted = (
        Counter(each.outcome for each in comparisons),
        sum(each.accepted for each in comparisons),
    )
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


def _describe(each: Comparison) -> str:
    where = "" if each.position is None else f" at token {each.position + 1}"
    gap = "" if each.gap is None else f", scores {each.gap:.4f} apart"
    return (
        f"prompt {each.prompt}, temperature {each.temperature:g}, depth {each.depth}: "
        f"{each.outcome.replace('_', '-')}{where}{gap} ({each.accepted} accepted)"
    )
