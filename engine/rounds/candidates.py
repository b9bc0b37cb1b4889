"""The union of several proposers' trees for one request, from which the controller picks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from engine.grammar import Guide
from engine.rounds.beliefs import Calibration, Opinions
from engine.tree import ROOT, Tree

GRAMMAR = "grammar"  # as a proposer of the tokens that it forces
_CERTAIN = 0.999


@dataclass(slots=True, eq=False)
class Candidate:
    token: int = ROOT
    children: dict[int, "Candidate"] = field(default_factory=dict)
    confidences: dict[str, float] = field(default_factory=dict)  # by proposer
    speakers: dict[str, "Candidate"] = field(default_factory=dict)  # each one's first guess below
    opinions: Opinions = ()
    chance: float = 1.0  # that the whole path to here is accepted
    chosen: bool = False


class Candidates:
    def __init__(self) -> None:
        self.root = Candidate()
        self.trust: dict[str, float] = {}

    def add(self, proposer: str, tree: Tree, trust: float, chosen: bool) -> None:
        """Of siblings, a tree lists the proposer's first guess first."""
        self.trust[proposer] = trust
        nodes: list[Candidate] = []
        for token, parent, confidence in zip(tree.tokens, tree.parents, tree.confidences, strict=True):
            above = self.root if parent == ROOT else nodes[parent]
            node = above.children.get(token) or above.children.setdefault(token, Candidate(token))
            above.speakers.setdefault(proposer, node)
            node.confidences[proposer] = confidence
            node.chosen |= chosen
            nodes.append(node)

    def constrain(self, guide: Guide, depth: int) -> None:
        """Drops what a grammar forbids, and adds what it forces down to `depth`."""
        self.trust[GRAMMAR] = 1.0
        stack: list[tuple[Candidate, list[int]]] = [(self.root, [])]
        while stack:
            node, path = stack.pop()
            forced = guide.forced(path) if len(path) < depth else None
            if forced:
                node.children = {forced[0]: node.children.get(forced[0]) or Candidate(forced[0])}
                node.children[forced[0]].confidences[GRAMMAR] = 1.0
            else:
                allowed = [t for t in node.children if forced is not None and guide.allows([*path, t])]
                node.children = {token: node.children[token] for token in allowed}
            stack += [(child, [*path, token]) for token, child in node.children.items()]

    def straighten(self) -> list[Candidate]:
        """The likeliest chain of the weighed nodes, for a target that verifies no siblings."""
        chain = [self.root]
        while children := chain[-1].children.values():
            chain.append(max(children, key=lambda child: (child.chosen, child.chance)))
            for child in children:
                child.chosen &= child is chain[-1]
        return chain[1:]

    def weigh(self, calibration: Calibration) -> list[Candidate]:
        """Gives every node its chance. Returns them all, parents before children."""
        nodes = [self.root]
        for parent in nodes:
            for node in parent.children.values():
                nodes.append(node)
                if GRAMMAR in node.confidences:
                    node.chance = parent.chance * _CERTAIN
                    continue
                node.opinions = [
                    (
                        name,
                        self._trusted(name, node)
                        if name in node.confidences
                        else -self._trusted(name, first),
                    )
                    for name, first in parent.speakers.items()
                ]
                node.chance = parent.chance * calibration.chance(node.opinions)
        return nodes[1:]

    def _trusted(self, proposer: str, node: Candidate) -> float:
        return min(1.0, node.confidences[proposer] * self.trust[proposer])

    def tree(self) -> tuple[Tree, list[Candidate]]:
        """The chosen nodes, likeliest branch first: when that is accepted, no KV has to move."""
        nodes: list[Candidate] = []
        parents: list[int] = []
        stack = [(self.root, ROOT)]
        while stack:
            node, parent = stack.pop()
            if node is not self.root:
                nodes.append(node)
                parents.append(parent)
            chosen = sorted((c for c in node.children.values() if c.chosen), key=lambda c: c.chance)
            stack += [(child, len(nodes) - 1) for child in chosen]
        return Tree(tuple(node.token for node in nodes), tuple(parents)), nodes

    def along(self, tokens: Sequence[int]) -> Iterator[tuple[Candidate, int]]:
        """Each node on the emitted path, chosen or not, with the token that really followed it."""
        node: Candidate | None = self.root
        for token in tokens:
            if node is None:
                return
            yield node, token
            node = node.children.get(token)
