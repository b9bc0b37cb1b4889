"""A target in the router's own process, for simulations."""

from collections.abc import Callable
from time import perf_counter

from engine.messages import Step, StepResult, TargetInfo
from engine.plans import Drafts, Plan, RoundResult
from engine.rounds.resident.rounds import OpenResident
from engine.rounds.runner import RoundRunner


class InProcessTarget:
    """Implements `Target` with a `RoundRunner`, which runs a round when its result is awaited."""

    info: TargetInfo

    def __init__(
        self, clock: Callable[[], float] = perf_counter, open_resident: OpenResident = lambda *_: None
    ) -> None:
        self.runner = RoundRunner(lambda step: self.verify(step), open_resident, clock)

    def verify(self, step: Step) -> StepResult:
        raise NotImplementedError

    def can_draft(self, proposer: str) -> bool:
        return proposer in self.runner.available()

    def send(self, plan: Plan) -> None:
        self.runner.receive(plan)

    def halt(self) -> None:
        self.runner.halt()

    async def result(self) -> Drafts | RoundResult:
        assert self.runner.busy
        while not (report := self.runner.turn()):
            pass
        return report

    async def recover(self) -> None:
        self.runner.reset()
