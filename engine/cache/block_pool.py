"""Allocates the blocks of the paged KV cache, and shares them between requests by prefix caching."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

BLOCK_TOKENS = 32


def blocks_for(slots: int) -> int:
    return -(-slots // BLOCK_TOKENS)


@dataclass(slots=True)
class BlockTable:
    """One sequence's KV blocks. The first `computed` slots are final, and later slots hold draft tokens."""

    salt: str = ""
    blocks: list[int] = field(default_factory=list)
    computed: int = 0
    published: int = 0  # leading blocks that have been offered to the prefix cache
    digests: list[bytes] = field(default_factory=list)  # the prefix hash at each block's end
    # Recurrent state is snapshotted at the start of `fork`, `last_prompt_block` and the block before that.
    fork: int = 0  # the block where the prompt leaves a cached prefix that has no snapshot there, or 0
    last_prompt_block: int = 0

    def digest(self, index: int, tokens: Sequence[int]) -> bytes:
        while len(self.digests) <= index:
            start = len(self.digests) * BLOCK_TOKENS
            before = self.digests[-1] if self.digests else hashlib.sha256(self.salt.encode()).digest()
            content = array("i", tokens[start : start + BLOCK_TOKENS]).tobytes()
            self.digests.append(hashlib.sha256(before + content).digest())
        return self.digests[index]


class RecurrentStates(Protocol):
    """The part of `RecurrentCache` that the block pool uses. The pool must not import torch."""

    initial_states: dict[int, Any]  # by block
    sequences: int  # how many running sequences fit, and also how many snapshots are kept

    def state_entering(self, block: int) -> Any | None: ...

    def forget(self, block: int) -> None: ...


class BlockPool:
    """Allocates KV blocks to block tables, with reference counts and an LRU prefix cache.

    A block is shared only once it is full and final, so a shared block is never written. With recurrent
    layers, a prefix can be shared only as far as a snapshot of the recurrent state.
    """

    def __init__(self, size: int, prefix_caching: bool, recurrent: RecurrentStates | None = None) -> None:
        self.size, self._recurrent = size, recurrent
        self._snapshots: OrderedDict[bytes, Any] = OrderedDict()  # by digest, oldest first
        self._prefix_caching = prefix_caching
        self._ref_counts = [0] * size
        self._empty = list(reversed(range(size)))  # A stack reuses blocks, so few memory pages are touched.
        self._reusable: OrderedDict[int, None] = OrderedDict()  # cached blocks not in use, oldest first
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._reusable)

    @property
    def held(self) -> int:
        return self.size - self.free

    def admit(self, table: BlockTable, tokens: Sequence[int], spare: int = 0, reuse: bool = True) -> bool:
        """Allocates an empty table's blocks, reusing the cached prefix, if `spare` blocks stay free."""
        assert not table.blocks
        if not self.fits(table, tokens, spare, reuse):
            return False
        cached = self._cached_prefix(table, tokens) if reuse else []
        prefix = self._resumable(table, cached)
        for block in prefix:
            self._reusable.pop(block, None)
            self._ref_counts[block] += 1
        table.blocks, table.published = prefix, len(prefix)
        table.computed = len(prefix) * BLOCK_TOKENS
        self.grow(table, len(tokens))
        if self._recurrent:
            resumed = table.published
            table.fork = len(cached) if len(cached) > resumed else 0
            table.last_prompt_block = (len(tokens) - 1) // BLOCK_TOKENS
            if resumed:
                self._snapshots.move_to_end(digest := table.digests[resumed - 1])
                self._recurrent.initial_states[table.blocks[resumed]] = self._snapshots[digest]
        return True

    def fits(
        self,
        table: BlockTable,
        tokens: Sequence[int],
        spare: int,
        reuse: bool,
        released: Sequence[BlockTable] = (),
    ) -> bool:
        """Whether `admit` would succeed, if the tables in `released` gave up their blocks first."""
        given_up = Counter(block for other in released for block in other.blocks)
        free = self.free + sum(self._ref_counts[block] == holders for block, holders in given_up.items())
        lacking = blocks_for(len(tokens)) + spare - free
        if lacking <= 0:
            return True
        # The prompt fits only by sharing `lacking` blocks with running requests. One lookup rules most out.
        shareable = (len(tokens) - 1) // BLOCK_TOKENS if reuse and self._prefix_caching else 0
        if lacking > shareable or table.digest(lacking - 1, tokens) not in self._block_of:
            return False
        prefix = self._resumable(table, self._cached_prefix(table, tokens))
        return sum(self._ref_counts[block] > given_up[block] for block in prefix) >= lacking

    def chunk_end(self, table: BlockTable, end: int) -> int:
        """Shortens a prefill chunk that would run to `end`, if a snapshot is due at the table's `fork`."""
        fork = table.fork * BLOCK_TOKENS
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
            self._ref_counts[block] = 1
            table.blocks.append(block)
            if self._recurrent:
                self._recurrent.forget(block)
        return True

    def shrink(self, table: BlockTable, slots: int) -> None:
        # The last block is freed first, so a cached prefix is evicted from its end.
        while (len(table.blocks) - 1) * BLOCK_TOKENS >= slots:
            block = table.blocks.pop()
            self._ref_counts[block] -= 1
            if self._recurrent and self._ref_counts[block] == 0:
                self._recurrent.forget(block)
            if self._ref_counts[block] == 0 and block in self._digest_of:
                self._reusable[block] = None
            elif self._ref_counts[block] == 0:
                self._empty.append(block)

    def release(self, table: BlockTable) -> None:
        if self._recurrent:
            self._snapshot(table, range(table.published + 1))
            # The snapshot before the prompt's end is evicted last, since any next chat turn can use it.
            if 1 < table.last_prompt_block <= table.published + 1:
                with suppress(KeyError):
                    self._snapshots.move_to_end(table.digests[table.last_prompt_block - 2])
            self._trim_snapshots()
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
        if self._recurrent:
            # A chat's next turn may lack the last tokens of this prompt, since templates drop `<think>` from
            # history. So the main snapshot is one block early. The later one saves only a block's prefill.
            self._snapshot(table, [table.last_prompt_block - 1, table.fork])
            self._snapshot(table, [table.last_prompt_block], first_to_go=True)
            self._trim_snapshots()

    def _snapshot(self, table: BlockTable, indices: Sequence[int], first_to_go: bool = False) -> None:
        """Snapshots the recurrent state at the start of these blocks of the table, where it is still held."""
        assert self._recurrent
        for index in indices:
            if not (0 < index <= table.published and index < len(table.blocks)):
                continue
            state, digest = self._recurrent.state_entering(table.blocks[index]), table.digests[index - 1]
            if state is not None and not (first_to_go and digest in self._snapshots):
                self._snapshots[digest] = state
                self._snapshots.move_to_end(digest, last=not first_to_go)

    def _trim_snapshots(self) -> None:
        while self._recurrent and len(self._snapshots) > self._recurrent.sequences:
            self._snapshots.popitem(last=False)

    def _resumable(self, table: BlockTable, prefix: list[int]) -> list[int]:
        """With recurrent layers, a cached prefix is of use only up to its last snapshot."""
        length = len(prefix)
        while self._recurrent and length and table.digests[length - 1] not in self._snapshots:
            length -= 1
        return prefix[:length]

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
