"""The paged keys and values of one rank."""

from collections.abc import Sequence

import torch

from engine.model.blocks import BLOCK_TOKENS
from engine.model.memory import to_device, zeros
from engine.model.parallel import Shard
from engine.model.spec import ModelSpec
from engine.model.states import StateCache


class KVCache:
    """`keys` and `values` are both indexed [layer, block, head, slot, dim]."""

    def __init__(
        self,
        spec: ModelSpec,
        shard: Shard,
        blocks: int,
        dtype: torch.dtype,
        device: torch.device,
        taps: Sequence[int] = (),
        transposed: bool = False,
    ) -> None:
        self.blocks, self.taps = blocks, tuple(taps)
        shape = (spec.layer_count, blocks, spec.cached_heads(shard.size), BLOCK_TOKENS, spec.head_dim)
        if transposed:  # for the CPU kernel, which scores a block's keys side by side
            self.keys = zeros((*shape[:3], spec.head_dim, BLOCK_TOKENS), dtype, device).transpose(3, 4)
        else:
            self.keys = zeros(shape, dtype, device)
        self.values = self.keys if spec.latent else zeros(shape, dtype, device)
        self._distinct = [self.keys] if spec.latent else [self.keys, self.values]
        self.states = None
        if taps and shard.rank == 0:  # every rank has the same states, and heads ask only the first
            self.states = StateCache(taps, blocks * BLOCK_TOKENS, spec.width, dtype, device)

    @staticmethod
    def numbers_per_token(spec: ModelSpec, ranks: int, taps: Sequence[int]) -> int:
        per_layer = (1 if spec.latent else 2) * spec.cached_heads(ranks) * spec.head_dim
        return spec.layer_count * per_layer + len(taps) * spec.width

    @property
    def nbytes(self) -> int:
        return sum(stored.nbytes for stored in self._distinct)

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copies (from, to) slots in every layer. All are read before any is written."""
        if not moves:
            return
        slots = to_device(moves, self.keys.device).T
        block, offset = slots // BLOCK_TOKENS, slots % BLOCK_TOKENS
        for stored in self._distinct:
            stored[:, block[1], :, offset[1]] = stored[:, block[0], :, offset[0]]
        if self.states:
            self.states.rows[slots[1]] = self.states.rows[slots[0]]
