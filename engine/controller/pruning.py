"""Decides how many nodes to verify where no other proposer competes for the rows, as in a planned round."""

from collections.abc import Sequence

from engine.controller.acceptance import corrected
from engine.messages import Budget
from engine.tree import ROOT, Tree

_EXPLORE_EVERY = 24  # rounds between tries of a larger pass than the best one known


def explored(best: int, most: int, round_number: int) -> int:
    """Returns `best`, except in the few rounds that time a larger pass."""
    return min(most, best + 1 + best // 4) if round_number % _EXPLORE_EVERY == 0 else best


def paying_nodes(tree: Tree, budget: Budget, corrections: Sequence[float], round_number: int) -> Tree:
    """Returns the tree's first nodes, as far as each one's chance of acceptance exceeds its price."""
    if not budget.prices:
        return tree
    chances: list[float] = []
    alone = corrected(corrections, [budget.trust * confidence for confidence in tree.confidences])
    for own, parent, price in zip(alone, tree.parents, budget.prices, strict=False):
        chance = own if parent == ROOT else own * chances[parent]
        if chance <= price:
            break
        chances.append(chance)
    return tree.first(explored(len(chances), len(tree.tokens), round_number))
