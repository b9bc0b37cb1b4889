"""`outrider bench`: measures the speed of running servers, with and without speculation."""

import asyncio
import json
from pathlib import Path

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from app.bench import prompts as prompt_files
from app.bench.client import BenchSettings
from app.bench.display import check_plot, plot, printable, show
from app.bench.report import PLAIN, SPECULATIVE, BenchReport
from app.bench.run import find_arms, run
from app.cli.options import FILE, NEW_FILE, FiniteRange, prompts_option, skip_option
from app.cli.results import print_result
from app.files.reading import read_prompts


@click.command(context_settings={"show_default": True})
@click.option("--url", help="The server. Outrider is run with and without speculation.")
@click.option("--peer", "peers", multiple=True, metavar="[NAME=]URL", help="Another server, run as it is.")
@prompts_option(help="A prompt on each line, CSV, or JSON or JSONL of prompts, chats or batch requests.")
@click.option("--num-prompts", type=click.IntRange(1), help="Take this many, evenly from the categories.")
@skip_option(help="Leave out the first prompts of each category.")
@click.option("--max-tokens", type=click.IntRange(2), default=128, help="The most tokens of each answer.")
@click.option("--temperature", type=FiniteRange(0), default=0.0, help="Of every request; 0 is greedy.")
@click.option("--concurrency", type=click.IntRange(1, 100_000), default=1, help="Requests under way at once.")
@click.option(
    "--arm",
    "variants",
    multiple=True,
    default=[PLAIN, SPECULATIVE],
    help="How to ask Outrider: plain, speculative, auto, a fixed depth, or one proposer's name.",
)
@click.option("--ignore-eos", is_flag=True, help="Always generate --max-tokens.")
@click.option(
    "--reuse-prefill",
    is_flag=True,
    help="Let later arms find the prompt cached: quicker, but only decoding compares.",
)
@click.option("--completions", is_flag=True, help="Send prompts as they are, not as chats.")
@click.option("--model", help="The model to ask for.  [default: the first that a server lists]")
@click.option("--api-key", envvar="OUTRIDER_API_KEY", help="Sent to --url only.")
@click.option("--merge", "earlier", type=FILE, multiple=True, help="Add a report saved from --json.")
@click.option("--plot", "picture", type=NEW_FILE, help="Draw the result to this PNG or SVG file.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def bench(
    url: str | None,
    peers: tuple[str, ...],
    prompt_file: Path | None,
    num_prompts: int | None,
    skip: int,
    variants: tuple[str, ...],
    model: str | None,
    api_key: str | None,
    earlier: tuple[Path, ...],
    picture: Path | None,
    as_json: bool,
    **settings: object,
) -> None:
    """Measure speed and acceptance per category, with the arms taking turns."""
    if not (url or peers or earlier):
        raise click.UsageError("Give --url, --peer or --merge.")

    async def measure(report: BenchReport) -> None:
        prompts = read_prompts(prompt_file) if prompt_file else prompt_files.BUILT_IN
        prompts = prompt_files.select(prompts, num_prompts, skip)
        if report.settings.completions:
            for prompt in prompts:
                prompt.bare_text("--completions")
        arms = await find_arms(url, peers, variants, model, api_key)
        names = ", ".join(arm.name for arm in arms)
        click.echo(f"Warming up, then sending {len(prompts)} prompts to each of: {names}.", err=True)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        console = Console(stderr=True)
        with Progress(
            *columns, console=console, auto_refresh=False, disable=not console.is_terminal
        ) as progress:
            total = len(prompts) * len(arms)
            task = progress.add_task("Measuring", total=total)

            def advance() -> None:
                progress.update(task, advance=1, refresh=True)
                if not console.is_terminal:
                    click.echo(f"{progress.tasks[0].completed:.0f}/{total} requests", err=True)

            await run(arms, prompts, report, advance)

    interrupted = False
    if picture:
        check_plot(picture)
    saved = [BenchReport.load(path) for path in earlier]
    report = BenchReport(settings=BenchSettings.model_validate(settings)) if url or peers else saved.pop(0)
    for other in saved:
        report.merge(other)
    if url or peers:
        merged = len(report.samples)
        try:
            asyncio.run(measure(report))
        except KeyboardInterrupt:
            if len(report.samples) == merged:
                raise
            interrupted = True
    try:
        print_result(lambda: _print(report, as_json))
    finally:
        if picture:
            plot(report, picture)
    if interrupted:
        raise click.ClickException("Interrupted. The report has the requests that had ended.")
    if report.failures:
        first = printable(report.failures[0])
        raise click.ClickException(
            f"{len(report.failures)} requests failed and are left out. The first: {first}"
        )


def _print(report: BenchReport, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(report.to_json(), indent=1))
    else:
        show(report, Console())
