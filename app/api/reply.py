"""One response under way: its generations, and their outputs as one body or as a stream."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from app.api.errors import error_body
from app.api.formats import Choice
from app.api.pace import Pace
from app.api.requests import GenerationBody
from engine.errors import RequestError
from engine.rounds.request import Ending, Generation, Output
from engine.stats.counts import Acceptance
from engine.stats.summary import response_json


class Generator(Protocol):
    async def ready(self) -> bool: ...

    def start(self, generation: Generation, sink: Callable[[Output | RequestError], None]) -> None:
        """The sink's first output is empty, and says that the request is admitted."""

    def cancel(self, request_id: str) -> None:
        """Does nothing if the request has ended."""


class Reply:
    """Rounds never wait for its reader: outputs that are waiting are joined into one."""

    def __init__(
        self,
        reply_id: str,
        model: str,
        body: GenerationBody,
        generations: Sequence[Generation],
        choices: Sequence[Choice],
    ) -> None:
        self._body, self._generations, self._choices = body, generations, choices
        self._head = {"id": reply_id, "created": int(time.time()), "model": model}
        self._unadmitted = set(range(len(generations)))
        self._unended = len(generations)
        self._unread: dict[int, list[Output]] = {}
        self._error: RequestError | None = None
        self._news = asyncio.Event()
        self._eager = False  # whether any output is news, or only the last
        self._endings: dict[int, Ending] = {}
        self._completion_tokens = 0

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

    async def whole(self) -> dict[str, Any]:
        await self._wait_until(lambda: not self._unended)
        if self._error:
            raise self._error
        choices = [self._choices[index].render(output) for index, output in sorted(self._take().items())]
        return self._head | {"object": self._choices[0].whole_object, "choices": choices} | self._totals()

    async def events(self, pace: Pace) -> AsyncGenerator[str, None]:
        head, options = self._head | {"object": self._choices[0].chunk_object}, self._body.stream_options
        with pace.stream():
            while True:
                self._eager = True
                await self._wait_until(lambda: bool(self._unread))
                self._eager, events = False, []
                for index, output in self._take().items():
                    if choice := self._choices[index].render(output):
                        usage = {"usage": self._totals()["usage"]} if options.continuous_usage_stats else {}
                        events.append(_event(head | {"choices": [choice]} | usage))
                if self._error or not self._unended:
                    break
                if events:
                    yield "".join(events)
                    await self._rest(pace.gap())
        if self._error:
            events.append(_event(error_body(self._error)))
        elif options.include_usage:
            events.append(_event(head | {"choices": []} | self._totals()))
        yield "".join([*events, "data: [DONE]\n\n"])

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
        for index, output in outputs.items():
            if self._body.token_limit == 0 and output.ending:  # only the prompt was wanted
                ending = replace(output.ending, reason="length", stop=None)
                outputs[index] = output = Output((), "", (), ending, output.prompt_logprobs)
            self._completion_tokens += len(output.tokens)
            if output.ending:
                self._endings[index] = output.ending
        return outputs

    def _totals(self) -> dict[str, Any]:
        firsts = range(0, len(self._generations), self._body.n)  # a prompt counts once, whatever n is
        prompt_tokens = sum(len(self._generations[index].prompt) for index in firsts)
        cached = sum(self._endings[index].cached_tokens for index in firsts if index in self._endings)
        accepted = sum(ending.predicted.accepted_tokens for ending in self._endings.values())
        guessed = sum(ending.predicted.draft_tokens for ending in self._endings.values())
        totals: dict[str, Any] = {
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": self._completion_tokens,
                "total_tokens": prompt_tokens + self._completion_tokens,
                "prompt_tokens_details": {"cached_tokens": cached},
                "completion_tokens_details": {
                    "accepted_prediction_tokens": accepted,
                    "rejected_prediction_tokens": guessed - accepted,
                },
            }
        }
        if self._body.n == 1:
            endings = self._endings.values()
            acceptance = Acceptance()
            for ending in endings:
                acceptance.add(ending.acceptance)
            depth = max((ending.fixed_depth for ending in endings), default=0)
            totals["metrics"] = {"speculative_decoding": response_json(acceptance, depth)}
        return totals


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
