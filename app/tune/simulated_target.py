"""A simulated target, which verifies drafts against recorded answers and takes the measured time."""

import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from app.tune.answers import RecordedAnswer
from app.tune.passes import TargetTimings
from engine.cache.block_pool import BlockPool
from engine.messages import HiddenStates, Step, StepResult, Verdict
from engine.native.scheduler import ScheduledRequest, Scheduler
from engine.plans import Drafts, NextRound, Plan, RoundResult
from engine.rounds.local_target import InProcessTarget
from engine.tree import ROOT


class SimulatedClock:
    """Real time, plus the simulated waits, minus the time that the simulation itself takes."""

    def __init__(self) -> None:
        self._ahead = 0.0

    def __call__(self) -> float:
        return time.perf_counter() + self._ahead

    def skip(self, seconds: float) -> None:
        self._ahead += seconds

    def set(self, now: float) -> None:
        self._ahead = now - time.perf_counter()


class SimulatedTarget(InProcessTarget):
    """A target with the real scheduler and no model. The router's work overlaps a pass, as in a server.

    The target's sampled tokens never depend on the draft, so the recorded answer decides every verdict.
    """

    def __init__(self, costs: TargetTimings, clock: SimulatedClock) -> None:
        super().__init__(clock)
        self.info, self._costs, self._clock = costs.info, costs, clock
        self.answers: dict[str, RecordedAnswer] = {}
        # This hook drafts ahead until the given end of a pass, and returns how much that delays the pass.
        self.meanwhile: Callable[[float], float] = lambda end: 0.0
        self.before_draft: Callable[[], object] = lambda: None  # This hook evicts the CPU caches.
        pool, info = BlockPool(costs.info.total_blocks, prefix_caching=False), costs.info
        self._scheduler = Scheduler(pool, info.max_rows, info.max_running, info.max_model_len)
        self._free_at, self._follows_pass = 0.0, False

    def send(self, plan: Plan) -> None:
        super().send(plan)
        if not plan.revises:
            self._free_at, self._follows_pass = self._clock() + self._costs.trip / 2, False

    async def result(self) -> Drafts | RoundResult:
        """Turns the clock back to when the first rank began this work, and on to the report's arrival."""
        now = self._clock()
        self._clock.set(self._free_at)
        report = await super().result()
        self._free_at = self._clock()
        self._follows_pass = isinstance(report, RoundResult) and report.next is NextRound.RUNS
        self._clock.set(max(now, self._free_at + self._costs.trip / 2))
        return report

    def verify(self, step: Step) -> StepResult:
        began = self._clock()
        result = self._verify(step)
        self._clock.set(began)
        end = began + result.model_seconds
        end += self.meanwhile(end)
        if not step.prelaunch:
            self.before_draft()
        self._clock.set(end)
        return result

    def states(self, positions: Mapping[str, range], aux_layers: Sequence[int]) -> HiddenStates:
        held = {
            key: own
            for key, own in positions.items()
            if (request := self._scheduler.running.get(key)) and own.stop <= request.table.computed
        }
        if not held:
            return HiddenStates({})
        rows = np.concatenate([self.answers[key].rows(own, aux_layers) for key, own in held.items()])
        return HiddenStates(
            {key: len(own) for key, own in held.items()}, self.answers[next(iter(held))].dtype, rows
        )

    def _verify(self, step: Step) -> StepResult:
        scheduler = self._scheduler
        for key in step.dropped:
            scheduler.drop(key)
        for added in step.added:
            scheduler.add(added)
        works, _ = scheduler.schedule(step.trees)
        prefill_rows = sum(len(work.span.tokens) for work in works if not work.request.decoding)
        rows, verdicts = sum(len(work.span.tokens) for work in works), {}
        for work in works:
            tokens, path = self._walk(work) if work.gives_verdict else ((), [])
            if tokens:
                work.request.tokens += tokens
                verdicts[work.request.id] = Verdict(tokens, len(work.tree))
            scheduler.commit(work, path)
        ran_on = self._follows_pass and rows == 1
        seconds = self._costs.ran_on if ran_on else self._costs.seconds(rows) if rows else 0.0
        return StepResult(verdicts, (), {}, scheduler.occupancy, prefill_rows, seconds)

    def _walk(self, work: ScheduledRequest) -> tuple[tuple[int, ...], list[int]]:
        """Returns the verdict's tokens and the accepted nodes. An answer always ends on a bonus token."""
        rest = self.answers[work.request.id].tokens[len(work.request.tokens) :]
        children = work.tree.children()
        path: list[int] = []
        for token in rest[:-1]:
            if (node := children.get((path[-1] if path else ROOT, token))) is None:
                break
            path.append(node)
        return rest[: len(path) + 1], path
