"""The tiles of a matmul: a short list for each number of rows. A tile changes the speed, never the bits."""

from bisect import bisect_left
from functools import cache
from typing import NamedTuple

import torch

from engine.cuda.launch import shared_memory_bytes

ROW_CLASSES = (16, 32, 64, 128, 256, 512, 2048)  # The last class also serves all larger passes.


class Tile(NamedTuple):
    rows: int
    columns: int  # outputs, which are on the tall side of the tensor cores' tile
    depth: int  # the inputs of one step
    warps: int
    stages: int


# These are the tiles that won on an H100, and some that fit smaller GPUs. A list's first tile that fits a GPU
# is its default. A default has at least 64 columns, so that one GPU multiplies all defaults with the same
# instruction. Narrower tiles keep more multiprocessors busy, but give quantised weights other bits.
# fmt: off
_PLAIN = {
    16: [(16, 64, 128, 4, 4), (16, 64, 128, 4, 6), (16, 64, 256, 4, 3), (16, 32, 256, 4, 6),
         (16, 16, 256, 2, 6)],
    32: [(32, 64, 128, 4, 6), (32, 64, 128, 4, 4), (32, 32, 256, 4, 6), (16, 32, 256, 4, 6)],
    64: [(64, 64, 64, 4, 5), (64, 64, 128, 4, 4), (32, 64, 256, 4, 4), (32, 32, 256, 4, 6)],
    128: [(64, 64, 128, 4, 6), (64, 64, 64, 4, 5), (128, 128, 64, 8, 3), (64, 128, 128, 8, 4),
          (32, 64, 256, 4, 4)],
    256: [(128, 128, 64, 8, 5), (64, 128, 64, 4, 6), (256, 128, 64, 8, 4), (64, 64, 128, 4, 6),
          (128, 128, 64, 8, 3)],
    512: [(128, 128, 64, 8, 5), (256, 128, 64, 8, 4), (64, 128, 64, 4, 6), (128, 128, 64, 8, 3)],
    2048: [(256, 128, 64, 8, 3), (128, 128, 64, 8, 5), (128, 128, 64, 8, 3)],
}
_QUANTISED = {
    16: [(16, 64, 128, 4, 3), (16, 64, 128, 4, 4), (16, 128, 128, 4, 3), (16, 128, 128, 8, 3)],
    32: [(32, 64, 128, 4, 4), (32, 128, 128, 8, 3)],
    64: [(64, 128, 128, 8, 3), (64, 64, 128, 4, 4), (64, 64, 128, 4, 3)],
    128: [(128, 128, 128, 8, 3), (64, 64, 128, 4, 3)],
    256: [(256, 128, 128, 8, 3), (128, 128, 128, 8, 3), (64, 64, 128, 4, 3)],
    512: [(128, 128, 128, 8, 3), (256, 128, 128, 8, 3), (128, 128, 128, 8, 2)],
    2048: [(128, 128, 128, 8, 3), (256, 128, 128, 8, 3), (128, 128, 128, 8, 2)],
}
# fmt: on
# FP8 inputs are scaled after each step. Small programs let one do that while another multiplies.
_FP8_INPUTS = _QUANTISED | {rows: [(128, 64, 128, 4, 3)] for rows in (128, 256, 512, 2048)}


def row_class(rows: int) -> int:
    return ROW_CLASSES[min(bisect_left(ROW_CLASSES, rows), len(ROW_CLASSES) - 1)]


def tiles_for(rows: int, dtype: torch.dtype, weight_bytes: float, has_fp8_inputs: bool = False) -> list[Tile]:
    """The tiles that fit this GPU, the default first. `weight_bytes` is the size of one weight."""
    return _fitting(row_class(rows), dtype, weight_bytes, has_fp8_inputs)


@cache
def _fitting(rows: int, dtype: torch.dtype, weight_bytes: float, has_fp8_inputs: bool) -> list[Tile]:
    quantised = weight_bytes < dtype.itemsize
    if dtype == torch.float32:
        # A step's three TF32 products are added up by themselves, so the plain tiles must have one depth.
        return [Tile(16, 32, 128, 4, 2) if quantised else Tile(16 if rows <= 256 else 32, 64, 64, 4, 3)]
    input_bytes = 1 if has_fp8_inputs else dtype.itemsize
    tiles = map(Tile._make, (_FP8_INPUTS if has_fp8_inputs else _QUANTISED if quantised else _PLAIN)[rows])
    return [
        tile
        for tile in tiles
        if tile.stages * tile.depth * (tile.rows * input_bytes + tile.columns * weight_bytes)
        <= shared_memory_bytes()
    ]
