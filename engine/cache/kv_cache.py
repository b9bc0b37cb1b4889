"""One rank's cache tensors: paged keys and values, recurrent states, and hidden states for heads."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from engine.cache.block_pool import BlockPool
from engine.cache.block_table import BLOCK_TOKENS, NO_ADAPTER
from engine.cache.device_map import DeviceMap
from engine.cache.hidden_states import HiddenStateCache
from engine.cache.recurrent import RecurrentCache
from engine.cache.sizes import paged_layers, recurrent_layers
from engine.cache.state_slots import StateSlots
from engine.cache.window_pages import WindowPages
from engine.device.memory import to_device, zeros
from engine.device.parallel import Shard
from engine.model.spec import ModelSpec


def slot_mapping(tables: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Runs on the device: `cache_slot` for [requests, rows] positions and [requests, width] block tables."""
    return tables.gather(1, positions // BLOCK_TOKENS).long() * BLOCK_TOKENS + positions % BLOCK_TOKENS


class KVCache:
    """All of the caches of one rank. `keys[layer]` and `values[layer]` are [page, head, slot, dim].

    A block's page is the block itself, unless `pages[layer]` maps it to another. Without a pool, one
    sequence may use the blocks from 0 up, for as long a text as it likes.
    """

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
        window_pages: int | None = None,  # of the sliding layers, if they have fewer than `blocks`
        prefix_caching: bool = True,
        has_adapters: bool = False,
    ) -> None:
        self.blocks, self.aux_layers, self.dtype, self.device = blocks, tuple(aux_layers), dtype, device
        self.window_pages, self._prefix_caching = window_pages or blocks, prefix_caching
        layer_specs = paged_layers(spec, shard.size)
        self._window = max((each.window for each in layer_specs.values()), default=0)
        self._window_map = None
        if self._window and self.window_pages < blocks:
            self._window_map = DeviceMap([block % self.window_pages for block in range(blocks)], device)
        # A block belongs to one adapter, so a pass finds each row's LoRA slot from the row's KV slot.
        self.lora_slots = DeviceMap([NO_ADAPTER] * blocks, device) if has_adapters else None
        self.keys: dict[int, torch.Tensor] = {}
        self.values: dict[int, torch.Tensor] = {}
        self.pages: dict[int, torch.Tensor | None] = {}
        self.paged: list[torch.Tensor] = []  # Layers of one shape share a tensor, for `move`.
        # All that moves with an accepted node: [layers, pages, heads, slots, dim], and each block's page.
        self.movable: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        alike = defaultdict(list)
        for index, own in layer_specs.items():
            alike[own if self._window_map else replace(own, window=0)].append(index)
        for own, layers in alike.items():
            pages = self._window_map.on_device if self._window_map and own.window else None
            shape = (
                len(layers),
                blocks if pages is None else self.window_pages,
                own.heads,
                BLOCK_TOKENS,
                own.dim,
            )
            if transposed and own.values:  # for the CPU kernel, which scores a block's keys side by side
                keys = zeros((*shape[:3], own.dim, BLOCK_TOKENS), dtype, device).transpose(3, 4)
            else:
                keys = zeros(shape, dtype, device)
            stored = [keys, zeros(shape, dtype, device)] if own.values else [keys]
            self.paged += stored
            self.movable += [(each, pages) for each in stored]
            self.keys.update(zip(layers, keys, strict=True))
            self.values.update(zip(layers, stored[-1], strict=True))
            self.pages.update(dict.fromkeys(layers, pages))
        self.recurrent = self.states = None
        if recurrent := recurrent_layers(spec, shard.size):
            self.recurrent = RecurrentCache(recurrent, blocks, sequences, prefix_caching, dtype, device)
            rings = self.recurrent.rows.unflatten(1, (-1, 1, BLOCK_TOKENS))
            self.movable.append((rings, self.recurrent.page_of.on_device))
        if aux_layers and shard.rank == 0:  # All ranks compute the same hidden states, and heads ask rank 0.
            self.states = HiddenStateCache(aux_layers, blocks * BLOCK_TOKENS, spec.width, dtype, device)
            self.movable.append((self.states.rows.unflatten(0, (1, -1, BLOCK_TOKENS)).transpose(2, 3), None))

    @property
    def nbytes(self) -> int:
        """Of the keys and values."""
        return sum(stored.nbytes for stored in self.paged)

    @property
    def large_tensors(self) -> list[torch.Tensor]:
        """What a sleeping rank frees."""
        recurrent = (
            [self.recurrent.states, self.recurrent.rows, self.recurrent.histories] if self.recurrent else []
        )
        return [*self.paged, *recurrent, *([self.states.rows] if self.states else [])]

    def empty_pool(self) -> BlockPool:
        """Returns an allocator for all of this cache. Its user must call `flush` before each pass."""
        states = StateSlots(self.recurrent.books) if self.recurrent else None
        windows = WindowPages(self.window_pages, self._window, self._window_map) if self._window_map else None
        return BlockPool(self.blocks, self._prefix_caching, states, windows, self.lora_slots)

    def flush(self) -> None:
        """Queues what the pool has decided since the last call, behind the passes that are already queued."""
        if self._window_map:
            self._window_map.flush()
        if self.lora_slots:
            self.lora_slots.flush()
        if self.recurrent:
            self.recurrent.flush()

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copies (from, to) slots in every layer. All sources are read before any slot is written.

        It must come before the next `flush`, since the pool may have taken the sources' blocks back.
        """
        if moves:
            self.move_slots(*to_device(moves, self.device).T)

    def move_slots(self, sources: torch.Tensor, targets: torch.Tensor) -> None:
        """Runs on the device: `move`, from tensors."""
        (block, offset), (to_block, to_offset) = (
            (s // BLOCK_TOKENS, s % BLOCK_TOKENS) for s in (sources, targets)
        )
        for stored, pages in self.movable:
            page, to_page = (block, to_block) if pages is None else (pages[block], pages[to_block])
            stored[:, to_page, :, to_offset] = stored[:, page, :, offset]
