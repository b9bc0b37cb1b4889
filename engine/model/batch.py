"""The input of one pass: a span of new rows for each sequence."""

from collections.abc import Sequence

from msgspec import Struct

from engine.model.blocks import BLOCK_TOKENS
from engine.tree import depths


class Span(Struct):
    """Rows that fill a sequence's slots from `start` on.

    The first `trunk` slots are ordinary text. Slot `trunk + i` holds node i of a tree that hangs
    from the trunk's last token: it sees the trunk, its ancestors and itself. Prefill, decoding,
    verifying a tree and growing one are all spans.
    """

    tokens: Sequence[int]
    blocks: Sequence[int]
    start: int
    trunk: int
    parents: Sequence[int] = ()
    wanted: int = 0  # how many of the last rows need logits
    causal: bool = True  # else every row sees the whole trunk
    end: int = 0  # the slot after its last row, which it works out itself

    def __post_init__(self) -> None:
        self.end = end = self.start + len(self.tokens)
        assert end <= self.trunk + len(self.parents) and end <= len(self.blocks) * BLOCK_TOKENS
        assert 0 <= self.wanted <= end - self.start

    def positions(self) -> Sequence[int]:
        start, end, trunk = self.start, self.end, self.trunk
        if end <= trunk:
            return range(start, end)
        nodes = depths(tuple(self.parents))[start - trunk if start > trunk else 0 : end - trunk]
        return [*range(start, trunk), *[trunk - 1 + depth for depth in nodes]]

    def slots(self) -> Sequence[int]:
        """Where in the whole cache its rows go."""
        rows = self.end - self.start
        if 0 < rows <= BLOCK_TOKENS - self.start % BLOCK_TOKENS:
            first = cache_slot(self.blocks, self.start)
            return range(first, first + rows)
        return [cache_slot(self.blocks, slot) for slot in range(self.start, self.end)]


def wanted_rows(spans: Sequence[Span]) -> list[int]:
    rows: list[int] = []
    end = 0
    for span in spans:
        end += len(span.tokens)
        rows += range(end - span.wanted, end)
    return rows


def cache_slot(blocks: Sequence[int], slot: int) -> int:
    """Where in the whole cache a sequence's slot lies."""
    return blocks[slot // BLOCK_TOKENS] * BLOCK_TOKENS + slot % BLOCK_TOKENS


def new_slots(spans: Sequence[Span]) -> list[int]:
    return [slot for span in spans for slot in span.slots()]


def moves_into_place(blocks: Sequence[int], trunk: int, nodes: Sequence[int]) -> list[tuple[int, int]]:
    """(from, to) cache slots that put these nodes right after the trunk, in this order."""
    return [
        (cache_slot(blocks, trunk + node), cache_slot(blocks, trunk + place))
        for place, node in enumerate(nodes)
        if node != place
    ]
