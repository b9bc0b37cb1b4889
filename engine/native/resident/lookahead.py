"""Drafting ahead: while the target verifies a tree, the draft makes trees for the likeliest verdicts."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engine.tree import ROOT
from engine.tree_shape import TreeShape

_MOST_VERDICTS, _MOST_NODES = 12, 300
_USUAL_RATE = 0.75  # It only ranks the verdicts, whose order hardly depends on it.


class Lookahead:
    """One large tree: the shape being verified, guesses at its bonus token, and the shape below each."""

    def __init__(self, shape: TreeShape) -> None:
        self._shape = shape
        guesses = shape.likely_bonus_tokens(_USUAL_RATE)[
            : min(_MOST_VERDICTS, _MOST_NODES // (1 + len(shape)))
        ]
        self.parents = [*shape.parents, *[parent for parent, _ in guesses]]
        self.ranks = [*shape.ranks, *[rank for _, rank in guesses]]
        # For each guess, the large tree's index of its bonus token and then of each node below it.
        self._copies = [[len(shape) + guess] for guess in range(len(guesses))]
        for parent, rank in zip(shape.parents, shape.ranks, strict=True):
            for copy in self._copies:
                copy.append(len(self.parents))
                self.parents.append(copy[1 + parent])
                self.ranks.append(rank)

    def find(self, nodes: NDArray[np.int64], verdicts: NDArray[np.int32]) -> NDArray[np.int64] | None:
        """Returns the next trees from the large trees `nodes`, or None if any verdict was not guessed."""
        trees = []
        for tokens, (count, *new) in zip(nodes.tolist(), verdicts.tolist(), strict=False):
            if (tree := self._tree_after(tokens, new[:count])) is None:
                return None
            trees.append(tree)
        return np.array(trees)

    def _tree_after(self, tokens: Sequence[int], verdict: Sequence[int]) -> list[int] | None:
        known = len(self._shape) + len(self._copies)
        children = {edge: node for node, edge in enumerate(zip(self.parents[:known], tokens, strict=False))}
        node = ROOT
        for token in verdict:
            node = children.get((node, token), known)
        if not len(self._shape) <= node < known:
            return None
        return [tokens[each] for each in self._copies[node - len(self._shape)][1:]]
