"""A proposal: draft tokens, arranged as a tree whose root is the request's last committed token."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from operator import lt

ROOT = -1
MAX_DEPTH = 64


@dataclass(frozen=True, slots=True)
class Tree:
    """Draft tokens with their parents' indices. Parents come first, so any prefix is a tree too."""

    tokens: tuple[int, ...] = ()
    parents: tuple[int, ...] = ()
    # The proposer's estimate that a node is right, given that its parent is. Not sent to the target.
    confidences: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        assert len(self.tokens) == len(self.parents)
        assert all(map(lt, self.parents, count())) and min(self.parents, default=ROOT) >= ROOT

    @classmethod
    def chain(cls, tokens: Sequence[int], confidences: Iterable[float] = ()) -> "Tree":
        return cls(tuple(tokens), tuple(range(ROOT, len(tokens) - 1)), tuple(confidences))

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def depth(self) -> int:
        return max(depths(tuple(self.parents)), default=0)

    def first(self, count: int) -> "Tree":
        if count >= len(self.tokens):
            return self
        return Tree(self.tokens[:count], self.parents[:count], self.confidences[:count])

    def path(self, node: int) -> list[int]:
        """The tokens from the root's child down to this node."""
        return [] if node == ROOT else [*self.path(self.parents[node]), self.tokens[node]]

    def top_guesses(self, emitted: Iterable[int]) -> list[bool]:
        """Whether the first child was right, at each node with children on the path of the emitted tokens."""
        tokens, below, node, rights = self.tokens, _children_by_row(self.parents), ROOT, []
        for token in emitted:
            if not (children := below[1 + node]):
                break
            rights.append(tokens[children[0]] == token)
            for node in children:
                if tokens[node] == token:
                    break
            else:
                break
        return rights

    def children(self) -> dict[tuple[int, int], int]:
        """Each node, keyed by its parent and its token."""
        return {edge: node for node, edge in enumerate(zip(self.parents, self.tokens, strict=True))}


EMPTY = Tree()


@functools.lru_cache(4096)  # a few shapes come up again and again
def depths(parents: tuple[int, ...]) -> tuple[int, ...]:
    """Each node's depth; a child of the root has depth 1."""
    result: list[int] = []
    for parent in parents:
        result.append(1 if parent == ROOT else result[parent] + 1)
    return tuple(result)


@functools.lru_cache(256)
def _children_by_row(parents: tuple[int, ...]) -> list[list[int]]:
    """The children of the root, and then those of each node."""
    return [[n for n, own in enumerate(parents) if own == parent] for parent in range(ROOT, len(parents))]
