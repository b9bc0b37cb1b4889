"""Which guesses to follow further, and which to offer. No torch."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from engine.messages import Budget
from engine.tree import ROOT, Tree

# What a node's first child turns out to be worth, each about as often as the others, as a share
# of the node's own chance. A sure child is worth more than itself, since it leads to others.
_CHILD_WORTHS = (1.15, 0.9, 0.5)
_RUNNERS_UP = 4  # offered beyond those that pay: the controller knows better and may take them
_RUNNER_UP_SHARE = 0.25  # of its price, which a runner-up's chance must reach
_CERTAIN = 0.995  # however great the trust, siblings' chances sum to no more
_WIDEST_LEVEL = 8


class Node:
    """Its guesses become nodes of their own only when something needs them."""

    __slots__ = (
        "chance",
        "children",
        "confidences",
        "depth",
        "guesses",
        "parent",
        "rank",
        "slot",
        "state",
        "token",
    )

    def __init__(self, token: int, parent: "Node | None" = None, rank: int = 0) -> None:
        self.token, self.parent, self.rank = token, parent, rank
        self.guesses: list[int] | None = None  # likeliest first; None until the model's are known
        self.confidences: list[float] = []
        self.children: dict[int, Node] = {}  # by rank
        self.chance, self.depth = 1.0, 0  # of acceptance, and below the root, as last ranked
        self.slot = ROOT  # past the trunk
        self.state: Any = None  # what a head made of this node, which it reads its children with

    def at(self, rank: int) -> "Node":
        child = self.children.get(rank)
        if child is None:
            assert self.guesses
            child = self.children[rank] = Node(self.guesses[rank], self, rank)
        return child

    def child(self, token: int) -> "Node | None":
        return self.at(self.guesses.index(token)) if self.guesses and token in self.guesses else None

    def odds(self, trust: float) -> Iterator[tuple["Node", float]]:
        """Each child's chance if this node is accepted."""
        left = _CERTAIN
        for rank, confidence in enumerate(self.confidences):
            chance = min(left, confidence * trust)
            left -= chance
            yield self.at(rank), chance

    def path(self) -> list[int]:
        """The tokens from the root, which is left out, down to here."""
        return [*self.parent.path(), self.token] if self.parent else []


def _by_chance(root: Node, budget: Budget) -> Iterator[Node]:
    """The nodes below the root, likeliest first. A guess is queued once the one before it is out."""
    root.chance, root.depth = 1.0, 0
    order, trust, branching = count(), budget.trust, budget.branching
    heap: list[tuple[float, int, Node, int, float]] = []
    queueing = [(root, 0, _CERTAIN)]
    while True:
        for parent, rank, left in queueing:
            if rank < len(parent.confidences) and parent.depth < budget.depth:
                chance = min(left, parent.confidences[rank] * trust)
                heapq.heappush(heap, (-parent.chance * chance, next(order), parent, rank, left - chance))
        if not heap:
            return
        negated, _, parent, rank, left = heapq.heappop(heap)
        node = parent.at(rank)
        node.chance, node.depth = -negated, parent.depth + 1
        yield node
        queueing = [(node, 0, _CERTAIN), (parent, rank + 1, left)] if branching else [(node, 0, _CERTAIN)]


def _paying(root: Node, budget: Budget, extra: int = 0) -> list[Node]:
    prices = budget.prices
    if not prices:
        return list(_by_chance(root, budget))
    nodes: list[Node] = []
    for node in _by_chance(root, budget):
        price = prices[min(len(nodes), len(prices) - 1)]
        if len(nodes) >= len(prices) or node.chance <= price:
            extra -= 1
            if extra < 0 or (nodes and node.chance < _RUNNER_UP_SHARE * prices[0]):
                break
        nodes.append(node)
    return nodes


def frontier(root: Node, budget: Budget) -> list[tuple[Node, float]]:
    """The unread nodes that one more pass would repay, with the tokens expected from each."""
    if root.guesses is None:
        root.chance, root.depth = 1.0, 0
        return [(root, 1.0)] if budget.depth else []
    nodes = _paying(root, budget)
    unread = [(node, node.chance) for node in nodes if node.guesses is None and node.depth < budget.depth]
    if not budget.prices or not unread:
        return unread
    # A new node either buys one more row or takes the row of the weakest.
    bar = min((nodes[-1].chance, *budget.prices[len(nodes) : len(nodes) + 1]))
    gains = [(node, _expected_gain(chance * min(1.0, budget.trust), bar)) for node, chance in unread]
    gains = [(node, gain) for node, gain in gains if gain > budget.step_price / 8]
    return gains if sum(gain for _, gain in gains) > budget.step_price else []


def _expected_gain(chance: float, bar: float) -> float:
    return sum(max(0.0, chance * c - bar) for c in _CHILD_WORTHS) / len(_CHILD_WORTHS)


class RankOdds:
    """How often a drafter's second, third and fourth guesses are right where its first is wrong."""

    def __init__(self) -> None:
        self._hits, self._misses = [8.0, 3.0, 2.0], 20.0

    def learn(self, root: Node, tokens: Sequence[int]) -> None:
        node: Node | None = root
        for token in tokens:
            if node is None or not node.guesses:
                return
            if token != node.guesses[0]:
                others = [*node.guesses[1:], -1, -1, -1]
                self._hits = [
                    0.998 * hits + (token == g) for hits, g in zip(self._hits, others, strict=False)
                ]
                self._misses = 0.998 * self._misses + 1
                return
            node = node.children.get(0)

    def of(self, budget: Budget) -> list[float]:
        """By rank, the chance of a guess that has not been seen."""
        missed = (1 - budget.rate) / self._misses
        return [budget.rate, *[missed * hits for hits in self._hits]] if budget.branching else [budget.rate]


Wish = tuple[float, float, Node, int]  # the tokens expected from reading a guess, its chance, parent and rank


def unseen_frontier(read: Sequence[Node], budget: Budget, odds: Sequence[float], held: int) -> list[Wish]:
    """`frontier` for guesses that are still on the device, judged by their rank alone.

    `read` are the nodes of the last pass, and `held` is how many the tree has.
    """
    parents = [node for node in read if node.depth + 1 < budget.depth]
    if not budget.prices:
        return [(1.0, 1.0, node, 0) for node in parents]
    if held + 1 >= len(budget.prices):
        return []
    wishes, bar, least = [], budget.prices[held + 1], budget.step_price / 16
    for node in parents:
        for rank, own in enumerate(odds):
            chance = node.chance * own
            gain = sum([chance * each - bar for each in odds if chance * each > bar])
            if gain <= least:
                break
            wishes.append((gain, chance, node, rank))
    if len(wishes) > _WIDEST_LEVEL:
        wishes = heapq.nlargest(_WIDEST_LEVEL, wishes, key=lambda wish: wish[0])
    return wishes


def offer(root: Node, budget: Budget) -> Tree:
    tokens: list[int] = []
    parents, confidences, index = [], [], {root: ROOT}
    for node in _paying(root, budget, _RUNNERS_UP):
        assert node.parent
        index[node] = len(tokens)
        tokens.append(node.token)
        parents.append(index[node.parent])
        confidences.append(node.parent.confidences[node.rank])
    return Tree(tuple(tokens), tuple(parents), tuple(confidences))


def graft(root: Node, tree: Tree) -> list[Node]:
    """The nodes of a tree that is being verified, as far as their parents have been read.

    Guesses of other proposers are added. Unread nodes of this drafter's own have no guesses yet.
    """
    nodes: list[Node | None] = []
    for token, index in zip(tree.tokens, tree.parents, strict=True):
        parent = root if index == ROOT else nodes[index]
        if parent is None or parent.guesses is None:
            nodes.append(None)
            continue
        if token not in parent.guesses:
            parent.guesses = [*parent.guesses, token]
            parent.confidences = [*parent.confidences, parent.confidences[-1]]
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
