"""Logs the progress of downloads. A worker has no terminal, so the hub client would show no bar."""

import io
import time
from typing import Any

from tqdm import tqdm

from engine.logs import logger

_EVERY_SECONDS = 5.0


def logged_bars(subject: str) -> type[Any]:
    """A `tqdm_class` for the hub client. A download that ends within seconds logs nothing."""
    began = said = time.monotonic()
    bars: list[Any] = []  # The client has bars for bytes received and written, and either may be ahead.

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            options.update(file=io.StringIO(), disable=False)
            super().__init__(*args, **options)
            if self.unit == "B":
                bars.append(self)

        def update(self, n: float | None = 1) -> None:
            nonlocal said
            self.n += n or 0
            now, done = time.monotonic(), max((bar.n for bar in bars), default=0)
            if done and now - said >= _EVERY_SECONDS:
                said, total = now, max(done, *(bar.total or 0 for bar in bars))
                sizes = (tqdm.format_sizeof(size, "B") for size in (done, total))
                logger.info("Downloading %s: %s of %s after %.0f s.", subject, *sizes, now - began)

    return Bar
