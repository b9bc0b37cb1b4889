"""How `outrider serve` handles Ctrl-C, SIGTERM and SIGHUP, which all stop the server in the same way."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def on_interrupt(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, handler)


@contextmanager
def deferred_interrupts() -> Iterator[None]:
    """Raises KeyboardInterrupt only when the block has ended."""
    received: list[int] = []
    on_interrupt(lambda number, _: received.append(number))
    try:
        yield
    finally:
        on_interrupt(signal.default_int_handler)
    if received:
        raise KeyboardInterrupt
