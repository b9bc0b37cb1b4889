"""The router's record of the plans that it has sent, and of what the first rank is doing with them."""

import math
from collections.abc import Mapping

from engine.contracts import Target
from engine.controller.decisions import RoundDecisions
from engine.messages import Step
from engine.plans import DraftOrder, NextRound, Plan, RoundResult

# A plan's number of rounds bounds how far the first rank can get ahead of the router.
_PLAIN_ROUNDS, _DRAFTED_ROUNDS = 64, 16
_REFRESH_SECONDS = 0.1  # Where rounds are slow, a plan with drafts is revised at least this often.


class PlanTracker:
    """Sends plans, and revises a running plan before it runs out, so that the first rank need not wait."""

    def __init__(self, target: Target) -> None:
        self._target, self._plan_number = target, 0
        self.reset()

    def reset(self) -> None:
        self.next = NextRound.WAITS  # what the rank has said that it does next
        self.acknowledged = RoundDecisions(())  # those of the plan that the rank last reported following
        self._unacknowledged: RoundDecisions | None = None  # those of a later plan that is on its way
        self._is_running = False  # True from the start of a run until it is halted or ends
        self.allows_revisions = False  # A run that must end after a given number of rounds does not.
        self._planned_rounds = self._rounds_done = 0
        self._seconds_to_refresh = 0.0

    @property
    def busy(self) -> bool:
        """True if the rank has more to report, or may not have carried out a revision's drops."""
        return self.next is not NextRound.WAITS or self._unacknowledged is not None

    @property
    def can_revise_now(self) -> bool:
        """Only one revision is on its way at a time."""
        return self._is_running and self.allows_revisions and self._unacknowledged is None

    @property
    def is_due_for_refresh(self) -> bool:
        """True once half of the plan's rounds are used up, or its budgets have grown old."""
        return 2 * self._rounds_done >= self._planned_rounds or self._seconds_to_refresh <= 0

    def send(
        self,
        decisions: RoundDecisions,
        step: Step,
        orders: Mapping[str, DraftOrder],
        *,
        max_rounds: int | None = None,
        has_first_trees: bool = False,
        router_chooses: bool = False,
    ) -> None:
        """Starts a run, or revises the one that is under way. A run with `max_rounds` is never revised."""
        keeps_drafting = any(len(order.requests) > len(order.first_round_only) for order in orders.values())
        usual_rounds = _DRAFTED_ROUNDS if keeps_drafting else _PLAIN_ROUNDS
        self._planned_rounds, self._rounds_done = min(max_rounds or usual_rounds, usual_rounds), 0
        self._plan_number += 1
        self._seconds_to_refresh = _REFRESH_SECONDS if keeps_drafting else math.inf
        self._unacknowledged = decisions.without_trees()
        # A rank that waits for the router's trees stops in every round, so there is no run to halt.
        self._is_running, self.allows_revisions = not router_chooses, max_rounds is None
        revises = self.next is NextRound.RUNS
        self._target.send(
            Plan(
                self._plan_number,
                step,
                orders,
                self._planned_rounds,
                has_first_trees,
                router_chooses,
                revises,
            )
        )

    def halt(self) -> None:
        if self._is_running:
            self._is_running = False
            self._target.halt()

    def note_drafts(self) -> None:
        """Notes that the rank has sent a round's drafts, and now waits for the router to choose the trees."""
        self._acknowledge()
        self.next, self._is_running = NextRound.WAITS, False

    def note_result(self, result: RoundResult) -> None:
        if result.plan == self._plan_number:
            self._acknowledge()
        self.next = result.next
        self._rounds_done += 1
        self._seconds_to_refresh -= result.seconds
        self._is_running &= self.next is NextRound.RUNS

    def _acknowledge(self) -> None:
        if self._unacknowledged:
            self.acknowledged, self._unacknowledged = self._unacknowledged, None
