"""How often a stream may send a chunk."""

from collections.abc import Iterator
from contextlib import contextmanager

_CHUNKS_PER_SECOND = 400
_LONGEST_GAP_SECONDS = 0.1


class Pace:
    """Shares an ingress's chunks among its streams.

    Serve's proxy takes every chunk that it is given, however far behind it or its client is, and
    each costs about a millisecond of CPU. Tokens that come sooner than a stream's turn are joined.
    """

    def __init__(self) -> None:
        self._streams = 0

    @contextmanager
    def stream(self) -> Iterator[None]:
        self._streams += 1
        try:
            yield
        finally:
            self._streams -= 1

    def gap(self) -> float:
        return min(_LONGEST_GAP_SECONDS, self._streams / _CHUNKS_PER_SECOND)
