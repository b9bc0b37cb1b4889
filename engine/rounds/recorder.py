"""Writes what happens in a router's rounds into its counts."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from engine.contracts import FALLBACKS
from engine.messages import Proposal, StepResult, Verdict
from engine.rounds.controller import Plan
from engine.rounds.request import Request
from engine.stats.counts import CONTEXT_BOUNDS, MAX_TAGS, OTHER_TAGS, PHASES, TEMPERATURE_BOUNDS, Counts, band
from engine.tree import Tree, depths


@dataclass(slots=True)
class Phases:
    """Where one round's seconds went."""

    draft: float = 0.0
    verify: float = 0.0
    transport: float = 0.0
    scheduling: float = 0.0
    detokenising: float = 0.0


class Recorder:
    def __init__(self) -> None:
        self.counts = Counts()
        self._tags: set[str] = set()
        for cause in FALLBACKS:  # Prometheus sees no increase in a series' first sample
            self.counts.count("fallbacks", 0, cause)

    @contextmanager
    def own_cost(self) -> Iterator[None]:
        began = time.thread_time()
        yield
        self.counts.count("statistics_seconds", time.thread_time() - began)

    def tokens(self, request: Request, emitted: int) -> None:
        counts, now = self.counts, time.perf_counter()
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
        tree = plan.trees.get(request.id, Tree()).first(verdict.verified)
        keys = [
            ("context_length", band(len(request.tokens) - emitted, CONTEXT_BOUNDS)),
            ("temperature", band(request.sampling.temperature, TEMPERATURE_BOUNDS)),
            ("prompt", request.prompt_kind),
            ("depth", str(request.fixed_depth or "auto") if request.id in plan.speculating else "0"),
        ]
        if request.speculation.tag:
            keys.append(("tag", self._bounded(request.speculation.tag)))
        parts = [request.acceptance, self.counts.total, *(self.counts.slices[key] for key in keys)]
        depth = tree.depth
        for part in parts:
            part.record(len(tree), depth, len(verdict.tokens) - 1, emitted)
            part.guesses += len(guesses)
            part.right_guesses += sum(guesses)
        if tree:
            parts += [
                self.counts.slices["proposer", name]
                for name in self._credit(plan, request, verdict, tree, emitted)
            ]
        if timing and request.id in plan.speculating:
            for part in parts:
                part.seconds += timing[0]
                part.plain_seconds += timing[1] * emitted

    def _credit(self, plan: Plan, request: Request, verdict: Verdict, tree: Tree, emitted: int) -> list[str]:
        """Counts for each proposer the nodes that it offered, whether or not another did too."""
        nodes, candidates = plan.nodes[request.id], plan.candidates[request.id]
        accepted = [node for node, _ in candidates.along(verdict.tokens)][1:]
        levels, credited = depths(tree.parents), []
        for name in candidates.trust:
            own = [level for level, node in zip(levels, nodes, strict=False) if name in node.confidences]
            if own:
                hits = sum(name in node.confidences for node in accepted)
                self.counts.slices["proposer", name].record(len(own), max(own), hits, emitted)
                credited.append(name)
        return credited

    def guesses(self, results: list[tuple[str, bool]], leading: set[str]) -> list[bool]:
        """Returns how those of the leading proposers did."""
        for name, right in results:
            self.counts.count("guesses", label=name)
            self.counts.count("right_guesses", int(right), name)
        return [right for name, right in results if name in leading]

    def round(self, plan: Plan, proposals: list[Proposal], result: StepResult, phases: Phases) -> None:
        counts = self.counts
        counts.count("preemptions", len(result.preempted))
        for cause in plan.fallbacks:
            counts.count("fallbacks", label=cause)
        for proposal in proposals:
            counts.count("ahead_tries", proposal.ahead_tries)
            counts.count("ahead_hits", proposal.ahead_hits)
        if result.prefill_rows:
            counts.count("prefill_seconds", sum(getattr(phases, phase) for phase in PHASES))
        elif result.verdicts:
            counts.count("decode_rounds")
            counts.count("decode_seats", len(result.verdicts))
            counts.count("draft_passes", max((len(proposal.passes) for proposal in proposals), default=0))
            for phase in PHASES:
                counts.count("phase_seconds", getattr(phases, phase), phase)

    def _bounded(self, tag: str) -> str:
        if len(self._tags) < MAX_TAGS:
            self._tags.add(tag)
        return tag if tag in self._tags else OTHER_TAGS
