"""Allocates the states of recurrent layers: one for each running sequence, and snapshots for prefix caching.

A snapshot is the state at the start of a block. The host only marks the block, and whichever pass folds the
tokens before that block writes the snapshot, so a snapshot never costs a pass or a wait.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

from engine.cache.block_table import BLOCK_TOKENS, BlockMap, BlockTable

# A sequence's latest tokens have rows in a ring of this many pages. The first ring belongs to no sequence.
RING_PAGES = 2
RING_TOKENS = RING_PAGES * BLOCK_TOKENS
SNAPSHOTS_PER_SEQUENCE = 2
NO_SNAPSHOT = -1


def ring_page(sequence: int | None, index: int) -> int:
    """The page of the block at this index of a sequence's table."""
    return (0 if sequence is None else 1 + sequence) * RING_PAGES + index % RING_PAGES


@dataclass(slots=True)
class StateBooks:
    """What the allocator tells the device. States from the index `sequences` on are snapshots."""

    sequences: int
    snapshots: int
    most_nodes: int  # of one sequence's tree, which shares the ring with the convolution's history
    page_of: BlockMap
    snapshot_of: BlockMap  # the state that is to receive the state at the block's start, or NO_SNAPSHOT
    restores: dict[int, tuple[int, int]] = field(default_factory=dict)  # by sequence: a snapshot, its length


class StateSlots:
    """Gives out states, and keeps the snapshots that were used last, by the digest of their prefix."""

    def __init__(self, books: StateBooks) -> None:
        self.books = books
        self._sequences = list(reversed(range(books.sequences)))
        self._empty = list(reversed(range(books.sequences, books.sequences + books.snapshots)))
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()  # oldest first
        self._provisional: set[bytes] = set()  # A later snapshot of the same answer replaces each of these.

    @property
    def free(self) -> int:
        return len(self._sequences)

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._snapshots

    def admit(self, table: BlockTable) -> None:
        table.sequence = sequence = self._sequences.pop()
        self.books.restores.pop(sequence, None)
        if table.resumed:
            self._keep(digest := table.digests[table.resumed - 1])
            self.books.restores[sequence] = self._snapshots[digest], table.computed

    def attach(self, table: BlockTable, index: int) -> None:
        """Sets up a block that was just added to the table."""
        block, snapshot = table.blocks[index], NO_SNAPSHOT
        is_likely = index in table.resume_points or index > table.last_prompt_block
        if is_likely and table.sequence is not None and index > table.resumed:
            if not self._empty and self._snapshots:
                self._evict(next(iter(self._snapshots)))
            if self._empty:
                snapshot = table.pending_snapshots[index] = self._empty.pop()
        self.books.page_of[block], self.books.snapshot_of[block] = ring_page(table.sequence, index), snapshot

    def detach(self, table: BlockTable, index: int) -> None:
        if index in table.pending_snapshots:
            self._empty.append(table.pending_snapshots.pop(index))

    def publish(self, table: BlockTable, settled: int) -> None:
        """Offers the snapshots that were written by a pass whose last committed slot was `settled`."""
        for index in [index for index in table.pending_snapshots if index * BLOCK_TOKENS <= settled]:
            digest, snapshot = table.digests[index - 1], table.pending_snapshots.pop(index)
            is_in_answer = index > table.last_prompt_block
            if digest in self._snapshots:
                self._empty.append(snapshot)
                self._keep(digest)
            else:
                self._snapshots[digest] = snapshot
                self._provisional |= {digest} if is_in_answer else set()
                # The snapshot at the prompt's last block saves only that block's prefill.
                self._snapshots.move_to_end(
                    digest, last=index != table.last_prompt_block or index == table.fork
                )
            if is_in_answer:
                if table.latest_snapshot in self._provisional:
                    self._evict(table.latest_snapshot)
                table.latest_snapshot = digest

    def release(self, table: BlockTable) -> None:
        if table.sequence is None:
            return
        self._sequences.append(table.sequence)
        # The snapshot before the prompt's end is evicted last, since any next chat turn can use it.
        before_end = table.digests[table.last_prompt_block - 2 :][:1] if table.last_prompt_block > 1 else []
        for digest in (table.latest_snapshot, *before_end):
            if digest and digest in self._snapshots:
                self._keep(digest)
        table.sequence = table.latest_snapshot = None

    def _keep(self, digest: bytes) -> None:
        self._snapshots.move_to_end(digest)
        self._provisional.discard(digest)

    def _evict(self, digest: bytes) -> None:
        self._empty.append(self._snapshots.pop(digest))
        self._provisional.discard(digest)
