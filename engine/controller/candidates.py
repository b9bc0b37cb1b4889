"""Merges several proposers' trees for one request into the candidates from which the controller picks."""

from collections.abc import Iterator, Sequence

from engine.controller.calibration import Calibration, Opinions, corrected
from engine.grammar.matcher import GrammarMatcher
from engine.tree import EMPTY, ROOT, Tree

GRAMMAR = "grammar"  # The grammar acts as a proposer of this name, for the tokens that it forces.
# A node's score is its chance of acceptance, plus this if it must be verified whatever it costs.
MUST_VERIFY = 2.0
_CERTAIN = 0.999


class Offer:
    """One proposer's confidence in each candidate node that it drafted."""

    __slots__ = ("confidences", "top_guesses", "trust")

    def __init__(self, trust: float) -> None:
        self.trust = trust
        self.confidences: dict[int, float] = {}
        self.top_guesses: dict[int, int] = {}  # by parent

    def opinion(self, node: int, parent: int) -> float:
        if node in self.confidences:
            return min(1.0, self.confidences[node] * self.trust)
        return -min(1.0, self.confidences[self.top_guesses[parent]] * self.trust)


class Candidates:
    """The union of a request's draft trees. Nodes are numbered as they are added, so parents come first."""

    __slots__ = ("_dropped", "_forced", "_nodes", "_required", "chosen", "offers")

    def __init__(self) -> None:
        self.offers: dict[str, Offer] = {}
        self.chosen: list[int] = []  # in the order of the tree that is verified
        self._nodes: dict[tuple[int, int], int] = {}  # by parent and token
        self._required: set[int] = set()  # the nodes that must be verified
        self._forced: set[int] = set()  # by a grammar
        self._dropped: set[int] = set()  # the nodes that a grammar forbids

    def add(self, proposer: str, tree: Tree, trust: float, must_verify: bool) -> list[int]:
        """Merges a proposer's tree, and returns its nodes. Among siblings, the top guess must come first."""
        offer = self.offers[proposer] = Offer(trust)
        known, top_guesses, nodes = self._nodes, offer.top_guesses, list[int]()
        for token, above in zip(tree.tokens, tree.parents, strict=True):
            parent = ROOT if above == ROOT else nodes[above]
            nodes.append(node := known.setdefault((parent, token), len(known)))
            if parent not in top_guesses:
                top_guesses[parent] = node
        offer.confidences.update(zip(nodes, tree.confidences, strict=True))
        if must_verify:
            self._required.update(nodes)
        return nodes

    def constrain(self, matcher: GrammarMatcher, depth: int) -> None:
        """Drops the nodes that a grammar forbids, and adds the tokens that it forces, down to `depth`."""
        offer = self.offers[GRAMMAR] = Offer(1.0)
        kept: list[tuple[int, list[int]]] = [(ROOT, [])]
        for parent, path in kept:
            # An empty list means that the grammar leaves a choice. None means a dead end, or the depth limit.
            forced = matcher.forced(path) if len(path) < depth else None
            if forced:
                node = self._nodes.setdefault((parent, forced[0]), len(self._nodes))
                offer.confidences[node] = 1.0
                self._forced.add(node)
                kept.append((node, [*path, forced[0]]))
            elif forced is not None:
                children = self._children(parent)
                kept += [(node, [*path, token]) for token, node in children if matcher.allows([*path, token])]
        self._dropped = set(self._nodes.values()) - {node for node, _ in kept}

    def scores(self, calibration: Calibration, only_chain: bool) -> list[float]:
        """Returns each node's score. With `only_chain`, the nodes off the best path get 0."""
        chances: list[float] = []
        if len(self.offers) == 1 and not self._forced:
            ((name, offer),) = self.offers.items()
            calibrated = corrected(
                calibration.corrections(name), [offer.trust * c for c in offer.confidences.values()]
            )
            for (parent, _), if_reached in zip(self._nodes, calibrated, strict=True):
                chances.append(if_reached if parent == ROOT else if_reached * chances[parent])
        else:
            for (parent, _), node in self._nodes.items():
                if_reached = (
                    _CERTAIN if node in self._forced else calibration.chance(self.opinions(node, parent))
                )
                chances.append(if_reached if parent == ROOT else if_reached * chances[parent])
        for node in self._required:
            chances[node] += MUST_VERIFY
        for node in self._dropped:
            chances[node] = 0.0
        if not only_chain:
            return chances
        on_best_path, parent = [0.0] * len(chances), ROOT
        while children := [node for _, node in self._children(parent)]:
            parent = max(children, key=chances.__getitem__)
            on_best_path[parent] = chances[parent]
        return on_best_path

    def opinions(self, node: int, parent: int) -> Opinions:
        return [(name, o.opinion(node, parent)) for name, o in self.offers.items() if parent in o.top_guesses]

    def tree(self, nodes: list[int], chances: Sequence[float]) -> Tree:
        """Builds a tree of `nodes` with the likeliest branch first, so that accepting it moves no KV."""
        if not nodes:
            return EMPTY
        edges = list(self._nodes)
        parents, tokens = zip(*[edges[node] for node in nodes], strict=True)
        if parents[1:] == tuple(nodes[:-1]):  # The nodes form a chain, which needs no reordering.
            self.chosen = nodes
            return Tree(tokens, tuple(range(ROOT, len(nodes) - 1)))
        children: dict[int, list[int]] = {}
        for node in sorted(nodes, key=chances.__getitem__):
            children.setdefault(edges[node][0], []).append(node)
        places, stack = {ROOT: ROOT}, children[ROOT]
        while stack:
            places[node := stack.pop()] = len(self.chosen)
            self.chosen.append(node)
            stack += children.get(node, ())
        ordered = [edges[node] for node in self.chosen]
        return Tree(tuple([token for _, token in ordered]), tuple([places[parent] for parent, _ in ordered]))

    def along(self, tokens: Sequence[int]) -> Iterator[tuple[int, int | None]]:
        """Yields each node on the emitted path, verified or not, with the child that followed it, if any."""
        parent: int | None = ROOT
        for token in tokens:
            if parent is None or parent in self._dropped:
                return
            yield parent, (following := self._nodes.get((parent, token)))
            parent = following

    def guessed_below(self, parent: int) -> list[int]:
        """Returns the children of `parent` that the grammar neither forced nor forbade."""
        return [n for _, n in self._children(parent) if n not in self._forced and n not in self._dropped]

    def _children(self, parent: int) -> list[tuple[int, int]]:
        return [(token, node) for (above, token), node in self._nodes.items() if above == parent]
