"""Who holds which block of the KV cache, and which blocks can be shared as a prefix."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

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
    # With recurrent layers, where snapshots are taken, in blocks: where it parted from an earlier text, if
    # that has no snapshot, and at the end of its prompt.
    forks: tuple[int, ...] = ()

    def digest(self, index: int, tokens: Sequence[int]) -> bytes:
        while len(self.digests) <= index:
            start = len(self.digests) * BLOCK_TOKENS
            before = self.digests[-1] if self.digests else hashlib.sha256(self.salt.encode()).digest()
            content = array("i", tokens[start : start + BLOCK_TOKENS]).tobytes()
            self.digests.append(hashlib.sha256(before + content).digest())
        return self.digests[index]


class Recurrent(Protocol):
    """What recurrent layers keep: for each sequence, their state on entering one of its last blocks."""

    openings: dict[int, Any]  # by block
    sequences: int  # how many it has room for, and as many snapshots

    def forget(self, block: int) -> None: ...


class BlockPool:
    """A block is shared only once it is full and final, so a shared block is never written.

    With recurrent layers, a prefix can be shared only as far as a snapshot of their state.
    """

    def __init__(self, size: int, prefix_caching: bool, recurrent: Recurrent | None = None) -> None:
        self.size, self._recurrent = size, recurrent
        self._snapshots: OrderedDict[bytes, Any] = OrderedDict()  # by digest, oldest first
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
        known = len(prefix)
        while self._recurrent and prefix and table.digests[len(prefix) - 1] not in self._snapshots:
            prefix.pop()
        shared = sum(self._holders[block] > 0 for block in prefix)
        if blocks_for(len(tokens)) - shared + spare > self.free:
            return False
        for block in prefix:
            self._reusable.pop(block, None)
            self._holders[block] += 1
        table.blocks, table.published = prefix, len(prefix)
        table.computed = len(prefix) * BLOCK_TOKENS
        self.grow(table, len(tokens))
        if self._recurrent:
            resumed = table.published
            table.forks = known if known > resumed else 0, (len(tokens) - 1) // BLOCK_TOKENS
            if resumed:
                self._snapshots.move_to_end(digest := table.digests[resumed - 1])
                self._recurrent.openings[table.blocks[resumed]] = self._snapshots[digest]
        return True

    def pause(self, table: BlockTable, end: int) -> int:
        """Where a chunk of text that could run to `end` should stop, so that a snapshot can be taken."""
        fork = table.forks[0] * BLOCK_TOKENS if table.forks else 0
        return fork + 1 if fork and table.computed <= fork < end - BLOCK_TOKENS else end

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
            if self._recurrent:
                self._recurrent.forget(block)
        return True

    def shrink(self, table: BlockTable, slots: int) -> None:
        # Last block first: a cached prefix then loses its tail before its head.
        while (len(table.blocks) - 1) * BLOCK_TOKENS >= slots:
            block = table.blocks.pop()
            self._holders[block] -= 1
            if self._recurrent and self._holders[block] == 0:
                self._recurrent.forget(block)
            if self._holders[block] == 0 and block in self._digest_of:
                self._reusable[block] = None
            elif self._holders[block] == 0:
                self._empty.append(block)

    def release(self, table: BlockTable) -> None:
        self._snapshot(table, range(table.published + 1))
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
        if table.forks:
            self._snapshot(table, table.forks)

    def _snapshot(self, table: BlockTable, places: Sequence[int]) -> None:
        """Keeps the recurrent state, if that is at one of these blocks."""
        if not (recurrent := self._recurrent):
            return
        for place in places:
            published = 0 < place <= table.published and place < len(table.blocks)
            if published and (opening := recurrent.openings.get(table.blocks[place])) is not None:
                self._snapshots[table.digests[place - 1]] = opening
                self._snapshots.move_to_end(table.digests[place - 1])
        while len(self._snapshots) > recurrent.sequences:
            self._snapshots.popitem(last=False)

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
