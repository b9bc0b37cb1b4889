"""Shows the ranking of `outrider tune` as a table or as a bar chart."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from app.bench.display import printable
from app.bench.saving import save_figure
from app.tune.report import SHARING_REVEALS, TuneReport


def _conditions(report: TuneReport) -> str:
    return (
        "One request at a time, on {hardware}: {prompts} prompts, {answer_tokens:,} tokens of answers, "
        "temperature {temperature:g}."
    ).format(**report.facts)


def _options(report: TuneReport) -> Iterator[str]:
    for score in report.choices:
        config = shlex.quote(json.dumps(score.candidate.portable()))
        yield f"A choice: --speculative-config {config} gives {score.speedup:.2f}x. {SHARING_REVEALS}"
    if learning := report.learning:
        before, after = learning.before, learning.after
        result = f"took it from {before.speedup:.2f}x to {after.speedup:.2f}x" if after else "gained nothing"
        yield f"Training {before.candidate.name} on {learning.requests} other prompts {result}."
    elif any(score.candidate.learner is not None for score in report.scores):
        yield "If your traffic is narrow, --learn FOLDER trains the best draft on it and shows the gain."


def show(report: TuneReport, console: Console) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("")
    table.add_column("candidate", overflow="fold")
    for heading in ("speedup", "error", "range", "tokens/s", "tokens\na round"):
        table.add_column(heading, justify="right", no_wrap=True)
    for place, score in enumerate(report.ranked, 1):
        figures, drafts = score.json(), bool(score.candidate.options)
        table.add_row(
            str(place),
            Text(printable(score.candidate.name)),
            f"{score.speedup:.2f}x",
            f"±{score.error:.2f}" if drafts and score.error is not None else "",
            "{:.1f}-{:.1f}".format(*figures["speedup_range"]) if drafts else "",
            f"{figures['tokens_per_second']:.1f}",
            f"{figures['tokens_per_round']:.2f}",
        )
    console.print(table)
    lines = [_conditions(report), *_options(report)]
    lines += [f"Failed: {each.name}. {cause}" for each, cause in report.failed]
    lines += [f"Skipped: {each.name}. {cause}" for each, cause in report.skipped]
    for line in lines:
        console.print(Text(printable(line)), soft_wrap=True)


def plot(report: TuneReport, path: Path) -> None:
    from matplotlib.figure import Figure

    ranked = report.ranked
    figure = Figure(figsize=(10, 1.5 + 0.45 * len(ranked)), layout="constrained")
    axes, places = figure.subplots(), range(len(ranked))
    errors = [score.error or 0.0 for score in ranked]
    axes.barh(places, [score.speedup for score in ranked], 0.6, xerr=errors, color="#9ecae1", capsize=4)
    for place, score in enumerate(ranked):
        axes.plot(score.speedups, [place] * len(score.speedups), ".", color="#08519c", alpha=0.5)
        axes.annotate(f"{score.speedup:.2f}x", (0, place), (4, 0), textcoords="offset points", va="center")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(places, [printable(score.candidate.name)[:70] for score in ranked], parse_math=False)
    axes.invert_yaxis()
    axes.set_xlabel("predicted speedup, with its standard error; a dot is one prompt")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(_conditions(report), fontsize=10, parse_math=False)
    save_figure(figure, path)
