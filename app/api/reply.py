"""One response under way: its generations, and their outputs as one body or as a stream."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Protocol

from app.api.pace import Pace
from app.api.rendering import Json, Renderer
from engine.errors import RequestError
from engine.rounds.request import Generation, Output


class Generator(Protocol):
    async def ready(self) -> bool: ...

    def start(self, generation: Generation, sink: Callable[[Output | RequestError], None]) -> None:
        """The sink's first output is empty, and says that the request is admitted."""

    def cancel(self, request_id: str) -> None:
        """Does nothing if the request has ended."""


class Reply:
    """Rounds never wait for its reader: outputs that are waiting are joined into one."""

    def __init__(self, generations: Sequence[Generation], renderer: Renderer) -> None:
        self._generations, self._renderer = generations, renderer
        self._unadmitted = set(range(len(generations)))
        self._unended = len(generations)
        self._unread: dict[int, list[Output]] = {}
        self._error: RequestError | None = None
        self._news = asyncio.Event()
        self._eager = False  # whether any output is news, or only the last

    @asynccontextmanager
    async def generating(self, generator: Generator) -> AsyncIterator[None]:
        """Raises RequestError, while an HTTP status can still say so, if any part is refused.

        However the block ends, no generation outlives it.
        """
        try:
            for index, generation in enumerate(self._generations):
                generator.start(generation, partial(self._receive, index))
            await self._wait_until(lambda: not self._unadmitted)
            if self._error:
                raise self._error
            yield
        finally:
            for generation in self._generations:
                generator.cancel(generation.id)

    async def whole(self) -> Json:
        await self._wait_until(lambda: not self._unended)
        if self._error:
            raise self._error
        return self._renderer.whole(self._take())

    async def events(self, pace: Pace) -> AsyncGenerator[str, None]:
        with pace.stream():
            if opening := self._renderer.opening():
                yield opening
            while True:
                self._eager = True
                await self._wait_until(lambda: bool(self._unread))
                self._eager, events = False, self._renderer.events(self._take())
                if self._error or not self._unended:
                    break
                if events:
                    yield events
                    await self._rest(pace.gap())
        yield events + self._renderer.closing(self._error)

    def _receive(self, index: int, item: Output | RequestError) -> None:
        if isinstance(item, RequestError):
            self._error = self._error or item
        elif not (item.tokens or item.ending):
            self._unadmitted.discard(index)
        else:
            self._unread.setdefault(index, []).append(item)
            self._unended -= item.ending is not None
            if self._unended and not self._eager:
                return
        self._news.set()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not (self._error or condition()):
            self._news.clear()
            await self._news.wait()

    async def _rest(self, seconds: float) -> None:
        """The end of the response, or an error, does not wait."""
        if self._unended and not self._error:
            self._news.clear()
            timer = asyncio.get_running_loop().call_later(seconds, self._news.set)
            await self._news.wait()
            timer.cancel()

    def _take(self) -> dict[int, Output]:
        outputs, self._unread = {index: Output.join(own) for index, own in self._unread.items()}, {}
        return outputs
