"""Limits how often streams send chunks, and how much of the event loop long responses take."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager

_CHUNKS_PER_SECOND = min(400, 60 * (os.cpu_count() or 1))
_LONGEST_GAP_SECONDS = 0.2
_SLICE_REST_SECONDS = 0.001


class StreamThrottle:
    """Shares one ingress's budget of chunks per second among its open streams.

    Each chunk, however small, costs Ray Serve CPU time that decoding needs. Tokens that arrive during a
    stream's `gap` are joined into its next chunk.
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
        """Waits before a long response serialises its next slice. All responses queue on one lock."""
        async with self._slicing:
            await asyncio.sleep(_SLICE_REST_SECONDS)
