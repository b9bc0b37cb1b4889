"""A request as the router holds it: the one true copy of its tokens."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tokenizers import Tokenizer

from engine.errors import RequestError
from engine.grammar import Guide
from engine.messages import Addition, Logprobs, Sampling, Verdict
from engine.rounds.detokenizer import Detokenizer, StopStrings
from engine.stats.counts import Acceptance
from engine.stats.prompts import prompt_kind

Depth = int | Literal["auto"]

_UNSTREAMED_ROUNDS = 32  # nobody waits for these pieces; they only bound what a dead router loses


@dataclass(frozen=True, slots=True)
class Speculation:
    depth: Depth | None = None  # None leaves it to the proposer's config
    method: str | None = None
    tag: str | None = None


@dataclass(frozen=True, slots=True)
class Generation:
    """What to generate. With `resumed`, the tokens that an earlier router had already sent."""

    id: str
    prompt: tuple[int, ...]
    sampling: Sampling
    max_tokens: int | None = None  # None fills the context
    stop: tuple[str, ...] = ()
    include_stop: bool = False
    skip_special_tokens: bool = True
    speculation: Speculation = Speculation()
    stream: bool = True
    resumed: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Ending:
    reason: Literal["stop", "length"]
    stop: str | int | None
    cached_tokens: int
    acceptance: Acceptance
    fixed_depth: int


@dataclass(frozen=True, slots=True)
class Output:
    tokens: tuple[int, ...] = ()
    text: str = ""
    logprobs: tuple[Logprobs, ...] = ()
    ending: Ending | None = None
    prompt_logprobs: tuple[Logprobs, ...] = ()

    @classmethod
    def join(cls, parts: Sequence["Output"]) -> "Output":
        return cls(
            tuple(token for part in parts for token in part.tokens),
            "".join(part.text for part in parts),
            tuple(entry for part in parts for entry in part.logprobs),
            parts[-1].ending,
            parts[0].prompt_logprobs,
        )


class Request:
    def __init__(
        self, generation: Generation, max_tokens: int, tokenizer: Tokenizer, guide: Guide | None = None
    ) -> None:
        self.id, self.sampling, self.speculation = generation.id, generation.sampling, generation.speculation
        self.tokens = list(generation.prompt)
        self.prompt_length = len(self.tokens)
        self.guide = guide
        self.prompt_kind = prompt_kind(generation.prompt, tokenizer.get_vocab_size(with_added_tokens=False))
        self.acceptance = Acceptance()
        self.fixed_depth = 0  # 0 where the controller chooses
        self.ending: Ending | None = None
        self.decoding = False  # whether the target holds it and is past its prefill
        self.crashes = 0  # targets lost since its last token
        self.arrived = time.perf_counter()
        self.first_token_at: float | None = None
        self.last_token_at: float | None = None
        self.cached_tokens: int | None = None
        self._limit = self.prompt_length + max_tokens
        self._include_stop = generation.include_stop
        self._detokenizer = Detokenizer(tokenizer, generation.prompt, generation.skip_special_tokens)
        self._stops = StopStrings(generation.stop, generation.include_stop)
        self._rounds_per_output = 1 if generation.stream else _UNSTREAMED_ROUNDS
        self._unread: list[Output] = []
        self._error: RequestError | None = None
        self._news = asyncio.Event()
        for token in generation.resumed:
            self._append(token)

    @property
    def remaining(self) -> int:
        return self._limit - len(self.tokens)

    def as_addition(self) -> Addition:
        return Addition(self.id, tuple(self.tokens), self.prompt_length, replace(self.sampling, grammar=None))

    def current_guide(self) -> Guide | None:
        if self.guide:
            self.guide.follow(self.tokens[self.prompt_length :])
        return self.guide

    def commit(self, verdict: Verdict) -> int:
        """Takes the verdict's tokens up to the request's end, and returns how many that was."""
        self.decoding, self.crashes = True, 0
        if self.cached_tokens is None:
            self.cached_tokens = verdict.cached_tokens
        texts = []
        for token in verdict.tokens:
            texts.append(self._append(token))
            if self.ending:
                break
        taken = len(texts)
        self._unread.append(
            Output(
                verdict.tokens[:taken],
                "".join(texts),
                verdict.logprobs[:taken],
                None,
                verdict.prompt_logprobs,
            )
        )
        if self.ending or len(self._unread) >= self._rounds_per_output:
            self._news.set()
        return taken

    def fail(self, error: RequestError) -> None:
        self._error = error
        self._news.set()

    async def outputs(self) -> AsyncIterator[Output]:
        """Rounds never wait for the reader: a slow one gets larger pieces."""
        while True:
            await self._news.wait()
            self._news.clear()
            if self._error:
                raise self._error
            output, self._unread = replace(Output.join(self._unread), ending=self.ending), []
            yield output
            if output.ending:
                return

    def _append(self, token: int) -> str:
        self.tokens.append(token)
        stopping = token in self.sampling.stop_token_ids
        text = "" if stopping and not self._include_stop else self._detokenizer.add(token)
        if len(self.tokens) - self.prompt_length > self.sampling.min_tokens:
            text = self._stops.add(text)
        stop = self._stops.found or (token if stopping else None)
        if stop is not None or self.remaining == 0:
            reason: Literal["stop", "length"] = "length" if stop is None else "stop"
            self.ending = Ending(reason, stop, self.cached_tokens or 0, self.acceptance, self.fixed_depth)
            text += self._stops.held
        return text
