"""Records the statistics of a router's rounds: latencies, time, and acceptance by proposer and traffic."""

import time
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary, WeakValueDictionary

from engine.contracts import DRAFT_TOO_SLOW, FALLBACKS, LOAD, NOT_PAYING
from engine.controller.attribution import RoundAttribution, contributions
from engine.controller.candidates import GRAMMAR
from engine.controller.decisions import RoundDecisions
from engine.controller.proposer_handle import HandleOptions, ProposerHandle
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
_SLICED = ("context_length", "temperature", "prompt", "depth", "tag", "adapter")
_NO_NODES = (0, 0, 0)


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class _Service:
    """Which proposers serve a request. It is cached until the proposers change."""

    kind: TrafficKind  # without the context length, which grows
    proposers: list[str]
    leading: list[str]  # the proposers whose hit rate counts as the request's: the models, if there are any
    optional: list[ProposerHandle]  # the models that the controller may do without


# What became of one request's round. Most requests of a batch share a few of these, which are counted once.
_Outcome = tuple[
    _Service,
    str,  # the band of its context length
    tuple[int, int, int, int],  # its verified nodes, their depth, and its accepted and emitted tokens
    tuple[tuple[str, tuple[int, int, int]], ...],  # the first three of those by proposer
    tuple[tuple[str, int, int], ...],  # each proposer's checked and right guesses
]


class StatsRecorder:
    """Accumulates one router's `Counts`, which the router's actor reports to the metrics actor."""

    def __init__(self) -> None:
        self._counts = Counts()
        self._tags: set[str] = set()
        self._adapters: set[str] = set()
        # A round is counted once, under its traffic kind. Reading `counts` adds it to each breakdown.
        self._pending: dict[tuple[TrafficKind, str], Acceptance] = {}  # by kind and context length
        self._kinds = KindLimit()
        self._handles: Sequence[ProposerHandle] = ()
        self._options: list[HandleOptions] = []
        self._services: WeakKeyDictionary[Request, _Service] = WeakKeyDictionary()
        self._distinct: WeakValueDictionary[Hashable, _Service] = WeakValueDictionary()
        self._outcomes: dict[_Outcome, int] = {}  # of the round that is being recorded
        # The seconds that a request has waited for a draft's prefill before its first decode round.
        self._early_prefill: WeakKeyDictionary[Request, float] = WeakKeyDictionary()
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
        decisions: RoundDecisions,
        request: Request,
        verdict: Verdict,
        emitted: int,
        cost: RoundAttribution,
        guesses: Mapping[str, list[bool]],
    ) -> None:
        """Records one request's decode round. `guesses` says which of each proposer's guesses were right."""
        service = self._services.get(request) or self._services.setdefault(request, self._service(request))
        levels = depths(decisions.trees.get(request.id, EMPTY).parents)[: verdict.verified]
        sizes = len(levels), max(levels) if levels else 0, len(verdict.tokens) - 1, emitted
        if sole := levels and decisions.sole_drafts.get(request.id):
            given = {sole.name: sizes[:3]}
        else:
            given = contributions(decisions.candidates[request.id], verdict.tokens, levels) if levels else {}
        scores = tuple([(name, len(own), sum(own)) for name, own in guesses.items()])
        context = band(len(request.tokens) - emitted, CONTEXT_BOUNDS)
        outcome = service, context, sizes, tuple(given.items()), scores
        self._outcomes[outcome] = self._outcomes.get(outcome, 0) + 1
        _add_outcome(request.acceptance, outcome, 1, len(decisions.requests), cost)
        if PREDICTION in given:
            request.predicted.record(*given[PREDICTION], emitted)
        if self._early_prefill and (seconds := self._early_prefill.pop(request, 0.0)):
            shared = self._pending.setdefault((service.kind, context), Acceptance())
            own = [self._counts.slices["proposer", name] for name in service.leading]
            for part in (request.acceptance, shared, *own):
                part.record_draft_prefill(seconds)

    def _record_outcome(
        self, outcome: _Outcome, times: int, decisions: RoundDecisions, cost: RoundAttribution
    ) -> None:
        (service, context, (*_, emitted), by_proposer, scores), batch = outcome, len(decisions.requests)
        key, given = (service.kind, context), dict(by_proposer)
        shared = self._pending.get(key) or self._pending.setdefault(key, Acceptance())
        _add_outcome(shared, outcome, times, batch, cost)
        for name in service.proposers:
            nodes, depth, accepted = given.get(name, _NO_NODES)
            part, own_tokens = self._counts.slices["proposer", name], min(emitted, 1 + accepted)
            part.record(nodes, depth, accepted, own_tokens, times)
            part.batch_sizes += times * batch
            for guesser, tries, hits in scores:
                if guesser == name and tries:
                    part.guesses += times * tries
                    part.right_guesses += times * hits
                    self.count("guesses", times * tries, name)
                    self.count("right_guesses", times * hits, name)
            part.seconds += times * cost.proposer_seconds(name, nodes)
            part.plain_seconds += times * cost.plain * own_tokens
            part.draft_prefill_seconds += times * min(cost.draft_prefill, cost.waited_for.get(name, 0.0))
        for handle in service.optional:
            if (
                handle.name not in given
                and handle.available
                and not _DECLINING.isdisjoint(decisions.fallbacks)
            ):
                self.count("declined", times, handle.name)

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
            adapter=admit_tag(self._adapters, request.adapter_name) if request.adapter_name else "",
        )
        proposers = [*names, GRAMMAR] if names and request.matcher else names
        optional = [model for model in models if model.depth_for(request) == "auto"]
        key = kind, tuple(proposers), tuple(leading), tuple(optional)
        return self._distinct.setdefault(key, _Service(kind, proposers, leading, optional))

    def round(
        self,
        decisions: RoundDecisions,
        proposals: list[Proposal],
        result: StepResult,
        phases: Phases,
        draft_passes: int,
        cost: RoundAttribution,
    ) -> None:
        """Ends the record of a round, after `decode` has been called for its requests."""
        while self._outcomes:
            self._record_outcome(*self._outcomes.popitem(), decisions, cost)
        # If any request decoded in this round, it has been charged for the draft's prefill already.
        if cost.draft_prefill and not decisions.speculating:
            for request in {each for own in decisions.first_round_only.values() for each in own}:
                self._early_prefill[request] = self._early_prefill.get(request, 0.0) + cost.draft_prefill
        self.count("preemptions", len(result.preempted))
        for cause, count in Counter(decisions.fallbacks).items() if decisions.fallbacks else ():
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


def _add_outcome(part: Acceptance, outcome: _Outcome, times: int, batch: int, cost: RoundAttribution) -> None:
    service, _, sizes, _, scores = outcome
    part.record(*sizes, times)
    part.batch_sizes += times * batch
    for name, tries, hits in scores:
        if name in service.leading:
            part.guesses += times * tries
            part.right_guesses += times * hits
    if service.proposers:
        part.seconds += times * cost.seconds
        part.draft_prefill_seconds += times * cost.draft_prefill
        part.plain_seconds += times * cost.plain * sizes[3]
