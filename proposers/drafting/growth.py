"""Which guesses to follow further, and which to offer. No torch."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from engine.messages import Budget
from engine.tree import ROOT, Tree

# What a node's first child turns out to be worth, each about as often as the others, as a share
# of the node's own chance. A sure child is worth more than itself, since it leads to others.
_CHILD_WORTHS = (1.15, 0.9, 0.5)
_RUNNERS_UP = 4  # offered beyond those that pay: the controller knows better and may take them


@dataclass(slots=True, eq=False)
class Node:
    token: int
    confidence: float
    parent: "Node | None"
    children: "list[Node] | None" = None  # likeliest first; None until the model has read this node
    slot: int = ROOT  # past the trunk
    state: Any = None  # what a head made of this node, which it reads its children with

    def child(self, token: int) -> "Node | None":
        return next((child for child in self.children or () if child.token == token), None)

    def odds(self, trust: float) -> Iterator[tuple["Node", float]]:
        """Each child's chance if this node is accepted. However great the trust, they sum to under 1."""
        left = 0.995
        for child in self.children or ():
            chance = min(left, child.confidence * trust)
            left -= chance
            yield child, chance

    def path(self) -> list[int]:
        """The tokens from the root, which is left out, down to here."""
        return [*self.parent.path(), self.token] if self.parent else []


Ranked = tuple[Node, float, int]  # with its chance of acceptance and its depth


def _by_chance(root: Node, budget: Budget) -> Iterator[Ranked]:
    order = count()
    heap = [(-1.0, next(order), root, 0)]
    while heap:
        negated, _, node, depth = heapq.heappop(heap)
        if depth:
            yield node, -negated, depth
        if depth < budget.depth:
            for child, chance in islice(node.odds(budget.trust), None if budget.branching else 1):
                heapq.heappush(heap, (negated * chance, next(order), child, depth + 1))


def _paying(root: Node, budget: Budget, extra: int = 0) -> list[Ranked]:
    if not budget.prices:
        return list(_by_chance(root, budget))
    nodes: list[Ranked] = []
    for ranked in _by_chance(root, budget):
        extra -= len(nodes) >= len(budget.prices) or ranked[1] <= budget.prices[len(nodes)]
        if extra < 0:
            break
        nodes.append(ranked)
    return nodes


def frontier(root: Node, budget: Budget) -> list[tuple[Node, float]]:
    """The unread nodes that one more pass would repay, with the tokens expected from each."""
    if root.children is None:
        return [(root, 1.0)] if budget.depth else []
    nodes = _paying(root, budget)
    unread = [
        (node, chance) for node, chance, depth in nodes if node.children is None and depth < budget.depth
    ]
    if not budget.prices or not unread:
        return unread
    # A new node either buys one more row or takes the row of the weakest.
    bar = min((nodes[-1][1], *budget.prices[len(nodes) : len(nodes) + 1]))
    gains = [(node, _expected_gain(chance * min(1.0, budget.trust), bar)) for node, chance in unread]
    gains = [(node, gain) for node, gain in gains if gain > budget.step_price / 8]
    return gains if sum(gain for _, gain in gains) > budget.step_price else []


def _expected_gain(chance: float, bar: float) -> float:
    return sum(max(0.0, chance * c - bar) for c in _CHILD_WORTHS) / len(_CHILD_WORTHS)


def offer(root: Node, budget: Budget) -> Tree:
    nodes = [node for node, _, _ in _paying(root, budget, _RUNNERS_UP)]
    index = {node: i for i, node in enumerate(nodes)}
    return Tree(
        tuple(node.token for node in nodes),
        tuple(index.get(node.parent, ROOT) if node.parent else ROOT for node in nodes),
        tuple(node.confidence for node in nodes),
    )


def graft(root: Node, tree: Tree) -> list[Node]:
    """The nodes of a tree that is being verified, as far as their parents have been read.

    Guesses of other proposers are added. Unread nodes of this drafter's own have no children yet.
    """
    nodes: list[Node | None] = []
    for token, index in zip(tree.tokens, tree.parents, strict=True):
        parent = root if index == ROOT else nodes[index]
        if parent is None or parent.children is None:
            nodes.append(None)
            continue
        if not parent.child(token):
            parent.children.append(Node(token, parent.children[-1].confidence, parent))
        nodes.append(parent.child(token))
    return [node for node in nodes if node]


def likely_endings(root: Node, verified: list[Node], trust: float, most: int) -> list[tuple[Node, float]]:
    """The likeliest verdicts, each as the node of its bonus token, with its chance."""
    chances = {root: 1.0}
    for node in (root, *verified):
        chances |= {child: chances[node] * chance for child, chance in node.odds(trust)}
    for node in (root, *verified):
        del chances[node]
    return heapq.nlargest(most, chances.items(), key=lambda ending: ending[1])
