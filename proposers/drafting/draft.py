"""What a drafter holds for one request: its tokens, and a tree of guesses with their KV."""

import time
from collections.abc import Sequence

from engine.grammar import Grammars
from engine.messages import Ask
from engine.model.batch import Span, moves_into_place
from engine.model.blocks import BlockPool, BlockTable
from engine.tree import ROOT, Tree
from proposers.drafting.growth import Node
from proposers.drafting.guessing import Text

_MOST_FORCED = 16


class Draft(Text):
    """The root stands for the last token. It has guesses exactly when every token has been read.

    A head reads each token with the target's state at the one before, and so leaves out the first.
    """

    def __init__(self, ask: Ask, grammars: Grammars | None, pool: BlockPool, head: bool) -> None:
        super().__init__(ask, grammars)
        self.tokens = self.text[head:]  # one for each slot
        self.table = BlockTable(f"{self.text[:head]}{ask.sampling.cache_salt}")
        self._head = head
        self.verifying: Tree | None = None
        self.asked_at = time.monotonic()
        self._pool = pool
        self._read: list[Node] = []  # the nodes that have a slot, in slot order

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.table.computed

    @property
    def held_nodes(self) -> int:
        return len(self._read)

    def extend(self, tokens: Sequence[int]) -> list[tuple[int, int]]:
        """Appends committed tokens, keeping every guess that is still of use. Returns KV to move."""
        if not tokens:
            return []
        trunk = len(self.tokens)
        path: list[Node] = []
        for token in () if self._head else tokens:  # a head read its guesses with guessed states
            node = (path[-1] if path else self.root).child(token)
            if node is None or node.guesses is None:
                break
            path.append(node)
        self.tokens += tokens
        self.text += tokens
        self.root = path[-1] if len(path) == len(tokens) else Node(tokens[-1])
        kept = {self.root: None}
        for node in self._read if self.root.children else ():
            if node.parent in kept:
                kept[node] = None
        self._read = list(kept)[1:]
        moves = moves_into_place(self.table.blocks, trunk, [node.slot for node in (*path, *self._read)])
        self.root.parent, self.root.slot, self.root.chance, self.root.depth = None, ROOT, 1.0, 0
        for slot, node in enumerate(self._read):
            node.slot = slot
        self._pool.advance(self.table, self.tokens, self.table.computed + len(path))
        return moves

    def trim(self) -> None:
        self._pool.shrink(self.table, len(self.tokens) + len(self._read))

    def text_span(self, most: int) -> Span:
        """Up to `most` unread tokens. The table must have room for all of the tokens."""
        start = self.table.computed
        tokens = self.tokens[start : start + most]
        return Span(
            tokens, self.table.blocks, start, len(self.tokens), wanted=int(len(tokens) == self.unread)
        )

    def with_forced(self, nodes: Sequence[Node]) -> list[Node]:
        """Each node, and after it the tokens that a grammar forces there, to be read in the same pass."""
        guide, result = None if self._head else self.guide, []
        for node in nodes:
            result.append(node)
            for token in ((guide and guide.forced(node.path())) or [])[:_MOST_FORCED]:
                result.append(Node(token, result[-1]))
        return result

    def node_span(self, nodes: Sequence[Node]) -> Span | None:
        """Gives slots to nodes whose parents have theirs. None if memory is short."""
        start = len(self.tokens) + len(self._read)
        if not self._pool.grow(self.table, start + len(nodes)):
            return None
        for node in nodes:
            node.slot = len(self._read)
            self._read.append(node)
            if (parent := node.parent) and node.rank not in parent.children:  # it was forced
                parent.guesses, parent.confidences, parent.children = [node.token], [1.0], {0: node}
        parents = [node.parent.slot if node.parent else ROOT for node in self._read]
        tokens = [node.token for node in nodes]
        return Span(tokens, self.table.blocks, start, len(self.tokens), parents, len(nodes))
