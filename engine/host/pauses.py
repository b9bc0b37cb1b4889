"""Lets a long job on the models' thread, such as loading a drafter, pause while requests are served.

The job and the rounds never run at the same time, so they can share a device and its kernels.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic

_SLICE_SECONDS = 0.05  # The job works at least this long between two pauses.
_LONGEST_PAUSE_SECONDS = 1.0

_pause: ContextVar[Callable[[], None] | None] = ContextVar("pause", default=None)


def pause_point() -> None:
    """Marks a place where a job may pause. It must not be inside a capture or a measurement."""
    if pause := _pause.get():
        pause()


@contextmanager
def pausing(serve: Callable[[], bool]) -> Iterator[None]:
    """Gives up to half of the time to `serve`, which does one piece of work or returns False if idle."""
    resumed = monotonic()

    def pause() -> None:
        nonlocal resumed
        if (worked := monotonic() - resumed) < _SLICE_SECONDS:
            return
        until, token = monotonic() + min(worked, _LONGEST_PAUSE_SECONDS), _pause.set(None)
        while serve() and monotonic() < until:
            pass
        _pause.reset(token)
        resumed = monotonic()

    token = _pause.set(pause)
    try:
        yield
    finally:
        _pause.reset(token)
