"""Shows a benchmark's report as a table or as a bar chart."""

import tempfile
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from app.bench.report import PLAIN, BenchReport
from app.bench.saving import save_figure
from engine.errors import ConfigError


def _number(value: float | None, digits: int, unit: str = "") -> str:
    return "-" if value is None else f"{value:.{digits}f}{unit}"


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def show(report: BenchReport, console: Console) -> None:
    table = Table("category", "arm", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("n", "first\ntoken", "tokens/s", "speedup", "range", "accept.\nlength"):
        table.add_column(heading, justify="right", no_wrap=True)
    for category, arms in report.summary().items():
        for index, (arm, figures) in enumerate(arms.items()):
            spread, extremes = figures["tokens_per_second_stdev"], figures["speedup_range"]
            table.add_row(
                Text("" if index else printable(category)),
                Text(printable(arm)),
                str(figures["requests"]),
                _number(figures["time_to_first_token"], 2, "s"),
                _number(figures["tokens_per_second"], 1) + ("" if spread is None else f" ±{spread:.1f}"),
                "" if arm == PLAIN else _number(figures["speedup"], 2, "x"),
                "" if arm == PLAIN or not extremes else "{:.1f}-{:.1f}".format(*extremes),
                _number(figures["mean_acceptance_length"], 2),
            )
    console.print(table)
    totals = ", ".join(f"{arm} {_number(speed, 1)}" for arm, speed in report.throughput().items())
    console.print(
        Text(f"Tokens/s of {report.settings.concurrency} client(s), prefill included: {printable(totals)}")
    )


def check_plot(path: Path) -> None:
    """Raises now, before anything is measured, if `plot` would fail later."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ConfigError("--plot needs matplotlib, which the `plot` extra installs.") from None
    if path.suffix and path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ConfigError(f"The plot cannot be saved to {path}: name it .png or .svg.")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ConfigError(f"The plot cannot be saved to {path}: {error.strerror}.") from None


def plot(report: BenchReport, path: Path) -> None:
    from matplotlib.figure import Figure

    summary = report.summary()
    arms = list({arm: None for figures in summary.values() for arm in figures})
    figure = Figure(figsize=(10, 4), layout="constrained")
    axes, width = figure.subplots(), 0.84 / max(1, len(arms))
    for index, arm in enumerate(arms):
        speeds = [figures.get(arm, {}).get("tokens_per_second") or 0 for figures in summary.values()]
        places = [place + (index - (len(arms) - 1) / 2) * width for place in range(len(summary))]
        bars = axes.bar(places, speeds, width, label=arm.replace("$", r"\$"))
        axes.bar_label(bars, [f"{speed:.1f}" if speed else "" for speed in speeds], fontsize=7)
    axes.set_xticks(range(len(summary)), list(summary), parse_math=False)
    axes.set_ylabel("decode tokens/s")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=max(1, len(arms)), frameon=False)
    save_figure(figure, path)
