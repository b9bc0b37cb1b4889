"""A simulated target, which verifies drafts against recorded answers and takes the measured time."""

import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from msgspec import structs

from app.tune.answers import RecordedAnswer
from app.tune.passes import TargetTimings
from engine.cache.block_pool import BlockPool
from engine.messages import HiddenStates, Step, StepResult, Verdict
from engine.native.scheduler import ScheduledRequest, Scheduler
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


class SimulatedTarget:
    """A target with the real scheduler and no model. The router's work overlaps a pass, as in a server.

    The target's sampled tokens never depend on the draft, so the recorded answer decides every verdict.
    """

    def __init__(self, costs: TargetTimings, clock: SimulatedClock) -> None:
        self.info, self._costs, self._clock = costs.info, costs, clock
        self.answers: dict[str, RecordedAnswer] = {}
        # This hook drafts ahead until the given end of a pass, and returns how much that delays the pass.
        self.meanwhile: Callable[[float], float] = lambda end: 0.0
        self.before_draft: Callable[[], object] = lambda: None  # This hook evicts the CPU caches.
        pool, info = BlockPool(costs.info.total_blocks, prefix_caching=False), costs.info
        self._scheduler = Scheduler(pool, info.max_rows, info.max_running, info.max_model_len)
        self._next: Step | None = None
        self._begins, self._next_started = 0.0, False

    def send(self, step: Step) -> None:
        self._next, self._begins = step, self._clock() + self._costs.trip / 2

    def halt(self) -> None:
        self._next = self._next and structs.replace(self._next, multi_step=0)

    async def result(self) -> StepResult:
        step, now = self._next, self._clock()
        assert step
        result = self._verify(step)
        self._clock.set(now)
        end = self._begins + result.model_seconds
        end += self.meanwhile(end)
        now = max(self._clock(), end + self._costs.trip / 2)
        self._next, self._begins = step.after(result), end
        self._next_started = self._next is not None
        if not self._next_started:
            self.before_draft()
        self._clock.set(now)
        return structs.replace(result, next_started=self._next_started)

    async def recover(self) -> None:
        """A simulated target never fails."""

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
        seconds = self._costs.ran_on if self._next_started else self._costs.seconds(rows) if rows else 0.0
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
