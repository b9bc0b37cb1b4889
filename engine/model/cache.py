"""The paged keys and values of one rank."""

from collections.abc import Sequence

import torch

from engine.model.blocks import BLOCK_TOKENS
from engine.model.memory import Arena


class KVCache:
    """`keys` and `values` are both indexed [layer, block, head, slot, dim]."""

    def __init__(
        self, layers: int, blocks: int, heads: int, dim: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.blocks = blocks
        shape = (layers, blocks, heads, BLOCK_TOKENS, dim)
        if device.type == "cpu":
            # The CPU kernel scores a block's keys side by side, so they are stored transposed.
            self.keys = Arena().zeros((*shape[:3], dim, BLOCK_TOKENS), dtype).transpose(3, 4)
            self.values = Arena().zeros(shape, dtype)
        else:
            self.keys = torch.zeros(shape, dtype=dtype, device=device)
            self.values = torch.zeros(shape, dtype=dtype, device=device)

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copies (from, to) slots in every layer. All are read before any is written."""
        if not moves:
            return
        slots = torch.tensor(moves, device=self.keys.device).T
        block, offset = slots // BLOCK_TOKENS, slots % BLOCK_TOKENS
        for stored in (self.keys, self.values):
            stored[:, block[1], :, offset[1]] = stored[:, block[0], :, offset[0]]
