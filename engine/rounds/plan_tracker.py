"""The router's record of the plans that it has sent, and of what the first rank is doing with them."""

import math
from collections.abc import Mapping

from engine.contracts import Target
from engine.controller.round_plan import RoundPlan
from engine.messages import Step
from engine.plans import DraftOrder, NextRound, Plan, RoundResult

# The rounds of a plan bound how far the first rank can get ahead of the router.
_PLAIN_ROUNDS, _DRAFTED_ROUNDS = 64, 16
_FRESH_SECONDS = 0.1  # Where rounds are slow, a plan with drafts is revised at least this often.


class PlanTracker:
    """Sends plans, and revises a running plan before it runs out, so that the first rank need not wait."""

    def __init__(self, target: Target) -> None:
        self._target, self._number = target, 0
        self.reset()

    def reset(self) -> None:
        self.next = NextRound.WAITS
        self.in_force = RoundPlan(())  # the decisions behind the plan that the rank last reported following
        self._sent: RoundPlan | None = None  # those behind a later plan, until the rank reports following it
        self._is_running = self.is_revisable = False
        self._rounds = self._age = 0
        self._fresh_seconds = 0.0

    @property
    def busy(self) -> bool:
        """True if the rank has more to report, or may not have carried out a revision's drops."""
        return bool(self.next or self._sent)

    @property
    def may_revise(self) -> bool:
        return self._is_running and self.is_revisable and not self._sent

    @property
    def is_stale(self) -> bool:
        return 2 * self._age >= self._rounds or self._fresh_seconds <= 0

    def send(
        self,
        decisions: RoundPlan,
        step: Step,
        orders: Mapping[str, DraftOrder],
        *,
        most_rounds: int | None = None,
        chosen: bool = False,
        consults: bool = False,
    ) -> None:
        """Starts a run, or revises the one that is under way. A run with `most_rounds` is never revised."""
        drafts = any(len(order.requests) > len(order.once) for order in orders.values())
        self._rounds = rounds = min(
            most_rounds or _PLAIN_ROUNDS, _DRAFTED_ROUNDS if drafts else _PLAIN_ROUNDS
        )
        self._number, self._age = self._number + 1, 0
        self._fresh_seconds = _FRESH_SECONDS if drafts else math.inf
        self._sent = decisions.copy_budgets()
        self._is_running, self.is_revisable = not consults, most_rounds is None
        revises = self.next is NextRound.RUNS
        self._target.send(Plan(self._number, step, orders, rounds, chosen, consults, revises))

    def halt(self) -> None:
        if self._is_running:
            self._is_running = False
            self._target.halt()

    def follow(self, result: RoundResult | None) -> None:
        """Notes a round's result, or with None its drafts."""
        if self._sent and (result is None or result.plan == self._number):
            self.in_force, self._sent = self._sent, None
        self.next, self._age = result.next if result else NextRound.WAITS, self._age + 1
        self._fresh_seconds -= result.seconds if result else 0.0
        self._is_running &= self.next is NextRound.RUNS
