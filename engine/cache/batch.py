"""The input of one forward pass: a span of new tokens for each sequence. A row is one such token."""

from collections.abc import Sequence

from msgspec import Struct

from engine.cache.block_table import BLOCK_TOKENS
from engine.tree import depths


class Span(Struct):
    """One sequence's new tokens in a forward pass. They fill the sequence's KV slots from `start` on.

    The first `committed_len` slots hold ordinary text. Slot `committed_len + i` holds node i of a draft
    tree that follows the text, and a node attends to the text, its ancestors and itself. Prefill, decode,
    verifying a tree and growing a tree are all expressed as spans.
    """

    tokens: Sequence[int]
    blocks: Sequence[int]  # the sequence's block table
    start: int
    committed_len: int
    parents: Sequence[int] = ()
    num_logits: int = 0  # how many of the last rows need logits
    causal: bool = True  # False lets every row attend to all of the committed text.
    end: int = 0  # the slot after the last row, set by `__post_init__`

    def __post_init__(self) -> None:
        self.end = end = self.start + len(self.tokens)
        assert end <= self.committed_len + len(self.parents) and end <= len(self.blocks) * BLOCK_TOKENS
        assert 0 <= self.num_logits <= end - self.start

    def positions(self) -> Sequence[int]:
        start, end, committed_len = self.start, self.end, self.committed_len
        if end <= committed_len:
            return range(start, end)
        nodes = depths(tuple(self.parents))[max(0, start - committed_len) : end - committed_len]
        return [*range(start, committed_len), *[committed_len - 1 + depth for depth in nodes]]

    def slots(self) -> Sequence[int]:
        """The slot mapping: each row's slot in the whole KV cache."""
        rows = self.end - self.start
        if 0 < rows <= BLOCK_TOKENS - self.start % BLOCK_TOKENS:
            first = cache_slot(self.blocks, self.start)
            return range(first, first + rows)
        return [cache_slot(self.blocks, slot) for slot in range(self.start, self.end)]


class UniformRows(Struct, frozen=True):
    """The same span for every request of a pass: its last committed tokens, and then nodes of its tree."""

    committed: int
    parents: tuple[int, ...] = ()
    first_node: int = 0  # The nodes before this one are already in the cache, and `committed` is then 0.
    num_logits: int = 0
    causal: bool = True

    def __len__(self) -> int:
        return self.committed + len(self.parents) - self.first_node

    def span(self, tokens: Sequence[int], blocks: Sequence[int], length: int) -> Span:
        start = length - self.committed + self.first_node
        return Span(tokens, blocks, start, length, self.parents, self.num_logits, self.causal)

    def positions(self) -> list[int]:
        """Each row's position, counted from the end of the committed text."""
        return [*range(-self.committed, 0), *[depth - 1 for depth in depths(self.parents)[self.first_node :]]]

    def logit_rows(self, requests: int) -> list[int]:
        rows = len(self)
        return [
            end + row for end in range(rows, rows * requests + 1, rows) for row in range(-self.num_logits, 0)
        ]


def wanted_rows(spans: Sequence[Span]) -> list[int]:
    rows: list[int] = []
    end = 0
    for span in spans:
        end += len(span.tokens)
        rows += range(end - span.num_logits, end)
    return rows


def cache_slot(blocks: Sequence[int], slot: int) -> int:
    """Maps a slot of one sequence to a slot of the whole KV cache."""
    return blocks[slot // BLOCK_TOKENS] * BLOCK_TOKENS + slot % BLOCK_TOKENS


def new_slots(spans: Sequence[Span]) -> list[int]:
    return [slot for span in spans for slot in span.slots()]


def moves_into_place(
    blocks: Sequence[int], committed_len: int, nodes: Sequence[int]
) -> list[tuple[int, int]]:
    """The (from, to) cache slots that move accepted tree nodes to just after the committed text."""
    return [
        (cache_slot(blocks, committed_len + node), cache_slot(blocks, committed_len + place))
        for place, node in enumerate(nodes)
        if node != place
    ]
