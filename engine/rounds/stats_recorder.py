"""Records the statistics of a router's rounds: latencies, time, and acceptance by proposer and traffic."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from engine.contracts import DRAFT_TOO_SLOW, FALLBACKS, LOAD, NOT_PAYING
from engine.controller.attribution import RoundCost, contributions
from engine.controller.candidates import GRAMMAR
from engine.controller.proposer_handle import HandleOptions, ProposerHandle
from engine.controller.round_plan import RoundPlan
from engine.controller.timing import Phases
from engine.messages import Proposal, StepResult, Verdict
from engine.requests.request import Request
from engine.rounds.prediction import PREDICTION
from engine.stats.counts import (
    CONTEXT_BOUNDS,
    PHASES,
    TEMPERATURE_BOUNDS,
    Acceptance,
    Counts,
    admit_tag,
    band,
)
from engine.stats.kinds import KindLimit, TrafficKind
from engine.tree import EMPTY, depths

_DECLINING = frozenset((LOAD, NOT_PAYING, DRAFT_TOO_SLOW))  # the fallbacks that the controller chooses
_SLICED = ("context_length", "temperature", "prompt", "depth", "tag")
_NO_NODES = (0, 0, 0)


@dataclass(frozen=True, slots=True)
class _Service:
    """Which proposers serve a request. It is cached until the proposers change."""

    kind: TrafficKind  # without the context length, which grows
    proposers: list[str]
    leading: list[str]  # the proposers whose hit rate counts as the request's: the models, if there are any
    optional: list[ProposerHandle]  # the models that the controller may do without


class StatsRecorder:
    """Accumulates one router's `Counts`, which the router's actor reports to the metrics actor."""

    def __init__(self) -> None:
        self._counts = Counts()
        self._tags: set[str] = set()
        # A round is counted once, under its traffic kind. Reading `counts` adds it to each breakdown.
        self._pending: dict[tuple[TrafficKind, str], Acceptance] = {}  # by kind and context length
        self._kinds = KindLimit()
        self._handles: Sequence[ProposerHandle] = ()
        self._options: list[HandleOptions] = []
        self._services: WeakKeyDictionary[Request, _Service] = WeakKeyDictionary()
        for cause in FALLBACKS:  # Prometheus sees no increase in a series' first sample
            self.count("fallbacks", 0, cause)

    @property
    def counts(self) -> Counts:
        while self._pending:
            (kind, context_length), part = self._pending.popitem()
            kind = kind._replace(context_length=context_length)
            self._counts.total.add(part)
            for dimension in _SLICED:
                if value := getattr(kind, dimension):
                    self._counts.slices[dimension, value].add(part)
            if kind.proposer:
                self._counts.kinds[self._kinds.admit(kind)].add(part)
        return self._counts

    def count(self, name: str, amount: float = 1, label: str = "") -> None:
        self._counts.sums[name, label] += amount

    @contextmanager
    def own_cost(self) -> Iterator[None]:
        began = time.thread_time()
        yield
        self.count("statistics_seconds", time.thread_time() - began)

    def tokens(self, request: Request, emitted: int) -> None:
        counts, now = self._counts, time.perf_counter()
        counts.count("generation_tokens", emitted)
        if request.last_token_at is not None:
            counts.observe("inter_token_latency", (now - request.last_token_at) / emitted, emitted)
        elif len(request.tokens) - emitted == request.prompt_length:  # A resumed request is skipped.
            counts.observe("time_to_first_token", now - request.arrived)
            counts.count("prompt_tokens", request.prompt_length)
            counts.count("cached_tokens", request.cached_tokens or 0)
            request.first_token_at = now
        request.last_token_at = now
        if request.ending:
            counts.count("finished", label=request.ending.reason)
            counts.observe("e2e_request_latency", now - request.arrived)
            later_tokens = len(request.tokens) - request.prompt_length - 1
            if request.first_token_at and later_tokens:
                counts.observe("request_time_per_output_token", (now - request.first_token_at) / later_tokens)

    def use(self, handles: Sequence[ProposerHandle]) -> None:
        """Notes the current proposers. It is called before a round's requests are recorded."""
        if (options := [handle.options for handle in handles]) != self._options or handles != self._handles:
            self._handles, self._options = handles, options
            self._services.clear()

    def decode(
        self,
        plan: RoundPlan,
        request: Request,
        verdict: Verdict,
        emitted: int,
        cost: RoundCost | None,
        guesses: Mapping[str, list[bool]],
    ) -> None:
        """Records one request's decode round. `guesses` says which of each proposer's guesses were right."""
        service = self._services.get(request) or self._services.setdefault(request, self._service(request))
        key = service.kind, band(len(request.tokens) - emitted, CONTEXT_BOUNDS)
        shared = self._pending.get(key) or self._pending.setdefault(key, Acceptance())
        levels = depths(plan.trees.get(request.id, EMPTY).parents)[: verdict.verified]
        rights = [right for name in service.leading for right in guesses.get(name, ())]
        for part in (request.acceptance, shared):
            part.record(len(levels), max(levels, default=0), len(verdict.tokens) - 1, emitted)
            part.guesses += len(rights)
            part.right_guesses += sum(rights)
            part.batch_sizes += len(plan.requests)
            if cost and service.proposers:
                part.seconds += cost.whole
                part.plain_seconds += cost.plain * emitted

        given = contributions(plan.candidates[request.id], verdict.tokens, levels) if levels else {}
        for name in service.proposers:
            nodes, depth, accepted = given.get(name, _NO_NODES)
            part, own_tokens = self._counts.slices["proposer", name], min(emitted, 1 + accepted)
            part.record(nodes, depth, accepted, own_tokens)
            part.batch_sizes += len(plan.requests)
            if own := guesses.get(name):
                part.guesses += len(own)
                part.right_guesses += sum(own)
                self.count("guesses", len(own), name)
                self.count("right_guesses", sum(own), name)
            if cost:
                part.seconds += cost.own(name, nodes)
                part.plain_seconds += cost.plain * own_tokens
        if PREDICTION in given:
            request.predicted.record(*given[PREDICTION], emitted)
        for handle in service.optional:
            if handle.name not in given and handle.available and not _DECLINING.isdisjoint(plan.fallbacks):
                self.count("declined", label=handle.name)

    def _service(self, request: Request) -> _Service:
        asked = request.speculation
        serving = [handle for handle in self._handles if handle.depth_for(request)]
        names = [handle.name for handle in serving]
        models = [handle for handle in serving if handle.runs_model]
        if request.prediction and asked.depth != 0 and asked.method in (None, PREDICTION):
            names.insert(0, PREDICTION)
        leading = [handle.name for handle in models] or names
        depth = max(
            [d for handle in serving if (d := handle.depth_for(request)) != "auto"], default=asked.depth
        )
        kind = TrafficKind(
            proposer=leading[0] if leading else "",
            depth=str(depth or "auto") if names else "0",
            temperature=band(request.sampling.temperature, TEMPERATURE_BOUNDS),
            prompt=request.prompt_kind,
            tag=admit_tag(self._tags, asked.tag) if asked.tag else "",
        )
        proposers = [*names, GRAMMAR] if names and request.matcher else names
        return _Service(kind, proposers, leading, [m for m in models if m.depth_for(request) == "auto"])

    def round(
        self,
        plan: RoundPlan,
        proposals: list[Proposal],
        result: StepResult,
        phases: Phases,
        draft_passes: int,
    ) -> None:
        self.count("preemptions", len(result.preempted))
        for cause, count in Counter(plan.fallbacks).items() if plan.fallbacks else ():
            self.count("fallbacks", count, cause)
        for proposal in proposals:
            self.count("ahead_tries", proposal.ahead_tries)
            self.count("ahead_hits", proposal.ahead_hits)
        if result.prefill_rows:
            self.count("prefill_seconds", phases.draft + phases.verify + phases.transport + phases.scheduling)
        elif result.verdicts:
            self.count("decode_rounds")
            self.count("decode_seats", len(result.verdicts))
            self.count("draft_passes", draft_passes)
            for phase in PHASES:
                self.count("phase_seconds", getattr(phases, phase), phase)
