"""Who holds which block of the KV cache, and which blocks can be shared as a prefix."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

BLOCK_TOKENS = 32


def blocks_for(slots: int) -> int:
    return -(-slots // BLOCK_TOKENS)


@dataclass(slots=True)
class BlockTable:
    """One sequence's blocks. Its first `computed` slots are final; later ones hold guesses."""

    salt: str = ""
    blocks: list[int] = field(default_factory=list)
    computed: int = 0
    published: int = 0  # leading blocks that have been offered to the prefix cache
    digests: list[bytes] = field(default_factory=list)  # of the tokens up to each block's end

    def digest(self, index: int, tokens: Sequence[int]) -> bytes:
        while len(self.digests) <= index:
            start = len(self.digests) * BLOCK_TOKENS
            before = self.digests[-1] if self.digests else hashlib.sha256(self.salt.encode()).digest()
            content = array("i", tokens[start : start + BLOCK_TOKENS]).tobytes()
            self.digests.append(hashlib.sha256(before + content).digest())
        return self.digests[index]


class BlockPool:
    """A block is shared only once it is full and final, so a shared block is never written."""

    def __init__(self, size: int, prefix_caching: bool) -> None:
        self.size = size
        self._prefix_caching = prefix_caching
        self._holders = [0] * size
        self._empty = list(reversed(range(size)))  # a stack, so that few pages are ever touched
        self._reusable: OrderedDict[int, None] = OrderedDict()  # cached but unheld, oldest first
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._reusable)

    @property
    def held(self) -> int:
        return self.size - self.free

    def admit(self, table: BlockTable, tokens: Sequence[int], spare: int = 0, reuse: bool = True) -> bool:
        """Gives an empty table room for all of `tokens`, starting from their cached prefix.

        Does nothing unless that leaves `spare` blocks free.
        """
        assert not table.blocks
        prefix = self._cached_prefix(table, tokens) if reuse else []
        shared = sum(self._holders[block] > 0 for block in prefix)
        if blocks_for(len(tokens)) - shared + spare > self.free:
            return False
        for block in prefix:
            self._reusable.pop(block, None)
            self._holders[block] += 1
        table.blocks, table.published = prefix, len(prefix)
        table.computed = len(prefix) * BLOCK_TOKENS
        return self.grow(table, len(tokens))

    def capacity(self, table: BlockTable) -> int:
        """The most slots that the table could grow to now."""
        return (len(table.blocks) + self.free) * BLOCK_TOKENS

    def grow(self, table: BlockTable, slots: int) -> bool:
        if slots <= len(table.blocks) * BLOCK_TOKENS:
            return True
        if slots > self.capacity(table):
            return False
        for _ in range(blocks_for(slots) - len(table.blocks)):
            block = self._empty.pop() if self._empty else self._evict()
            self._holders[block] = 1
            table.blocks.append(block)
        return True

    def shrink(self, table: BlockTable, slots: int) -> None:
        # Last block first: a cached prefix then loses its tail before its head.
        while (len(table.blocks) - 1) * BLOCK_TOKENS >= slots:
            block = table.blocks.pop()
            self._holders[block] -= 1
            if self._holders[block] == 0 and block in self._digest_of:
                self._reusable[block] = None
            elif self._holders[block] == 0:
                self._empty.append(block)

    def release(self, table: BlockTable) -> None:
        self.shrink(table, 0)
        table.computed = table.published = 0

    def advance(self, table: BlockTable, tokens: Sequence[int], computed: int) -> None:
        """Records that the first `computed` tokens have their final keys and values."""
        table.computed = computed
        while self._prefix_caching and table.published < computed // BLOCK_TOKENS:
            digest, block = table.digest(table.published, tokens), table.blocks[table.published]
            if digest not in self._block_of:
                self._block_of[digest], self._digest_of[block] = block, digest
            table.published += 1

    def _cached_prefix(self, table: BlockTable, tokens: Sequence[int]) -> list[int]:
        prefix: list[int] = []
        # The last token is always computed again, for its logits.
        for index in range((len(tokens) - 1) // BLOCK_TOKENS if self._prefix_caching else 0):
            block = self._block_of.get(table.digest(index, tokens))
            if block is None:
                break
            prefix.append(block)
        return prefix

    def _evict(self) -> int:
        block, _ = self._reusable.popitem(last=False)
        del self._block_of[self._digest_of.pop(block)]
        return block
