"""Runs one request's generations on the engine, and delivers their outputs as one body or as a stream."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain

from app.api.lazy_json import json_pieces, next_slice
from app.api.output_buffer import OutputBuffer
from app.api.rendering import Renderer
from app.api.stream_throttle import StreamThrottle
from engine.errors import RequestError
from engine.requests.request import Generation, Output
from engine.serving_state import WEIGHTS_CHANGED, weights_changed
from engine.wire.router_client import RouterClient

MAX_HELD_LOGPROBS = 1 << 23
KEEP_ALIVE_SECONDS = 5.0
_STARTED_AT_ONCE = 1 << 15  # tokens and characters submitted before the event loop gets a turn
# These are rough sizes in memory of a buffered token with its text, and of a log-probability.
_TOKEN_BYTES, _LOGPROB_BYTES = 100, 12
_MOST_RESTARTS = 3


class Reply:
    """One response in progress. The engine never waits for a slow client: unsent outputs are merged."""

    def __init__(self, generations: Sequence[Generation], renderer: Renderer) -> None:
        self.generations, self._renderer = generations, renderer
        self._wakeup = asyncio.Event()
        self._eager = False  # If True, every output wakes the waiting task, and not only the last.
        self._clear()

    def _clear(self) -> None:
        self._unadmitted = set(range(len(self.generations)))
        self._running = len(self.generations)
        self._unsent: dict[int, OutputBuffer] = {}
        self._held_logprobs = self._received_logprobs = self._received_tokens = 0
        self._error: RequestError | None = None
        self._lineage: str | None = None  # of the weights that have made its tokens, which all choices share

    def held_bytes(self) -> int:
        """Estimates the most memory that the outputs received so far can be holding."""
        logprobs = min(self._received_logprobs, MAX_HELD_LOGPROBS)
        return _TOKEN_BYTES * self._received_tokens + _LOGPROB_BYTES * logprobs

    @asynccontextmanager
    async def generating(self, engine: RouterClient) -> AsyncIterator[None]:
        """Submits the generations and waits for their admission. All are cancelled when the block ends.

        A refusal raises RequestError here, while an HTTP status can still report it.
        """
        self._engine = engine
        try:
            await self._start(engine)
            await self._wait_until(lambda: not self._unadmitted)
            if self._error and not self._weights_changed:
                raise self._error
            yield
        finally:
            self._stop()

    async def whole(self, pace: StreamThrottle) -> str | AsyncGenerator[str, None]:
        """The body of a response that is not streamed. One that is slow to serialise comes in slices."""
        await self._wait_until(lambda: not self._running)
        for _ in range(_MOST_RESTARTS):
            if self._weights_changed:  # The client has seen nothing, so the new weights can answer it all.
                await self._restart()
        if self._error:
            raise self._error
        pieces = json_pieces(self._renderer.whole(self._take()))
        first, more = next_slice(pieces)
        return _sliced(chain([first], pieces), pace) if more else first

    async def events(self, pace: StreamThrottle) -> AsyncGenerator[str, None]:
        with pace.stream():
            async for chunk in _sliced(self._renderer.opening(), pace):
                yield chunk
            clock = asyncio.get_running_loop().time
            due = clock() + KEEP_ALIVE_SECONDS
            while True:
                self._eager = True
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(due):
                        await self._wait_until(lambda: bool(self._unsent))
                self._eager, events = False, self._renderer.events(self._take())
                if self._error or not self._running:
                    break
                sent = False
                async for chunk in _sliced(events, pace):
                    sent = True
                    yield chunk
                # Tokens can arrive without making a chunk, so idle time is measured from the last chunk.
                if not sent and clock() >= due:
                    sent = True
                    yield "".join(self._renderer.keep_alive())
                if sent:
                    due = clock() + KEEP_ALIVE_SECONDS
                    await self._rest(pace.gap())
        async for chunk in _sliced(chain(events, self._renderer.closing(self._error)), pace):
            yield chunk

    @property
    def _weights_changed(self) -> bool:
        return bool(self._error and self._error.code == WEIGHTS_CHANGED)

    async def _restart(self) -> None:
        self._stop()
        # New ids keep out the outputs that are still on their way.
        self.generations = [replace(each, id=f"{each.id}r") for each in self.generations]
        self._clear()
        await self._start(self._engine)
        await self._wait_until(lambda: not self._running)

    async def _start(self, engine: RouterClient) -> None:
        size = 0
        for index, each in enumerate(self.generations):
            if size > _STARTED_AT_ONCE:
                size = 0
                await asyncio.sleep(0)
            if self._error:
                return
            engine.start(each, partial(self._receive, index))
            texts = (each.prompt, each.prediction, each.sampling.grammar or "", *each.stop)
            size += sum(map(len, (*texts, each.allowed_token_ids, *each.bad_words)))

    def _overflow(self) -> None:
        """Fails the reply and cancels its generations, which a stalled client would leave running."""
        self._error = RequestError(
            f"More than {MAX_HELD_LOGPROBS} log-probabilities are waiting to be sent. "
            "Ask for fewer, or read them from a stream as they come.",
            param="logprobs",
        )
        self._take()
        asyncio.get_running_loop().call_soon(self._stop)

    def _stop(self) -> None:
        for generation in self.generations:
            self._engine.cancel(generation.id)

    def _receive(self, index: int, item: Output | RequestError) -> None:
        if self._error:  # The client must not get outputs that follow a gap.
            return
        if isinstance(item, RequestError):
            self._error = item
        elif refusal := self._check(index, item):
            self._error = refusal
        elif not (item.tokens or item.ending):
            self._unadmitted.discard(index)
        else:
            if index not in self._unsent:
                self._unsent[index] = OutputBuffer()
            logprobs = self._unsent[index].add(item)
            self._held_logprobs += logprobs
            self._received_logprobs += logprobs
            self._received_tokens += len(item.tokens)
            self._running -= item.ending is not None
            if self._held_logprobs > MAX_HELD_LOGPROBS:
                self._overflow()
            elif self._running and not self._eager:
                return
        self._wakeup.set()

    def _check(self, index: int, output: Output) -> RequestError | None:
        """Notes which weights have made an output. Returns an error if the output cannot be shown."""
        if weights := output.weights:
            self._lineage = self._lineage or weights.lineage
            if weights.lineage != self._lineage:
                return weights_changed()
            self._renderer.info.system_fingerprint = weights.fingerprint
        if output.ending and output.ending.reason == "abort":
            scores_prompt = self.generations[index].sampling.prompt_logprobs is not None  # It may lack them.
            if scores_prompt or not self._renderer.shows_abort:
                return RequestError("The request was aborted, since the server was paused.", 503)
        return None

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not (self._error or condition()):
            self._wakeup.clear()
            await self._wakeup.wait()

    async def _rest(self, seconds: float) -> None:
        """Sleeps between two chunks, but wakes at once for an error or the end of the response."""
        if self._running and not self._error:
            self._wakeup.clear()
            timer = asyncio.get_running_loop().call_later(seconds, self._wakeup.set)
            await self._wakeup.wait()
            timer.cancel()

    def _take(self) -> dict[int, OutputBuffer]:
        outputs, self._unsent, self._held_logprobs = self._unsent, {}, 0
        return outputs


async def _sliced(pieces: Iterator[str], pace: StreamThrottle) -> AsyncGenerator[str, None]:
    while True:
        chunk, more = next_slice(pieces)
        if chunk:
            yield chunk
        if not more:
            return
        await pace.turn()
