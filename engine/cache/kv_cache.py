"""One rank's cache tensors: paged keys and values, recurrent states, and hidden states for heads."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from engine.cache.block_pool import BLOCK_TOKENS
from engine.cache.hidden_states import HiddenStateCache
from engine.cache.recurrent import RecurrentCache
from engine.device.memory import to_device, zeros
from engine.device.parallel import Shard
from engine.model.kinds import PagedCacheSpec, RecurrentSpec
from engine.model.spec import ModelSpec


def paged_layers(spec: ModelSpec, ranks: int) -> dict[int, PagedCacheSpec]:
    cached = (layer[0].kind.cached(ranks) for layer in spec.layers)
    return {index: each for index, each in enumerate(cached) if isinstance(each, PagedCacheSpec)}


def recurrent_layers(spec: ModelSpec, ranks: int) -> dict[int, RecurrentSpec]:
    cached = (layer[0].kind.cached(ranks) for layer in spec.layers)
    return {index: each for index, each in enumerate(cached) if isinstance(each, RecurrentSpec)}


def slot_mapping(tables: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Runs on the device: `cache_slot` for [requests, rows] positions and [requests, width] block tables."""
    return tables.gather(1, positions // BLOCK_TOKENS).long() * BLOCK_TOKENS + positions % BLOCK_TOKENS


class KVCache:
    """All of the caches of one rank. `keys[layer]` and `values[layer]` are [block, head, slot, dim]."""

    def __init__(
        self,
        spec: ModelSpec,
        shard: Shard,
        blocks: int,
        dtype: torch.dtype,
        device: torch.device,
        aux_layers: Sequence[int] = (),
        transposed: bool = False,
        sequences: int = 64,  # how many the recurrent layers have room for
    ) -> None:
        self.blocks, self.aux_layers, self.device = blocks, tuple(aux_layers), device
        self.keys: dict[int, torch.Tensor] = {}
        self.values: dict[int, torch.Tensor] = {}
        self.paged: list[torch.Tensor] = []  # Layers of one shape share a tensor, for `move`.
        alike = defaultdict(list)
        for index, pages in paged_layers(spec, shard.size).items():
            alike[pages].append(index)
        for pages, layers in alike.items():
            shape = (len(layers), blocks, pages.heads, BLOCK_TOKENS, pages.dim)
            if transposed and pages.values:  # for the CPU kernel, which scores a block's keys side by side
                keys = zeros((*shape[:3], pages.dim, BLOCK_TOKENS), dtype, device).transpose(3, 4)
            else:
                keys = zeros(shape, dtype, device)
            self.paged += [keys, zeros(shape, dtype, device)] if pages.values else [keys]
            self.keys.update(zip(layers, keys, strict=True))
            self.values.update(zip(layers, self.paged[-1], strict=True))
        recurrent = recurrent_layers(spec, shard.size)
        self.recurrent = RecurrentCache(recurrent, sequences, dtype, device) if recurrent else None
        self.states = None
        if aux_layers and shard.rank == 0:  # All ranks compute the same hidden states, and heads ask rank 0.
            self.states = HiddenStateCache(aux_layers, blocks * BLOCK_TOKENS, spec.width, dtype, device)

    @staticmethod
    def numbers_per_token(spec: ModelSpec, ranks: int, aux_layers: Sequence[int]) -> int:
        return (
            sum(pages.numbers for pages in paged_layers(spec, ranks).values()) + len(aux_layers) * spec.width
        )

    @property
    def nbytes(self) -> int:
        return sum(stored.nbytes for stored in self.paged)

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copies (from, to) slots in every layer. All sources are read before any slot is written."""
        if not moves:
            return
        self.move_slots(*to_device(moves, self.device).T)
        if self.recurrent:
            self.recurrent.move(moves)

    def move_slots(self, sources: torch.Tensor, targets: torch.Tensor) -> None:
        """Runs on the device: `move`, for everything but recurrent states."""
        (block, offset), (to_block, to_offset) = (
            (s // BLOCK_TOKENS, s % BLOCK_TOKENS) for s in (sources, targets)
        )
        for stored in self.paged:
            stored[:, to_block, :, to_offset] = stored[:, block, :, offset]
        if self.states:
            self.states.rows[targets] = self.states.rows[sources]
