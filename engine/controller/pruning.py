"""Decides how many nodes of a single draft to verify, in a round whose trees the first rank chooses."""

from collections.abc import Sequence

from engine.controller.calibration import corrected
from engine.messages import Budget
from engine.tree import ROOT, Tree

_EXPLORE_EVERY = 24  # rounds between tries of a larger pass than the best one known


def with_exploration(best_count: int, max_count: int, round_number: int) -> int:
    """Returns `best_count`, except in the few rounds that time a larger pass."""
    return (
        min(max_count, best_count + 1 + best_count // 4) if round_number % _EXPLORE_EVERY == 0 else best_count
    )


def paying_nodes(tree: Tree, budget: Budget, corrections: Sequence[float], round_number: int) -> Tree:
    """Returns as many of the tree's first nodes as give the most expected tokens, less their prices."""
    if budget.is_fixed_depth:
        return tree
    chances: list[float] = []
    net_tokens = [0.0]  # by the number of nodes
    calibrated = corrected(corrections, [budget.trust * confidence for confidence in tree.confidences])
    prices = budget.stepped_prices or budget.prices
    for if_reached, parent, price in zip(calibrated, tree.parents, prices, strict=False):
        chances.append(if_reached if parent == ROOT else if_reached * chances[parent])
        net_tokens.append(net_tokens[-1] + chances[-1] - price)
    return tree.first(with_exploration(net_tokens.index(max(net_tokens)), len(tree.tokens), round_number))
