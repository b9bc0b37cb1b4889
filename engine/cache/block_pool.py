"""Allocates the blocks of the paged KV cache, and shares them between requests by prefix caching."""

import sys
from collections import Counter, OrderedDict
from collections.abc import Sequence

from engine.cache.block_table import BLOCK_TOKENS, BlockMap, BlockTable, blocks_for
from engine.cache.state_slots import StateSlots
from engine.cache.window_pages import WindowPages


class BlockPool:
    """Allocates KV blocks to block tables, with reference counts and an LRU prefix cache.

    A block is shared only once it is full and final, so a shared block is never written. Recurrent and
    sliding layers each have an allocator of their own, which the pool keeps in step with the blocks.
    """

    def __init__(
        self,
        size: int,
        prefix_caching: bool,
        states: StateSlots | None = None,
        windows: WindowPages | None = None,
        lora_slots: BlockMap | None = None,
    ) -> None:
        """In `lora_slots` the pool notes which adapter computes the tokens of each block."""
        self.size, self._states, self._windows, self._lora_slots = size, states, windows, lora_slots
        self.most_nodes = states.books.most_nodes if states else sys.maxsize  # of one sequence's tree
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
        """The blocks in use, or as great a share of all blocks as is in use of the sliding layers' pages."""
        windows = self._windows
        pages = -(-(windows.size - windows.free) * self.size // windows.size) if windows else 0
        return max(self.size - self.free, pages)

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
        table.blocks, table.published, table.resumed = prefix, len(prefix), len(prefix)
        table.computed = len(prefix) * BLOCK_TOKENS
        table.fork, table.last_prompt_block = len(cached), (len(tokens) - 1) // BLOCK_TOKENS
        if self._states:
            self._states.admit(table)
        self._add_blocks(table, blocks_for(len(tokens)))
        if self._windows:
            self._windows.admit(table)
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
        if self._states and not (self._states.free or released):
            return False
        given_up = Counter(block for other in released for block in other.blocks)
        free = self.free + sum(self._ref_counts[block] == holders for block, holders in given_up.items())
        lacking, windows = blocks_for(len(tokens)) + spare - free, self._windows
        if lacking <= 0 and (not windows or windows.surely_fits(spare)):
            return True
        # The prompt fits only by sharing `lacking` blocks with running requests. One lookup rules most out.
        shareable = (len(tokens) - 1) // BLOCK_TOKENS if reuse and self._prefix_caching else 0
        if lacking > 0 and (lacking > shareable or table.digest(lacking - 1, tokens) not in self._block_of):
            return False
        prefix = self._resumable(table, self._cached_prefix(table, tokens)) if reuse else []
        if windows and not windows.fits(prefix, blocks_for(len(tokens)), spare, released):
            return False
        return sum(self._ref_counts[block] > given_up[block] for block in prefix) >= lacking

    def capacity(self, table: BlockTable) -> int:
        """The most slots that the table could grow to now."""
        blocks = len(table.blocks) + self.free
        return (min(blocks, self._windows.reach(table)) if self._windows else blocks) * BLOCK_TOKENS

    def grow(self, table: BlockTable, slots: int) -> bool:
        """Makes the table's slots writable up to `slots`, or returns False and changes nothing."""
        if slots <= (table.window.stop if self._windows else len(table.blocks)) * BLOCK_TOKENS:
            return True
        if slots > self.capacity(table):
            return False
        self._add_blocks(table, blocks_for(slots))
        if self._windows:
            self._windows.extend(table, blocks_for(slots))
        return True

    def chunk_end(self, table: BlockTable, end: int) -> int:
        """Makes room for a prefill chunk that would run to `end`. Returns how far there is room."""
        end = min(end, self.capacity(table))
        self.grow(table, end)
        return end

    def shrink(self, table: BlockTable, slots: int) -> None:
        if len(table.blocks) <= (kept := blocks_for(slots)):
            return
        if self._windows:
            self._windows.truncate(table, kept, self._digest_of)
        while len(table.blocks) > kept:  # The last block is freed first, so a prefix is evicted from its end.
            block = table.blocks.pop()
            self._ref_counts[block] -= 1
            if self._states:
                self._states.detach(table, len(table.blocks))
            if self._ref_counts[block] == 0 and block in self._digest_of:
                self._reusable[block] = None
            elif self._ref_counts[block] == 0:
                self._empty.append(block)

    def release(self, table: BlockTable) -> None:
        if self._states:
            self._states.release(table)
        self.shrink(table, 0)
        table.computed = table.published = 0

    def advance(self, table: BlockTable, tokens: Sequence[int], computed: int, settled: int = -1) -> None:
        """Records that the first `computed` tokens have their final keys and values.

        If a pass has run since the last call, `settled` is at most the slot of its last committed token.
        """
        table.computed = computed
        while self._prefix_caching and table.published < computed // BLOCK_TOKENS:
            self._publish(table.digest(table.published, tokens), table.blocks[table.published])
            table.published += 1
        if self._states and table.pending_snapshots:
            self._states.publish(table, settled)
        if self._windows:
            self._windows.slide(table, self._digest_of)

    def _add_blocks(self, table: BlockTable, count: int) -> None:
        for index in range(len(table.blocks), count):
            if not self._empty:
                self._uncache(next(iter(self._reusable)))
            table.blocks.append(block := self._empty.pop())
            self._ref_counts[block] = 1
            if self._lora_slots:
                self._lora_slots[block] = table.lora_slot
            if self._states:
                self._states.attach(table, index)

    def _publish(self, digest: bytes, block: int) -> None:
        if (old := self._block_of.get(digest)) is not None:
            if not self._windows or old in self._windows:
                return
            self._uncache(old)  # The new block has a page of the sliding layers, and the old one has none.
        self._block_of[digest], self._digest_of[block] = block, digest

    def _uncache(self, block: int) -> None:
        del self._block_of[self._digest_of.pop(block)]
        if self._ref_counts[block] == 0:
            del self._reusable[block]
            self._empty.append(block)
            if self._windows:
                self._windows.drop(block)

    def _resumable(self, table: BlockTable, prefix: list[int]) -> list[int]:
        """The part of a cached prefix after which recurrent and sliding layers have what they need."""
        length, has_window = len(prefix), self._windows.resumable(prefix) if self._windows else None
        while length and (
            (self._states and table.digests[length - 1] not in self._states)
            or (has_window and not has_window[length])
        ):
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
