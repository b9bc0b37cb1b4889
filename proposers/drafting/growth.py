"""Which guesses to follow further, and which to offer. No torch."""

from collections.abc import Iterator, Sequence
from heapq import heappop, heappush, nlargest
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
        node, tokens = self, []
        while node.parent:
            tokens.append(node.token)
            node = node.parent
        return tokens[::-1]


Ranked = tuple[float, Node, int, int]  # a guess's chance, parent and rank, and its parent's place in the list


def _paying(root: Node, budget: Budget, extra: int = 0) -> list[Ranked]:
    """The guesses that repay their rows, likeliest first. Each is queued once the one before it is out."""
    root.chance, root.depth = 1.0, 0
    prices, trust, branching, deepest = budget.prices, budget.trust, budget.branching, budget.depth
    ranked: list[Ranked] = []
    if not (root.confidences and deepest):
        return ranked
    own = min(_CERTAIN, root.confidences[0] * trust)
    # No two entries have the same place and rank, so nodes are never compared.
    heap = [(-own, ROOT, 0, root, _CERTAIN - own)]
    while heap:
        negated, above, rank, parent, left = heappop(heap)
        place = len(ranked)
        if prices and (place >= len(prices) or -negated <= prices[place]):
            extra -= 1
            if extra < 0 or (place and -negated < _RUNNER_UP_SHARE * prices[0]):
                break
        ranked.append((-negated, parent, rank, above))
        if node := parent.children.get(rank):
            node.chance, node.depth = -negated, parent.depth + 1
            if node.confidences and node.depth < deepest:
                own = node.confidences[0] * trust
                own = own if own < _CERTAIN else _CERTAIN
                heappush(heap, (negated * own, place, 0, node, _CERTAIN - own))
        if branching and rank + 1 < len(parent.confidences):
            own = parent.confidences[rank + 1] * trust
            own = own if own < left else left
            heappush(heap, (-parent.chance * own, above, rank + 1, parent, left - own))
    return ranked


def frontier(root: Node, budget: Budget) -> list[tuple[Node, float]]:
    """The unread nodes that one more pass would repay, with the tokens expected from each."""
    if root.guesses is None:
        root.chance, root.depth = 1.0, 0
        return [(root, 1.0)] if budget.depth else []
    nodes = []
    for chance, parent, rank, _ in _paying(root, budget):
        nodes.append(node := parent.at(rank))
        node.chance, node.depth = chance, parent.depth + 1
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
                self._hits, self._misses = [0.998 * hits for hits in self._hits], 0.998 * self._misses + 1
                if token in node.guesses[1:4]:
                    self._hits[node.guesses.index(token) - 1] += 1
                return
            node = node.children.get(0)

    def of(self, budget: Budget) -> list[float]:
        """By rank, the chance of a guess that has not been seen."""
        missed, (second, third, fourth) = (1 - budget.rate) / self._misses, self._hits
        return [budget.rate, missed * second, missed * third, missed * fourth][: 4 if budget.branching else 1]


Wish = tuple[float, float, Node, int]  # the tokens expected from reading a guess, its chance, parent and rank


def unseen_frontier(read: Sequence[Node], budget: Budget, odds: Sequence[float], held: int) -> list[Wish]:
    """`frontier` for guesses that are still on the device, judged by their rank alone.

    `read` are the nodes of the last pass, and `held` is how many the tree has.
    """
    if not budget.prices:
        return [(1.0, 1.0, node, 0) for node in read if node.depth + 1 < budget.depth]
    if held + 1 >= len(budget.prices):
        return []
    wishes, bar, least = [], budget.prices[held + 1], budget.step_price / 16
    for node in read:
        for rank, own in enumerate(odds if node.depth + 1 < budget.depth else ()):
            chance, gain = node.chance * own, 0.0
            for each in odds:
                if chance * each > bar:
                    gain += chance * each - bar
            if gain <= least:
                break
            wishes.append((gain, chance, node, rank))
    if len(wishes) > _WIDEST_LEVEL:
        wishes = nlargest(_WIDEST_LEVEL, wishes, key=lambda wish: wish[0])
    return wishes


def offer(root: Node, budget: Budget) -> Tree:
    tokens, parents, confidences = [], [], []
    for _, parent, rank, above in _paying(root, budget, _RUNNERS_UP):
        assert parent.guesses
        tokens.append(parent.guesses[rank])
        parents.append(above)
        confidences.append(parent.confidences[rank])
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
    return nlargest(most, chances.items(), key=lambda ending: ending[1])
