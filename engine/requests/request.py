"""A request's parameters, its state in the router, and the outputs that are sent back for it."""

import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from msgspec import Struct
from tokenizers import Tokenizer

from engine.grammar.matcher import GrammarMatcher
from engine.messages import Logprobs, NewRequest, PackedLogprobs, Sampling, Verdict
from engine.requests.detokenizer import Detokenizer, StopStrings
from engine.requests.thinking_budget import ThinkingBudget, ThinkingTracker
from engine.requests.token_filter import TokenFilter
from engine.serving_state import WeightsVersion
from engine.stats.counts import Acceptance
from engine.stats.prompts import prompt_kind

Depth = int | Literal["auto"]
FinishReason = Literal["stop", "length", "abort"]

_UNSTREAMED_ROUNDS = 32  # rounds per output without streaming; this bounds what a dead router loses


@dataclass(frozen=True, slots=True)
class Speculation:
    """A request's own settings for speculative decoding."""

    depth: Depth | None = None  # None uses the proposer's `num_speculative_tokens`.
    method: str | None = None
    tag: str | None = None
    learn: bool = True  # whether the request may become a training sample


@dataclass(frozen=True, slots=True)
class Generation:
    """One choice of an HTTP request, as the ingress submits it to a router: prompt tokens and parameters."""

    id: str
    prompt: tuple[int, ...]
    sampling: Sampling
    max_tokens: int | None = None  # None fills the context
    stop: tuple[str, ...] = ()
    include_stop: bool = False
    skip_special_tokens: bool = True
    speculation: Speculation = Speculation()
    stream: bool = True
    resumed: tuple[int, ...] = ()  # the output tokens that an earlier router had already sent
    prediction: tuple[int, ...] = ()  # what the client expects the answer to be
    # The reasoning's opening and closing markers. With an empty opening, the answer starts as reasoning.
    thinking: tuple[str, str] | None = None  # Stop strings do not apply inside the reasoning.
    group: str | None = None  # The choices of one HTTP request share this id.
    allowed_token_ids: tuple[int, ...] = ()  # With none, every token is allowed.
    bad_words: tuple[tuple[int, ...], ...] = ()  # The answer holds none of these runs of tokens.
    thinking_budget: ThinkingBudget | None = None
    priority: int = 0  # A request with a lower value is more urgent.
    adapter_name: str = ""  # of a LoRA adapter, whose id the router puts in `sampling`
    resumed_lineage: str | None = None  # the `lineage` of the weights that made `resumed`


@dataclass(frozen=True, slots=True)
class RequestTiming:
    """Seconds from a request's arrival at the router."""

    scheduled: float = 0.0  # The router first gave the request to the target.
    first_token: float = 0.0
    last_token: float = 0.0


@dataclass(frozen=True, slots=True)
class Ending:
    """Why a request finished, and its statistics. It comes with the request's last output."""

    reason: FinishReason
    stop: str | int | None  # the stop string or stop token
    acceptance: Acceptance
    fixed_depth: int
    predicted: Acceptance  # the part of `acceptance` that the request's prediction proposed
    timing: RequestTiming = field(default=RequestTiming(), compare=False)


class Output(Struct, frozen=True, array_like=True):
    """A request's new tokens and text since its previous output."""

    tokens: tuple[int, ...] = ()
    text: str = ""
    logprobs: tuple[Logprobs, ...] = ()
    ending: Ending | None = None
    prompt_logprobs: PackedLogprobs | None = None
    cached_tokens: int = 0  # the prompt tokens that hit the prefix cache
    weights: WeightsVersion | None = None  # sent with the first tokens that these weights have made

    @classmethod
    def join(cls, parts: Sequence["Output"]) -> "Output":
        if len(parts) == 1:
            return parts[0]
        return cls(
            tuple(token for part in parts for token in part.tokens),
            "".join(part.text for part in parts),
            tuple(entry for part in parts for entry in part.logprobs),
            parts[-1].ending,
            parts[0].prompt_logprobs,
            parts[0].cached_tokens,
            next((part.weights for part in reversed(parts) if part.weights), None),
        )


class Request:
    """One sequence in the router. Its `tokens` are the source of truth, from which any KV is rebuilt."""

    def __init__(
        self,
        generation: Generation,
        max_tokens: int,
        tokenizer: Tokenizer,
        matcher: GrammarMatcher | None = None,
        token_filter: TokenFilter | None = None,
    ) -> None:
        self.id, self.sampling, self.speculation = generation.id, generation.sampling, generation.speculation
        self.group = generation.group or generation.id
        self.priority, self.adapter_name = generation.priority, generation.adapter_name
        self.weights_to_report: WeightsVersion | None = None  # to the client, with the next output
        self.tokens = list(generation.prompt)
        self.prompt_length = len(self.tokens)
        self.matcher, self.token_filter = matcher, token_filter
        budget = generation.thinking_budget
        self.thinking = ThinkingTracker(budget, tokenizer) if budget else None
        self.constrained = bool(matcher or token_filter or budget)
        self.masked = False  # True while the target holds masks for this request.
        self.share_draw = zlib.crc32(self.id.encode()) / 2**32  # in [0, 1); picks a proposer by traffic share
        self.prompt_kind = prompt_kind(generation.prompt, tokenizer.get_vocab_size(with_added_tokens=False))
        self.prediction = generation.prediction
        self.acceptance, self.predicted = Acceptance(), Acceptance()
        self.reported_fixed_depth = 0  # 0 where the controller chooses
        self.ending: Ending | None = None
        self.decoding = False  # True while the target holds the request and has prefilled it
        self.target_draft: tuple[int, ...] = ()  # the `draft` of the last verdict
        self.crashes = 0  # how often the target has died since this request's last token
        self.arrived = time.perf_counter()
        self.first_token_at: float | None = None
        self.last_token_at: float | None = None
        self.cached_tokens: int | None = None
        self._scheduled_after = self._first_token_after = 0.0  # Seconds since it arrived.
        self._limit = self.prompt_length + max_tokens
        self._include_stop = generation.include_stop
        self._detokenizer = Detokenizer(tokenizer, generation.prompt, generation.skip_special_tokens)
        self._stops = StopStrings(generation.stop, generation.include_stop, generation.thinking)
        self._rounds_per_output = 1 if generation.stream else _UNSTREAMED_ROUNDS
        self._unsent: list[Verdict] = []
        self._text: list[str] = []  # the text since the last output, up to token `_detokenized`
        self._detokenized = self.prompt_length
        self._has_stop_strings = bool(generation.stop)
        self.tokens += generation.resumed
        self._detokenize()
        self._text, self._sent = [], len(self.tokens)

    @property
    def remaining(self) -> int:
        return self._limit - len(self.tokens)

    def as_new_request(self, recorded: bool = False, cache_epoch: int = 0) -> NewRequest:
        """Requests share cached prefixes only within one epoch, one adapter and one salt of the client's."""
        self._scheduled_after = self._scheduled_after or self._age()
        own = self.sampling
        sampling = replace(own, cache_salt=f"{cache_epoch}/{own.adapter}/{own.cache_salt}")
        return NewRequest(
            self.id, tuple(self.tokens), self.prompt_length, sampling, recorded, self._limit, self.priority
        )

    def current_matcher(self) -> GrammarMatcher | None:
        if self.matcher:
            self.matcher.follow(self.tokens[self.prompt_length :])
        return self.matcher

    def commit(self, verdict: Verdict) -> int:
        """Appends the verdict's tokens, up to the request's end, and returns how many it kept.

        Detokenising is left to `output`, unless the request has stop strings or has reached its end.
        """
        self.decoding, self.crashes, self.target_draft = True, 0, verdict.draft
        if self.cached_tokens is None:
            self.cached_tokens, self._first_token_after = verdict.cached_tokens, self._age()
        before = len(self.tokens)
        self.tokens += verdict.tokens
        self._unsent.append(verdict)
        if self._may_end(verdict.tokens):
            self._detokenize()
        return len(self.tokens) - before

    def output(self) -> Output | None:
        """Returns what has been committed since the last output, or None if no output is due yet."""
        self._detokenize()
        verdicts = self._unsent
        if not (self.ending or len(verdicts) >= self._rounds_per_output):
            return None
        tokens, text = tuple(self.tokens[self._sent :]), "".join(self._text)
        logprobs = tuple([entry for verdict in verdicts for entry in verdict.logprobs][: len(tokens)])
        self._unsent, self._text, self._sent = [], [], len(self.tokens)
        weights, self.weights_to_report = self.weights_to_report, None
        scored = verdicts[0].prompt_logprobs if verdicts else None
        return Output(tokens, text, logprobs, self.ending, scored, self.cached_tokens or 0, weights)

    def abort(self) -> None:
        """Ends the request with the tokens that it has."""
        self._detokenize()
        self._end("abort", None)

    def _end(self, reason: FinishReason, stop: str | int | None) -> None:
        timing = RequestTiming(self._scheduled_after, self._first_token_after or self._age(), self._age())
        self.ending = Ending(reason, stop, self.acceptance, self.reported_fixed_depth, self.predicted, timing)
        self._text.append(self._stops.held)

    def _may_end(self, new: Sequence[int]) -> bool:
        """Whether the request may end at one of its `new` tokens, which have been appended."""
        return (
            self._has_stop_strings
            or len(self.tokens) >= self._limit
            or not self.sampling.stop_token_ids.isdisjoint(new)
        )

    def _age(self) -> float:
        return time.perf_counter() - self.arrived

    def _detokenize(self) -> None:
        """Turns the new tokens into text, checks the stop conditions, and drops any tokens past the end."""
        new = self.tokens[self._detokenized :]
        if not self._may_end(new):
            self._text.append(self._detokenizer.add_all(new))
            self._detokenized = len(self.tokens)
        while self._detokenized < len(self.tokens):
            token = self.tokens[self._detokenized]
            self._detokenized += 1
            stopping = token in self.sampling.stop_token_ids
            text = "" if stopping and not self._include_stop else self._detokenizer.add(token)
            if self._has_stop_strings:
                may_stop = self._detokenized - self.prompt_length > self.sampling.min_tokens
                text = self._stops.add(text, may_stop, last=stopping or self._detokenized == self._limit)
            self._text.append(text)
            stop = self._stops.found or (token if stopping else None)
            if stop is not None or self._detokenized == self._limit:
                self._end("length" if stop is None else "stop", stop)
                del self.tokens[self._detokenized :]
