"""Chooses how a draft worker drafts ahead for a resident batch, and for which shape, by tokens a second.

Passes that draft ahead are free while the target verifies. But the larger a tree is, the more verdicts it can
have, and the fewer of them are guessed. So the best tree is not the one that is best when the two take turns.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine.controller.costs import PassTimeCurve
from engine.lookahead import hit_rates, pass_rows
from engine.messages import ProposerInfo
from engine.tree_shape import TreeShape, paying_shape

_MOST_ROWS = 384  # With its padding, a pass that drafts ahead then fits the memory that graphs have.
_MOST_NODES = 300  # of one request's lookahead
_LEAST_GAIN = 1.05  # of drafting ahead over taking turns, and of going on without a tree over waiting
_LEAST_CHANCES = (0.03, 0.08, 0.2)  # of a node, in the shapes that are tried
_GUESSES = (4, 8, 12)
_RATE_STEP, _TIME_STEP = 0.05, 1.15


class AheadPlan(NamedTuple):
    guesses: int = 0  # the number of verdicts for which the worker drafts ahead
    waits: bool = True  # If False, a request whose verdict was not guessed has no tree in the next round.


class AheadCosts(NamedTuple):
    """What a batch's speed depends on. It is rounded, so that the choices for it can be cached."""

    requests: int
    rate: float
    plain_seconds: float  # of the target's pass without trees
    node_seconds: float  # of one more node in every tree
    trip_seconds: float  # what a call to the draft worker takes besides its passes
    draft_seconds: tuple[tuple[int, float], ...]  # of a draft pass, by its rows
    max_rows: int  # of a draft pass

    @classmethod
    def of(cls, requests: int, rate: float, seconds: Sequence[float], info: ProposerInfo) -> "AheadCosts":
        """`seconds` are the plain pass's, a node's and a trip's."""
        unit = 1 << max(0, requests.bit_length() - 3)
        plain, node, trip = (_TIME_STEP ** round(math.log(max(own, 1e-6), _TIME_STEP)) for own in seconds)
        rate, rows = min(0.99, _RATE_STEP * round(rate / _RATE_STEP)), min(_MOST_ROWS, info.max_rows)
        return cls(
            requests + -requests % unit, rate, plain, node, trip, tuple(info.pass_seconds.items()), rows
        )

    def lookahead_seconds(self, shape: TreeShape, guesses: int) -> float:
        """Of its passes. It is infinite if the lookahead is too large."""
        rows = [self.requests * own for own in pass_rows(shape, guesses)]
        fits = max(rows) <= self.max_rows and guesses * (1 + len(shape)) <= _MOST_NODES
        return sum(map(_pass_costs(self.draft_seconds), rows)) if fits else math.inf


@functools.lru_cache(4096)
def fastest_way(costs: AheadCosts, shape: TreeShape, is_fixed: bool = False) -> tuple[float, AheadPlan]:
    """Returns a request's tokens a second with this shape, and the plan that gives them."""
    accepted, verifying = (
        shape.accepted_tokens(costs.rate),
        costs.plain_seconds + len(shape) * costs.node_seconds,
    )
    drafting = costs.trip_seconds + shape.depth * _pass_costs(costs.draft_seconds)(costs.requests)
    speeds = {AheadPlan(): _LEAST_GAIN * (1 + accepted) / (verifying + drafting)}
    for guesses in _GUESSES:
        seconds = max(verifying, costs.trip_seconds + costs.lookahead_seconds(shape, guesses))
        hit, hit_without_tree = hit_rates(shape, guesses, costs.rate)
        speeds[AheadPlan(guesses)] = (1 + accepted) / (seconds + (1 - hit**costs.requests) * drafting)
        if hit_without_tree and not is_fixed:  # A request with a fixed depth never decodes without its draft.
            with_trees = hit_without_tree / (hit_without_tree + 1 - hit)
            speeds[AheadPlan(guesses, waits=False)] = (1 + with_trees * accepted) / seconds / _LEAST_GAIN
    best = max(speeds, key=speeds.__getitem__)
    return speeds[best], best


@functools.lru_cache(1024)
def fastest_shape(costs: AheadCosts, most_nodes: int, deepest: int) -> TreeShape:
    def speed(shape: TreeShape) -> float:
        return fastest_way(costs, shape)[0]

    best = TreeShape.chain(1)
    for depth in range(1, deepest + 1):
        shape = max(
            [_likely_shape(costs.rate, least, most_nodes, depth) for least in _LEAST_CHANCES], key=speed
        )
        if shape.depth < depth or speed(shape) < speed(best):
            break
        best = shape
    return best


@functools.lru_cache(1024)
def _likely_shape(rate: float, least_chance: float, most_nodes: int, deepest: int) -> TreeShape:
    return paying_shape(rate, [least_chance] * most_nodes, deepest)


@functools.lru_cache(16)
def _pass_costs(seconds: tuple[tuple[int, float], ...]) -> Callable[[int], float]:
    return functools.cache(PassTimeCurve(dict(seconds), _MOST_ROWS))
