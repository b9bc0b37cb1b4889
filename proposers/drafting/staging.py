"""Staged speculation: a lookup guesses the draft's next tokens, so that one pass drafts several levels.

On a CPU, a draft's pass spends its time on reading the weights, and a few more rows cost little. Each staged
node is computed in the same pass as its parent, and joins the tree if it is one of that parent's candidates.
The draft's candidates are therefore the same as without staging, and only come sooner.
"""

from collections.abc import Callable, Container, Iterator, Sequence

from proposers.drafting.growth import STAGED, DraftNode

_LONGEST_MATCH = 4
# The chance that a guess is the draft's first choice, by the number of tokens that matched before it.
_CHANCES = (0.0, 0.25, 0.5, 0.65, 0.85)
MOST_ROWS = 8  # of a pass with staged nodes, not counting committed tokens
_LEAST_CHANCE = 0.1
_MOST_INDEXED = 4096  # the last tokens of a long prompt


def least_chance(pass_seconds: Callable[[float], float]) -> float:
    """The chance of acceptance at which a staged node is worth its row, since it may save a pass."""
    row_share = (pass_seconds(MOST_ROWS) / pass_seconds(1) - 1) / (MOST_ROWS - 1)
    return max(_LEAST_CHANCE, row_share)


class Stager:
    """Knows what followed each short n-gram of one request, in its text or by the draft's first choice."""

    def __init__(self, text: Sequence[int], stops: Container[int]) -> None:
        """`text` is the request's own list, which grows. The `stops` end its answer, and are never staged."""
        self._text, self._stops, self._indexed = text, stops, 0
        self._following: dict[tuple[int, ...], int] = {}

    def stage(self, nodes: Sequence[DraftNode], deepest: int, least: float, most: int) -> list[DraftNode]:
        """Returns up to `most` staged nodes whose chance is at least `least`, each after its parent."""
        self._index_text()
        staged = [each for node in nodes for each in self._chain(node, deepest, least)]
        return sorted(staged, key=lambda node: -node.chance)[:most]

    def settle(self, nodes: Sequence[DraftNode]) -> None:
        """Takes the nodes of a pass, and adds to the tree those staged nodes that were guessed right."""
        for node in nodes:
            assert node.candidates
            if node.rank == STAGED:
                parent = node.parent
                assert parent and parent.candidates
                if parent.rank == STAGED or node.token not in parent.candidates:
                    continue
                node.rank = parent.candidates.index(node.token)
                parent.children[node.rank] = node
            self._learn(self._context(node), node.candidates[0])

    def _chain(self, node: DraftNode, deepest: int, least: float) -> Iterator[DraftNode]:
        context = self._context(node)
        while node.depth + 1 < deepest:
            while context and context not in self._following:
                context = context[1:]
            chance = node.chance * _CHANCES[len(context)]
            if chance < least or self._following[context] in self._stops:
                return
            node = DraftNode(self._following[context], node, STAGED, chance=chance, depth=node.depth + 1)
            context = (*context, node.token)[-_LONGEST_MATCH:]
            yield node

    def _context(self, node: DraftNode) -> tuple[int, ...]:
        return (*self._text[-_LONGEST_MATCH:], *node.path())[-_LONGEST_MATCH:]

    def _index_text(self) -> None:
        text = self._text
        for end in range(max(self._indexed, len(text) - _MOST_INDEXED), len(text)):
            self._learn(tuple(text[max(0, end - _LONGEST_MATCH) : end]), text[end])
        self._indexed = len(text)

    def _learn(self, context: tuple[int, ...], token: int) -> None:
        for start in range(len(context)):
            self._following[context[start:]] = token
