"""Decides which nodes of a draft tree to expand, and which to propose, by gain against cost. No torch."""

from collections.abc import Container, Iterator, Sequence
from heapq import heappop, heappush, nlargest
from typing import Any

from msgspec import Struct

from engine.messages import Budget
from engine.tree import ROOT, Tree

# These are three equally likely values of a node's first child, as shares of the node's own chance.
# A near-certain child is worth more than 1, since it leads to further nodes.
_CHILD_WORTHS = (1.15, 0.9, 0.5)
_RUNNERS_UP = 4  # This many unprofitable nodes are proposed too, since the controller may value them higher.
_RUNNER_UP_SHARE = 0.25  # A runner-up's chance must reach this share of the first node's price.
_CERTAIN = 0.995  # The chances of siblings never sum to more than this.
_WIDEST_LEVEL = 8
_ROW_SHARE_OF_PASS, _GPU_ROW_SHARE_OF_PASS = 1 / 8, 1 / 16  # what one more row adds to a draft's pass
STAGED = -1  # the rank of a node that `staging.py` has guessed, and that is not known to be a candidate


class DraftNode(Struct, eq=False):
    """A token in a draft tree. Its candidates become child nodes only when something needs them."""

    token: int
    parent: "DraftNode | None" = None
    rank: int = 0  # among its parent's candidates
    candidates: list[int] | None = None  # the top-k next tokens, or None until the node is expanded
    confidences: list[float] = []
    children: dict[int, "DraftNode"] = {}  # by rank
    chance: float = 1.0  # the chance of acceptance, as last ranked
    depth: int = 0
    slot: int = ROOT  # its last KV slot, counted from the end of the committed tokens
    state: Any = None  # a head's hidden state at this node, which is its children's input

    @property
    def is_expanded(self) -> bool:
        """Whether its next tokens are known, from a pass of the draft or because a grammar forces them."""
        return self.candidates is not None

    def at(self, rank: int) -> "DraftNode":
        child = self.children.get(rank)
        if child is None:
            assert self.candidates
            child = self.children[rank] = DraftNode(self.candidates[rank], self, rank)
        return child

    def child(self, token: int) -> "DraftNode | None":
        return self.at(self.candidates.index(token)) if self.candidates and token in self.candidates else None

    def odds(self, trust: float) -> Iterator[tuple["DraftNode", float]]:
        """Yields each child with its chance of acceptance, given that this node is accepted."""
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


Ranked = tuple[float, DraftNode, int, int]  # a candidate's chance, parent, rank, and its parent's list index


def _profitable(root: DraftNode, budget: Budget, extra: int = 0) -> list[Ranked]:
    """The candidates whose chance exceeds their price, best first, and up to `extra` runners-up."""
    root.chance, root.depth = 1.0, 0
    prices, trust, branching, deepest = budget.prices, budget.trust, budget.branching, budget.depth
    ranked: list[Ranked] = []
    if not (root.confidences and deepest):
        return ranked
    own = min(_CERTAIN, root.confidences[0] * trust)
    # An entry has a negated chance, a parent's index, a rank, that parent, and the chance left for siblings.
    # No two entries have the same parent index and rank, so nodes are never compared.
    heap = [(-own, ROOT, 0, root, _CERTAIN - own)]
    while heap:
        negated, parent_index, rank, parent, left = heappop(heap)
        index = len(ranked)
        if prices and (index >= len(prices) or -negated <= prices[index]):
            extra -= 1
            if extra < 0 or (index and -negated < _RUNNER_UP_SHARE * prices[0]):
                break
        ranked.append((-negated, parent, rank, parent_index))
        if node := parent.children.get(rank):
            node.chance, node.depth = -negated, parent.depth + 1
            if node.confidences and node.depth < deepest:
                own = node.confidences[0] * trust
                own = own if own < _CERTAIN else _CERTAIN
                heappush(heap, (negated * own, index, 0, node, _CERTAIN - own))
        if branching and rank + 1 < len(parent.confidences):
            own = parent.confidences[rank + 1] * trust
            own = own if own < left else left
            heappush(heap, (-parent.chance * own, parent_index, rank + 1, parent, left - own))
    return ranked


def frontier(root: DraftNode, budget: Budget, stops: Container[int] = ()) -> list[tuple[DraftNode, float]]:
    """The unexpanded nodes that repay one more pass, each with its expected gain in accepted tokens.

    Nothing is gained after one of the `stops`, the tokens that end an answer.
    """
    if not root.is_expanded:
        root.chance, root.depth = 1.0, 0
        return [(root, 1.0)] if budget.depth else []
    nodes = []
    for chance, parent, rank, _ in _profitable(root, budget):
        nodes.append(node := parent.at(rank))
        node.chance, node.depth = chance, parent.depth + 1
    unexpanded = [(node, node.chance) for node in nodes if not node.is_expanded and node.depth < budget.depth]
    if not budget.prices or not unexpanded:
        return unexpanded
    # A new node either adds a row to the verify pass or displaces the weakest node.
    threshold = min((nodes[-1].chance, *budget.prices[len(nodes) : len(nodes) + 1]))
    trust = min(1.0, budget.trust)  # It also discounts the node's children, which are not known yet.
    gains = [
        (n, _expected_gain(chance * trust, threshold)) for n, chance in unexpanded if n.token not in stops
    ]
    gains = [(node, gain) for node, gain in gains if gain > _ROW_SHARE_OF_PASS * budget.pass_price]
    return gains if sum(gain for _, gain in gains) > budget.pass_price else []


def _expected_gain(chance: float, threshold: float) -> float:
    return sum(max(0.0, chance * c - threshold) for c in _CHILD_WORTHS) / len(_CHILD_WORTHS)


class AcceptanceByRank:
    """Tracks how often a drafter's second, third and fourth choices are right when its first is wrong."""

    def __init__(self) -> None:
        self._hits, self._misses = [8.0, 3.0, 2.0], 20.0

    def learn(self, root: DraftNode, tokens: Sequence[int]) -> None:
        node: DraftNode | None = root
        for token in tokens:
            if node is None or not node.candidates:
                return
            if token != node.candidates[0]:
                self._hits, self._misses = [0.998 * hits for hits in self._hits], 0.998 * self._misses + 1
                if token in node.candidates[1:4]:
                    self._hits[node.candidates.index(token) - 1] += 1
                return
            node = node.children.get(0)

    def of(self, budget: Budget) -> list[float]:
        """The chance of acceptance by rank, for candidates whose confidences are still on the device."""
        missed, (second, third, fourth) = (1 - budget.rate) / self._misses, self._hits
        return [budget.rate, missed * second, missed * third, missed * fourth][: 4 if budget.branching else 1]


Expansion = tuple[float, float, DraftNode, int]  # a candidate's expected gain, chance, parent and rank


def async_frontier(
    expanded: Sequence[DraftNode], budget: Budget, odds: Sequence[float], held: int
) -> list[Expansion]:
    """Like `frontier`, for candidates that are still on the device and so are judged by rank alone.

    `expanded` are the nodes of the last pass, and `held` is the number of nodes in the tree.
    """
    if not budget.prices:
        return [(1.0, 1.0, node, 0) for node in expanded if node.depth + 1 < budget.depth]
    if held + 1 >= len(budget.prices):
        return []
    picks, threshold, least = [], budget.prices[held + 1], _GPU_ROW_SHARE_OF_PASS * budget.pass_price
    for node in expanded:
        for rank, own in enumerate(odds if node.depth + 1 < budget.depth else ()):
            chance, gain = node.chance * own, 0.0
            for each in odds:
                if chance * each > threshold:
                    gain += chance * each - threshold
            if gain <= least:
                break
            picks.append((gain, chance, node, rank))
    if len(picks) > _WIDEST_LEVEL:
        picks = nlargest(_WIDEST_LEVEL, picks, key=lambda pick: pick[0])
    return picks


def to_tree(root: DraftNode, budget: Budget) -> Tree:
    tokens, parents, confidences = [], [], []
    for _, parent, rank, parent_index in _profitable(root, budget, _RUNNERS_UP):
        assert parent.candidates
        tokens.append(parent.candidates[rank])
        parents.append(parent_index)
        confidences.append(parent.confidences[rank])
    return Tree(tuple(tokens), tuple(parents), tuple(confidences))


def graft(root: DraftNode, tree: Tree) -> list[DraftNode]:
    """Maps a tree that is being verified onto this drafter's nodes, as far as their parents are expanded.

    Tokens from other proposers are added as candidates.
    """
    nodes: list[DraftNode | None] = []
    for token, index in zip(tree.tokens, tree.parents, strict=True):
        parent = root if index == ROOT else nodes[index]
        if parent is None or parent.candidates is None:
            nodes.append(None)
            continue
        if token not in parent.candidates:
            parent.candidates = [*parent.candidates, token]
            parent.confidences = [*parent.confidences, parent.confidences[-1]]
        nodes.append(parent.child(token))
    return [node for node in nodes if node]


def likely_bonus_tokens(
    root: DraftNode, verified: list[DraftNode], trust: float, most: int
) -> list[tuple[DraftNode, float]]:
    """The most likely verdicts, each as the node of its bonus token, with its chance."""
    chances = {root: 1.0}
    # A bonus token is a child of the root or of a verified node, and is not itself verified.
    for node in (root, *verified):
        chances |= {child: chances[node] * chance for child, chance in node.odds(trust)}
    for node in (root, *verified):
        del chances[node]
    return nlargest(most, chances.items(), key=lambda ending: ending[1])
