"""Writes what happens in a router's rounds into its counts."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from engine.contracts import FALLBACKS
from engine.messages import Proposal, StepResult, Verdict
from engine.rounds.candidates import Candidates
from engine.rounds.controller import Plan
from engine.rounds.prediction import PREDICTION
from engine.rounds.request import Request
from engine.rounds.timing import Phases
from engine.stats.counts import (
    CONTEXT_BOUNDS,
    MAX_TAGS,
    OTHER_TAGS,
    PHASES,
    TEMPERATURE_BOUNDS,
    Acceptance,
    Counts,
    band,
)
from engine.tree import EMPTY, depths

Slices = tuple[tuple[str, str], ...]


class Recorder:
    def __init__(self) -> None:
        self._counts = Counts()
        self._tags: set[str] = set()
        # A round is counted once, under all of its slices together, and shared out when it is read.
        self._unshared: dict[Slices, Acceptance] = {}
        for cause in FALLBACKS:  # Prometheus sees no increase in a series' first sample
            self.count("fallbacks", 0, cause)

    @property
    def counts(self) -> Counts:
        while self._unshared:
            keys, part = self._unshared.popitem()
            for whole in (self._counts.total, *(self._counts.slices[key] for key in keys)):
                whole.add(part)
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
        elif len(request.tokens) - emitted == request.prompt_length:  # else it was resumed here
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

    def decode(
        self,
        plan: Plan,
        request: Request,
        verdict: Verdict,
        emitted: int,
        timing: tuple[float, float] | None,
        guesses: list[bool],
    ) -> None:
        """One request's part in a round. `timing` is the round's seconds, and a plain one's."""
        speculating = request.id in plan.speculating
        keys: Slices = (
            ("context_length", band(len(request.tokens) - emitted, CONTEXT_BOUNDS)),
            ("temperature", band(request.sampling.temperature, TEMPERATURE_BOUNDS)),
            ("prompt", request.prompt_kind),
            ("depth", str(request.fixed_depth or "auto") if speculating else "0"),
        )
        if request.speculation.tag:
            keys += (("tag", self._bounded(request.speculation.tag)),)
        parts = [
            request.acceptance,
            self._unshared.get(keys) or self._unshared.setdefault(keys, Acceptance()),
        ]
        levels = depths(plan.trees.get(request.id, EMPTY).parents)[: verdict.verified]
        for part in parts:
            part.record(len(levels), max(levels, default=0), len(verdict.tokens) - 1, emitted)
            part.guesses += len(guesses)
            part.right_guesses += sum(guesses)
        if levels:
            parts += self._credit(request, plan.candidates[request.id], verdict, levels, emitted)
        if timing and speculating:
            for part in parts:
                part.seconds += timing[0]
                part.plain_seconds += timing[1] * emitted

    def _credit(
        self, request: Request, candidates: Candidates, verdict: Verdict, levels: Sequence[int], emitted: int
    ) -> list[Acceptance]:
        """Counts for each proposer the nodes that it offered, whether or not another did too."""
        accepted, credited = [node for node, _ in candidates.along(verdict.tokens)][1:], []
        for name, offer in candidates.offers.items():
            offered = offer.confidences
            if own := [
                level for level, node in zip(levels, candidates.chosen, strict=False) if node in offered
            ]:
                counts = len(own), max(own), sum([node in offered for node in accepted]), emitted
                credited.append(self._counts.slices["proposer", name])
                credited[-1].record(*counts)
                if name == PREDICTION:
                    request.predicted.record(*counts)
        return credited

    def guesses(self, results: Mapping[str, list[bool]], leading: set[str]) -> list[bool]:
        """Returns how those of the leading proposers did."""
        for name, rights in results.items():
            self.count("guesses", len(rights), name)
            self.count("right_guesses", sum(rights), name)
        return [right for name, rights in results.items() if name in leading for right in rights]

    def round(
        self, plan: Plan, proposals: list[Proposal], result: StepResult, phases: Phases, draft_passes: int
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

    def _bounded(self, tag: str) -> str:
        if len(self._tags) < MAX_TAGS:
            self._tags.add(tag)
        return tag if tag in self._tags else OTHER_TAGS
