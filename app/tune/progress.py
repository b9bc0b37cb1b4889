"""Shows the progress of `outrider tune` on standard error."""

import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.text import Text

from app.bench.display import printable

_LINE_SECONDS = 15.0  # the interval between progress lines when there is no terminal


class ProgressBar:
    """A bar that redraws only when it is updated, since a refresh thread would disturb the timings."""

    def __init__(self) -> None:
        self._console = console = Console(stderr=True)
        columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
        self.bar = Progress(
            *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
        )
        self._task, self._doing, self._said = self.bar.add_task("", total=1), "", 0.0

    def say(self, line: str) -> None:
        self._console.print(Text(printable(line)), soft_wrap=True)

    def update(self, doing: str, share: float) -> None:
        self.bar.update(self._task, completed=share, description=printable(doing), refresh=True)
        now = time.monotonic()
        if not self._console.is_terminal and (doing != self._doing or now > self._said + _LINE_SECONDS):
            self.say(f"{doing}: {share:.0%}" if share else f"{doing}.")
            self._doing, self._said = doing, now
