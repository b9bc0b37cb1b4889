"""The tiles of a matmul: a short list for each number of rows. A tile changes the speed, never the bits."""

from bisect import bisect_left
from typing import NamedTuple

import torch

ROW_CLASSES = (16, 32, 64, 128, 512, 2048)  # The last class also serves all larger passes.


class Tile(NamedTuple):
    rows: int
    columns: int  # outputs, which are on the tall side of the tensor cores' tile
    depth: int  # the inputs of one step
    warps: int
    stages: int

    def shared_bytes(self, dtype: torch.dtype) -> int:
        """The most shared memory that the pipeline takes, which is when the weights are not quantised."""
        return self.stages * (self.rows + self.columns) * self.depth * dtype.itemsize


# The first tile of a list is the default. It fits every GPU, and has at least 64 columns, so that one GPU
# multiplies all defaults with the same instruction. Narrower tiles keep more multiprocessors busy.
_PLAIN = {
    16: [Tile(16, 64, 128, 4, 4), Tile(16, 32, 256, 4, 4), Tile(16, 16, 256, 2, 5), Tile(16, 64, 256, 4, 4)],
    32: [Tile(32, 64, 128, 4, 4), Tile(32, 32, 256, 4, 4), Tile(16, 32, 256, 4, 4)],
    64: [Tile(64, 64, 64, 4, 5), Tile(32, 64, 128, 4, 4), Tile(64, 32, 128, 4, 6)],
    128: [Tile(64, 64, 64, 4, 5), Tile(128, 128, 64, 8, 3), Tile(128, 64, 64, 4, 5)],
    512: [Tile(128, 128, 64, 8, 3), Tile(128, 64, 64, 4, 5), Tile(256, 128, 64, 8, 3)],
    2048: [Tile(128, 128, 64, 8, 3), Tile(256, 128, 64, 8, 3), Tile(256, 128, 64, 8, 4)],
}
_QUANTISED = {
    16: [Tile(16, 128, 128, 4, 3), Tile(16, 64, 128, 4, 4)],
    32: [Tile(32, 128, 128, 4, 3), Tile(32, 64, 128, 4, 4)],
    64: [Tile(64, 128, 128, 4, 2), Tile(64, 64, 128, 4, 3)],
    128: [Tile(128, 128, 128, 8, 2), Tile(64, 64, 128, 4, 3)],
    512: [Tile(128, 128, 128, 8, 2)],
    2048: [Tile(128, 128, 128, 8, 2)],
}


def row_class(rows: int) -> int:
    return ROW_CLASSES[min(bisect_left(ROW_CLASSES, rows), len(ROW_CLASSES) - 1)]


def tiles_for(rows: int, dtype: torch.dtype, quantised: bool) -> list[Tile]:
    if dtype != torch.float32:
        return (_QUANTISED if quantised else _PLAIN)[row_class(rows)]
    # Tensor cores do not multiply float32.
    if quantised:
        return [Tile(16, 32, 128, 4, 2)]
    return [Tile(16, 32, 64, 4, 3) if rows <= 64 else Tile(64, 64, 32, 4, 3)]
