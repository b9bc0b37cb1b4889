"""How often a stream may send a chunk, and a long reply make its next slice."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager

_CHUNKS_PER_SECOND = min(400, 60 * (os.cpu_count() or 1))
_LONGEST_GAP_SECONDS = 0.2
_SLICE_REST_SECONDS = 0.001


class Pace:
    """Shares an ingress's chunks among its streams.

    Each chunk costs Serve CPU that the rounds need, however small it is. Tokens that come sooner than a
    stream's turn are joined.
    """

    def __init__(self) -> None:
        self._streams = 0
        self._slicing = asyncio.Lock()

    @contextmanager
    def stream(self) -> Iterator[None]:
        self._streams += 1
        try:
            yield
        finally:
            self._streams -= 1

    def gap(self) -> float:
        return min(_LONGEST_GAP_SECONDS, self._streams / _CHUNKS_PER_SECOND)

    async def turn(self) -> None:
        """However many long replies there are, the event loop is left alone between any two slices."""
        async with self._slicing:
            await asyncio.sleep(_SLICE_REST_SECONDS)
