"""The input of one pass: a span of new rows for each sequence."""

from collections.abc import Sequence

from msgspec import Struct

from engine.model.blocks import BLOCK_TOKENS
from engine.tree import depths


class Span(Struct, frozen=True):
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

    def __post_init__(self) -> None:
        assert self.end <= min(self.trunk + len(self.parents), len(self.blocks) * BLOCK_TOKENS)
        assert 0 <= self.wanted <= len(self.tokens)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def positions(self) -> list[int]:
        nodes = depths(self.parents)[max(0, self.start - self.trunk) : max(0, self.end - self.trunk)]
        text = range(self.start, min(self.end, self.trunk))
        return [*text, *(self.trunk - 1 + depth for depth in nodes)]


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
    return [cache_slot(span.blocks, slot) for span in spans for slot in range(span.start, span.end)]


def moves_into_place(blocks: Sequence[int], trunk: int, nodes: Sequence[int]) -> list[tuple[int, int]]:
    """(from, to) cache slots that put these nodes right after the trunk, in this order."""
    return [
        (cache_slot(blocks, trunk + node), cache_slot(blocks, trunk + place))
        for place, node in enumerate(nodes)
        if node != place
    ]
