"""The union of several proposers' trees for one request, from which the controller picks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from engine.rounds.beliefs import Calibration, Opinions
from engine.tree import ROOT, Tree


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

    def weigh(self, calibration: Calibration) -> list[Candidate]:
        """Gives every node its chance. Returns them all, parents before children."""
        nodes = [self.root]
        for parent in nodes:
            for node in parent.children.values():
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
                nodes.append(node)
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
