"""Drafting ahead: while the target verifies a tree, the draft makes trees for the likeliest verdicts."""

import functools
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from engine.tree import ROOT
from engine.tree_shape import WIDEST, TreeShape, path_to, rank_odds

NO_TREE = -1  # the tokens of a request whose verdict was not guessed
_ROOT_GUESSES = 2  # A request without a tree can get one again only through a guess at the root.
_USUAL_RATE = 0.75  # It only ranks the verdicts, whose order hardly depends on it.


class Lookahead:
    """One large tree: the shape being verified, guesses at its bonus token, and the shape below each."""

    def __init__(self, shape: TreeShape, guesses: int) -> None:
        given = len(shape)
        chosen = _likeliest(shape)[:guesses]
        self.parents = [*shape.parents, *[parent for parent, _ in chosen]]
        self.ranks = [*shape.ranks, *[rank for _, rank in chosen]]
        # For each guess, the large tree's index of its bonus token and then of each node below it.
        copies = [[given + guess] for guess in range(len(chosen))]
        for parent, rank in zip(shape.parents, shape.ranks, strict=True):
            for copy in copies:
                copy.append(len(self.parents))
                self.parents.append(copy[1 + parent])
                self.ranks.append(rank)
        paths = [path_to(copy[0], self.parents) for copy in copies]
        # For each guess: the nodes of its tree, the length of its verdict, and the nodes of that verdict.
        self.trees, self.lengths = np.array(copies)[:, 1:], np.array(list(map(len, paths)))
        self.paths = np.array([path + [0] * (shape.depth + 1 - len(path)) for path in paths])
        self.is_padding = np.arange(shape.depth + 1) >= self.lengths[:, None]

    def find(self, nodes: NDArray[np.int32], verdicts: NDArray[np.int32]) -> NDArray[np.int32]:
        """Returns the next trees from the large trees `nodes`. A verdict is a count, and then its tokens."""
        same = (nodes[:, self.paths] == verdicts[:, None, 1:]) | self.is_padding
        right = same.all(2) & (self.lengths == verdicts[:, :1])  # [requests, guesses]
        trees = np.take_along_axis(nodes, self.trees[right.argmax(1)], 1)
        trees[~right.any(1)] = NO_TREE
        return trees


@functools.lru_cache(256)
def lookahead_of(shape: TreeShape, guesses: int) -> Lookahead:
    return Lookahead(shape, guesses)


@functools.lru_cache(1024)
def pass_rows(shape: TreeShape, guesses: int) -> list[int]:
    """The most rows that one request has in each of the passes that draft its lookahead."""
    levels = 0, *shape.depths
    running = Counter(levels[1 + node] for node in set(shape.parents))
    return [shape.depth + 1 + len(shape), *[guesses * rows for rows in running.values()]]


@functools.lru_cache(4096)
def hit_rates(shape: TreeShape, guesses: int, rate: float) -> tuple[float, float]:
    """How often a request's verdict is among the guesses if it has a tree, and how often if it has none."""
    chances, chosen = shape.bonus_chances(rate), _likeliest(shape)[:guesses]
    at_root = sum([parent == ROOT for parent, _ in chosen])
    return sum([chances.get(guess, 0.0) for guess in chosen]), sum(rank_odds(rate)[:at_root])


@functools.lru_cache(256)
def _likeliest(shape: TreeShape) -> list[tuple[int, int]]:
    """The parent and the rank of each guess at the bonus token, in the order in which they are added."""
    ranks = range(shape.parents.count(ROOT), shape.parents.count(ROOT) + _ROOT_GUESSES)
    at_root = [(ROOT, rank) for rank in ranks if ranks.stop <= WIDEST]
    chances = shape.bonus_chances(_USUAL_RATE)
    return at_root + sorted(chances.keys() - at_root, key=lambda guess: (-chances[guess], guess))
