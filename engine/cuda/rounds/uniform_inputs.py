"""Writes a pass's attention metadata on the device, from the requests' lengths and block tables."""

import numpy as np
import torch
import triton
import triton.language as tl

from engine.cache.batch import UniformRows
from engine.cache.block_table import BLOCK_TOKENS
from engine.cache.kv_cache import slot_mapping
from engine.cuda.batch_layout import TILE_FIELDS, AttentionMetadata, BatchLayout, tree_paths
from engine.cuda.launch import await_inputs, launch
from engine.device.memory import to_device

_COMMITTED_LEN = 3  # the only field of a tile that changes from pass to pass
_BLOCK_TOKENS, _TILE_FIELDS = tl.constexpr(BLOCK_TOKENS), tl.constexpr(TILE_FIELDS)
_ROWS = 64  # of one program


class UniformInputs:
    """Holds what is the same in every pass of one layout, in which all requests have the same rows."""

    def __init__(
        self, rows: UniformRows, layout: BatchLayout, table_width: int, device: torch.device
    ) -> None:
        height, requests = len(rows), layout.rows // len(rows)
        in_place, offsets, nodes = tree_paths(rows.parents)
        first_slot = rows.first_node - rows.committed  # counted from the end of the committed text
        tiles = np.zeros((layout.tiles, TILE_FIELDS), np.int32)
        tops = range(0, height, layout.tile_rows)
        for index, (request, top) in enumerate((request, top) for request in range(requests) for top in tops):
            bottom = min(height, top + layout.tile_rows)
            branched = first_slot + bottom > in_place
            tiles[index, :5] = request * height + top, bottom - top, request * table_width, 0, branched
            tiles[index, 5:] = first_slot, request * height, height
        # The paths follow the block tables in one tensor.
        paths = [0] * rows.committed + [requests * table_width + each for each in offsets[rows.first_node :]]
        self._tiles = to_device(tiles, device, torch.int32)
        self._lengths = self._tiles[: requests * len(tops), _COMMITTED_LEN].view(requests, len(tops))
        joined = np.append(np.zeros(requests * table_width, np.int32), nodes)
        self._paths, self._joined, self._positions, self.logit_rows = (
            to_device(each, device, torch.int32)
            for each in (paths * requests, joined, rows.positions(), rows.logit_rows(requests))
        )
        self._slots = to_device(range(first_slot, first_slot + height), device)
        # The limit of every row is at least this far from the committed length.
        self._least_limit = -height if rows.causal else 0

    def __call__(self, lengths: torch.Tensor, tables: torch.Tensor) -> AttentionMetadata:
        self._joined[: tables.numel()] = tables.flatten()
        positions, slots, limits = self._by_row(lengths, tables)
        return AttentionMetadata(positions, slots, limits, self._paths, self._tiles.flatten(), self._joined)

    def _by_row(self, lengths: torch.Tensor, tables: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Writes the lengths into the tiles, and returns each row's position, slot and limit."""
        self._lengths[:] = lengths[:, None]
        own, positions = lengths[:, None] + self._slots, (lengths.int()[:, None] + self._positions).flatten()
        limits = lengths.int()[:, None] + (self._positions + 1).clamp_min(self._least_limit)
        return positions, slot_mapping(tables, own).int().flatten(), limits.flatten()


@triton.jit(
    do_not_specialize=["tile_lengths", "positions", "slots", "limits", "least", "height", "tiles", "width"]
)
def _write_inputs(
    lengths: tl.tensor,
    tables: tl.tensor,
    position_offsets: tl.tensor,
    slot_offsets: tl.tensor,
    tile_lengths: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    limits: tl.tensor,
    least: tl.tensor,
    height: tl.tensor,
    tiles: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A request has `height` rows in `tiles` tiles, and a block table of this `width`."""
    request, row = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    await_inputs(PDL)
    length, real, place = tl.load(lengths + request).to(tl.int32), row < height, request * height + row
    position = length + tl.load(position_offsets + row, real, other=0)
    slot = length + tl.load(slot_offsets + row, real, other=0).to(tl.int32)
    block = tl.load(tables + request * width + slot // _BLOCK_TOKENS, real, other=0)
    tl.store(positions + place, position, real)
    tl.store(slots + place, block * _BLOCK_TOKENS + slot % _BLOCK_TOKENS, real)
    tl.store(limits + place, tl.maximum(position + 1, length + least), real)
    tl.store(tile_lengths + (request * tiles + row) * _TILE_FIELDS, length, row < tiles)


class TritonUniformInputs(UniformInputs):
    """Writes what changes from pass to pass with one kernel."""

    def _by_row(self, lengths: torch.Tensor, tables: torch.Tensor) -> tuple[torch.Tensor, ...]:
        (requests, width), height = tables.shape, len(self._slots)
        outputs = tuple([tables.new_empty(requests * height) for _ in range(3)])
        launch(
            _write_inputs, (requests, -(-height // _ROWS)), lengths, tables, self._positions, self._slots,
            self._lengths, *outputs, self._least_limit, height, self._lengths.shape[1], width, _ROWS,
            num_warps=2,
        )  # fmt: skip
        return outputs
