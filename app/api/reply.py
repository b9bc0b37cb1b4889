"""One response under way: its generations, and their outputs as one body or as a stream."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from dataclasses import replace
from typing import Any, Protocol, Self

from app.api.errors import error_body
from app.api.formats import Choice
from app.api.requests import GenerationBody
from engine.errors import RequestError
from engine.rounds.request import Ending, Generation, Output
from engine.stats.counts import Acceptance
from engine.stats.summary import response_json


class Generator(Protocol):
    async def ready(self) -> bool: ...

    def generate(self, generation: Generation) -> AsyncGenerator[Output, None]:
        """The first output is empty, and says that the request is admitted."""


class Reply:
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
        self._queue: asyncio.Queue[tuple[int, Output] | Exception] = asyncio.Queue()
        self._readers: list[asyncio.Task[None]] = []
        self._endings: dict[int, Ending] = {}
        self._completion_tokens = 0

    async def admit(self, generator: Generator) -> Self:
        """Raises RequestError, while an HTTP status can still say so, if any part is refused."""
        loop = asyncio.get_running_loop()
        admissions = [loop.create_future() for _ in self._generations]
        self._readers = [loop.create_task(self._read(generator, *pair)) for pair in enumerate(admissions)]
        try:
            for admission in admissions:
                if refusal := await admission:
                    raise refusal
        except BaseException:
            self.close()
            raise
        return self

    def close(self) -> None:
        for reader in self._readers:
            reader.cancel()

    async def whole(self) -> dict[str, Any]:
        parts: list[list[Output]] = [[] for _ in self._choices]
        try:
            async for index, output in self._outputs():
                parts[index].append(output)
        finally:
            self.close()
        choices = [choice.render(Output.join(own)) for choice, own in zip(self._choices, parts, strict=True)]
        return self._head | {"object": self._choices[0].whole_object, "choices": choices} | self._totals()

    async def events(self) -> AsyncIterator[str]:
        head, options = self._head | {"object": self._choices[0].chunk_object}, self._body.stream_options
        try:
            async for index, output in self._outputs():
                if choice := self._choices[index].render(output):
                    usage = {"usage": self._totals()["usage"]} if options.continuous_usage_stats else {}
                    yield _event(head | {"choices": [choice]} | usage)
            if options.include_usage:
                yield _event(head | {"choices": []} | self._totals())
        except RequestError as error:
            yield _event(error_body(error))
        finally:
            self.close()
        yield "data: [DONE]\n\n"

    async def _read(
        self, generator: Generator, index: int, admission: "asyncio.Future[Exception | None]"
    ) -> None:
        try:
            async for output in generator.generate(self._generations[index]):
                if not admission.done():
                    admission.set_result(None)
                if output.tokens or output.ending:
                    self._queue.put_nowait((index, output))
        except Exception as error:
            self._queue.put_nowait(error)
            if not admission.done():
                admission.set_result(error)

    async def _outputs(self) -> AsyncIterator[tuple[int, Output]]:
        while len(self._endings) < len(self._choices):
            item = await self._queue.get()
            if isinstance(item, Exception):
                raise item
            index, output = item
            if self._body.token_limit == 0 and output.ending:  # only the prompt was wanted
                output = Output(
                    (), "", (), replace(output.ending, reason="length", stop=None), output.prompt_logprobs
                )
            self._completion_tokens += len(output.tokens)
            if output.ending:
                self._endings[index] = output.ending
            yield index, output

    def _totals(self) -> dict[str, Any]:
        firsts = range(0, len(self._generations), self._body.n)  # a prompt counts once, whatever n is
        prompt_tokens = sum(len(self._generations[index].prompt) for index in firsts)
        cached = sum(self._endings[index].cached_tokens for index in firsts if index in self._endings)
        totals: dict[str, Any] = {
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": self._completion_tokens,
                "total_tokens": prompt_tokens + self._completion_tokens,
                "prompt_tokens_details": {"cached_tokens": cached},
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
