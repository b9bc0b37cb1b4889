"""Turns a plan's order into one shape of tree for the whole batch, if one shape suits it."""

from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from engine.messages import Budget
from engine.plans import DraftOrder, Plan
from engine.rounds.draft_session import DraftSession, PlannedRequest
from engine.rounds.resident.ahead_plan import AheadCosts, AheadPlan, fastest_shape, fastest_way
from engine.tree_shape import MOST_NODES, TreeShape, best_shape

_BETTER_SHAPE = 1.03  # A new shape needs new buffers, so it must promise this many times the gain.
_KNOWN_SHAPES = 8
_LEAST_TRIP_SECONDS, _TRIP_FADING = 0.0003, 0.03
_FADING = 0.3  # The router's rates follow a few rounds' luck, which must not change the shape.


class BatchPlan(NamedTuple):
    """What the first rank asks of a resident drafter."""

    name: str  # of the drafter
    session: DraftSession
    order: DraftOrder
    shape: TreeShape
    depths: dict[str, int]  # the greatest depth of each drafted request, in the batch's order
    rate: float  # of the draft's first choice
    ahead: AheadPlan
    ahead_seconds: float  # what the passes of its lookahead should take


class BatchPlanner:
    """Chooses the batch for each plan. It prefers shapes that it has used, whose buffers are still kept."""

    def __init__(self) -> None:
        self._shapes: list[TreeShape] = []  # the latest first
        self._rate: float | None = None
        self._trip_seconds = 2 * _LEAST_TRIP_SECONDS

    def __call__(
        self,
        plan: Plan,
        sessions: Mapping[str, DraftSession],
        decoding: Mapping[str, PlannedRequest],
        running: TreeShape | None,
        may_reshape: bool,
    ) -> BatchPlan | None:
        """Returns the resident batch that carries out the plan, if one does. It leaves out any probes."""
        orders = [(name, order) for name, order in plan.orders.items() if order.requests]
        name, order = orders[0] if len(orders) == 1 else ("", DraftOrder())
        if not ((session := sessions.get(name)) and session.channel.info.resident) or order.greedy:
            return None
        # One shape would give every request the urgent requests' tree, or none.
        if order.has_urgent_requests:
            return None
        budgets = {
            request_id: order.budgets[order.requests[request_id]]
            for request_id in decoding
            if request_id in order.requests and request_id not in order.first_round_only
        }
        info, automatic = session.channel.info, sum([bool(budget.prices) for budget in budgets.values()])
        if not (budgets and 2 * len(budgets) >= len(decoding) and automatic in (0, len(budgets))):
            return None
        # Where waiting for a pass is free, a tree does better to grow by confidence, and so does a lookahead.
        if (automatic or order.ahead) and not info.asynchronous:
            return None
        deepest, rate = max(budgets.values(), key=_depth), fmean([each.rate for each in budgets.values()])
        if deepest.depth > info.max_depth:
            deepest = replace(deepest, depth=info.max_depth)
        if automatic:
            rate = self._rate = rate if self._rate is None else self._rate + _FADING * (rate - self._rate)
        costs = None
        if order.ahead and not session.channel.is_colocated:
            costs = AheadCosts.of(
                len(budgets), rate, (order.plain_seconds, order.node_seconds, self._trip_seconds), info
            )
        if automatic:
            shape = running if running and not may_reshape else self._best(rate, deepest, costs)
        elif deepest.depth > MOST_NODES:
            return None
        elif running and running.is_chain and _is_cut_short(budgets, decoding, running.depth):
            shape = running
        else:
            shape = TreeShape.chain(deepest.depth)
        depths = {i: _depth_limit(budget, decoding[i], shape) for i, budget in budgets.items()}
        ahead = fastest_way(costs, shape, not automatic)[1] if costs else AheadPlan()
        seconds = costs.lookahead_seconds(shape, ahead.guesses) if costs and ahead.guesses else 0.0
        return BatchPlan(name, session, order, shape, depths, rate, ahead, seconds)

    def time_trip(self, seconds: float) -> None:
        """Notes how much longer than its passes a lookahead took to arrive."""
        self._trip_seconds += _TRIP_FADING * (
            min(max(_LEAST_TRIP_SECONDS, seconds), 3 * self._trip_seconds) - self._trip_seconds
        )

    def _best(self, rate: float, budget: Budget, ahead: AheadCosts | None) -> TreeShape:
        def worth(shape: TreeShape) -> float:
            return (
                fastest_way(ahead, shape)[0] if ahead else shape.gain(rate, budget.prices, budget.pass_price)
            )

        if ahead:
            best = fastest_shape(ahead, len(budget.prices), budget.depth)
        else:
            best = best_shape(rate, budget.prices, budget.pass_price, budget.depth)
        enough, fitting = (
            worth(best) / _BETTER_SHAPE,
            [s for s in self._shapes if len(s) <= len(budget.prices)],
        )
        shape = next((known for known in fitting if worth(known) >= enough), best)
        self._shapes = [shape, *[known for known in self._shapes if known != shape]][:_KNOWN_SHAPES]
        return shape


def _depth(budget: Budget) -> int:
    return budget.depth


def _is_asked(budget: Budget, request: PlannedRequest) -> bool:
    """Whether the depth is a request's own. The router shortens a chain near its request's end."""
    return not budget.prices and len(request.tokens) + budget.depth + 1 < request.max_length


def _is_cut_short(budgets: Mapping[str, Budget], decoding: Mapping[str, PlannedRequest], depth: int) -> bool:
    """Whether no chain is deeper than `depth`, and any that is shorter is so only because it ends."""
    return all(
        budget.depth == depth or (budget.depth < depth and not _is_asked(budget, decoding[request_id]))
        for request_id, budget in budgets.items()
    )


def _depth_limit(budget: Budget, request: PlannedRequest, shape: TreeShape) -> int:
    """The device itself keeps a request within its length, so only a depth that was asked for counts."""
    return min(budget.depth, shape.depth) if _is_asked(budget, request) else shape.depth
