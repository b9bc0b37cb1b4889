"""The shape of a draft tree without its tokens. With one shape for a whole batch, a round needs no host."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heappop, heappush

from engine.tree import ROOT, depths

WIDEST = 4  # the most children of a node
MOST_NODES = 31
# When a draft's first choice is wrong, its second, third and fourth are right about this often.
_RUNNERS_UP = (0.4, 0.15, 0.1)


@dataclass(frozen=True, slots=True)
class TreeShape:
    """Node `i` is the draft's choice number `ranks[i]` after `parents[i]`. Nodes are in order of depth."""

    parents: tuple[int, ...]
    ranks: tuple[int, ...]

    def __post_init__(self) -> None:
        assert 0 < len(set(zip(self.parents, self.ranks, strict=True))) == len(self.ranks) <= MOST_NODES
        assert all(ROOT <= parent < node for node, parent in enumerate(self.parents))
        assert all(0 <= rank < WIDEST for rank in self.ranks) and list(self.depths) == sorted(self.depths)

    @classmethod
    def chain(cls, depth: int) -> "TreeShape":
        return cls(tuple(range(ROOT, depth - 1)), (0,) * depth)

    def __len__(self) -> int:
        return len(self.parents)

    @property
    def depths(self) -> tuple[int, ...]:
        return depths(self.parents)

    @property
    def depth(self) -> int:
        return self.depths[-1]

    @property
    def is_chain(self) -> bool:
        return self.depth == len(self)

    def confidences(self, rate: float) -> tuple[float, ...]:
        """Each node's chance given its parent, if the draft's first choice is right at this `rate`."""
        odds = rank_odds(rate)
        return tuple([odds[rank] for rank in self.ranks])

    def accepted_tokens(self, rate: float) -> float:
        """The number of nodes that a round is expected to accept."""
        return sum(self._chances(rate).values()) - 1

    def gain(self, rate: float, prices: Sequence[float], pass_price: float) -> float:
        """The expected tokens of a round, less the price of its rows and draft passes."""
        unpriced = max(0, len(self) - len(prices))
        return 1 + self.accepted_tokens(rate) - sum(prices[: len(self)]) - unpriced - pass_price * self.depth

    def bonus_chances(self, rate: float) -> dict[tuple[int, int], float]:
        """The chance that the bonus token is each choice just outside the tree, by its parent and rank."""
        inside = set(zip(self.parents, self.ranks, strict=True))
        return {
            (node, rank): chance * own
            for node, chance in self._chances(rate).items()
            for rank, own in enumerate(rank_odds(rate))
            if (node, rank) not in inside
        }

    def _chances(self, rate: float) -> dict[int, float]:
        chances = {ROOT: 1.0}
        for node, (parent, own) in enumerate(zip(self.parents, self.confidences(rate), strict=True)):
            chances[node] = own * chances[parent]
        return chances


def path_to(node: int, parents: Sequence[int]) -> list[int]:
    """The nodes from the root's child down to this node."""
    return [] if node == ROOT else [*path_to(parents[node], parents), node]


def rank_odds(rate: float) -> list[float]:
    """How often each of a draft's choices is right, if its first is at this `rate`."""
    return [rate, *[(1 - rate) * share for share in _RUNNERS_UP]]


def best_shape(rate: float, prices: Sequence[float], pass_price: float, deepest: int) -> TreeShape:
    """Returns the shape with the highest gain, of at least one node."""
    best = TreeShape.chain(1)
    for depth in range(1, deepest + 1):
        shape = paying_shape(rate, prices, depth)
        if shape.depth < depth or shape.gain(rate, prices, pass_price) < best.gain(rate, prices, pass_price):
            break
        best = shape
    return best


def paying_shape(rate: float, prices: Sequence[float], deepest: int) -> TreeShape:
    """Takes the likeliest nodes while each is worth its row. A node is known by the ranks down to it."""
    odds, taken = rank_odds(rate), list[tuple[int, ...]]()
    heap: list[tuple[float, tuple[int, ...]]] = [(-own, (rank,)) for rank, own in enumerate(odds)]
    heap.sort()
    for price in prices[:MOST_NODES]:
        if not heap or -heap[0][0] <= price:
            break
        negated, ranks = heappop(heap)
        taken.append(ranks)
        for rank, own in enumerate(odds if len(ranks) < deepest else ()):
            heappush(heap, (negated * own, (*ranks, rank)))
    return _shape_of(frozenset(taken or [(0,)]))


@functools.lru_cache(256)
def _shape_of(nodes: frozenset[tuple[int, ...]]) -> TreeShape:
    ordered = sorted(nodes, key=lambda ranks: (len(ranks), ranks))
    index = {(): ROOT} | {ranks: node for node, ranks in enumerate(ordered)}
    return TreeShape(tuple([index[ranks[:-1]] for ranks in ordered]), tuple([ranks[-1] for ranks in ordered]))
