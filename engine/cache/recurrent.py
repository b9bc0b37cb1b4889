"""The cache of recurrent layers (linear attention).

A recurrent state cannot be rolled back, so neither a draft token nor the last committed token enters it.
Those tokens keep their inputs as rows of a ring, which move like keys and values. A later pass folds the
rows of accepted tokens into the state, by the same arithmetic that first gave their results. The device
keeps the count of folded tokens, so one pass can follow another without the host.
"""

from collections.abc import Mapping, Sequence

import torch

from engine.cache.batch import Span
from engine.cache.device_map import DeviceMap
from engine.cache.state_slots import NO_SNAPSHOT, RING_TOKENS, SNAPSHOTS_PER_SEQUENCE, StateBooks, ring_page
from engine.device.memory import zeros
from engine.model.kinds import RecurrentSpec


class RecurrentCache:
    """Holds each sequence's state and ring, and the snapshots. `StateSlots` allocates them."""

    def __init__(
        self,
        layers: Mapping[int, RecurrentSpec],
        blocks: int,
        sequences: int,
        prefix_caching: bool,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        (self.spec,) = set(layers.values())
        # A lone sequence needs more than its share: for its prompt, for its answer, and for the next block.
        spec, count = self.spec, len(layers)
        snapshots = SNAPSHOTS_PER_SEQUENCE * (1 + sequences) * prefix_caching
        self.sequences, self.layer_places = sequences, {layer: place for place, layer in enumerate(layers)}
        self.states = zeros((count, sequences + snapshots, spec.state), torch.float32, device)
        self.rows = zeros((count, (1 + sequences) * RING_TOKENS, spec.row), dtype, device)
        # The convolution's inputs just before each snapshot
        self.histories = zeros((count, max(1, snapshots), spec.history, spec.channels), dtype, device)
        self.folded = zeros((sequences,), torch.int32, device)  # how many tokens each state holds
        self.page_of = DeviceMap([ring_page(0, block) for block in range(blocks)], device)
        self.snapshot_of = DeviceMap([NO_SNAPSHOT] * blocks, device)
        most_nodes = RING_TOKENS - 1 - spec.history
        self.books = StateBooks(sequences, snapshots, most_nodes, self.page_of, self.snapshot_of)

    def flush(self) -> None:
        self.page_of.flush()
        self.snapshot_of.flush()
        while self.books.restores:
            sequence, (snapshot, length) = self.books.restores.popitem()
            end = (1 + sequence) * RING_TOKENS + (length - 1) % RING_TOKENS + 1
            self.states[:, sequence] = self.states[:, snapshot]
            history = self.rows[:, end - self.spec.history : end, : self.spec.channels]
            history.copy_(self.histories[:, snapshot - self.sequences])
            self.folded[sequence : sequence + 1].fill_(length)

    def assign(self, spans: Sequence[Span]) -> None:
        """For passes without a pool: gives span i the state i, which is taken to hold the text before it."""
        for sequence, span in enumerate(spans):
            for index, block in enumerate(span.blocks):
                self.page_of[block] = ring_page(sequence, index)
            self.folded[sequence : sequence + 1].fill_(min(span.start, span.committed_len - 1))
        self.flush()
