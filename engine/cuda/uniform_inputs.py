"""Writes a pass's attention metadata on the device, from the requests' lengths and block tables."""

import numpy as np
import torch

from engine.cache.batch import UniformRows
from engine.cache.kv_cache import slot_mapping
from engine.cuda.batch_layout import TILE_FIELDS, AttentionMetadata, BatchLayout, tree_paths
from engine.device.memory import to_device

_COMMITTED_LEN = 3  # the only field of a tile that changes from pass to pass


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
            tiles[index] = request * height + top, bottom - top, request * table_width, 0, branched
        # The paths follow the block tables in one tensor.
        paths = [0] * rows.committed + [requests * table_width + each for each in offsets[rows.first_node :]]
        self._tiles = to_device(tiles, device, torch.int32)
        self._lengths = self._tiles[: requests * len(tops), _COMMITTED_LEN].view(requests, len(tops))
        self._paths, self._nodes, self._positions, self.logit_rows = (
            to_device(each, device, torch.int32)
            for each in (paths * requests, nodes, rows.positions(), rows.logit_rows(requests))
        )
        self._slots = to_device(range(first_slot, first_slot + height), device)

    def __call__(self, lengths: torch.Tensor, tables: torch.Tensor) -> AttentionMetadata:
        self._lengths[:] = lengths[:, None]
        own, positions = lengths[:, None] + self._slots, (lengths.int()[:, None] + self._positions).flatten()
        slots = slot_mapping(tables, own).int().flatten()
        joined = torch.cat([tables.flatten(), self._nodes])
        return AttentionMetadata(positions, slots, positions + 1, self._paths, self._tiles.flatten(), joined)
