"""Packs a batch's attention metadata into one int32 array, of a fixed shape that a CUDA graph can replay."""

import functools
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from engine.cache.batch import Span
from engine.cache.block_pool import blocks_for
from engine.tree import ROOT, depths

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
GRAPH_NODES = 128  # the largest tree that a graph's masks can hold
TILE_FIELDS = 5


def bucket(rows: int, buckets: Sequence[int] = BUCKETS) -> int | None:
    index = bisect_left(buckets, rows)
    return buckets[index] if index < len(buckets) else None


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """Views of the packed array on the device. A padding row has the slot -1, and is in no tile."""

    positions: torch.Tensor  # [rows]
    slots: torch.Tensor  # [rows]: the KV cache slot of each row (the slot mapping)
    limits: torch.Tensor  # [rows]: how many committed tokens each row attends to
    # [rows, TILE_FIELDS]: first row, rows, offset in `tables`, committed length, KV length
    tiles: torch.Tensor
    ancestors: dict[int, torch.Tensor]  # by window, [rows, words]: a bit for each tree node that a row sees
    tables: torch.Tensor  # the block tables of all requests, concatenated


@dataclass(frozen=True, slots=True)
class BatchLayout:
    """The sizes that fix the packed array's shape and the attention kernel's tiling."""

    rows: int
    nodes: int  # the most nodes in one request's tree
    group: int  # the most query heads per KV head in any layer
    windows: tuple[int, ...]  # the distinct sliding windows of the layers, with 0 for full attention
    dim: int = 128  # the largest head size

    @property
    def words(self) -> int:
        return max(1, -(-self.nodes // 32))

    @property
    def tile_queries(self) -> int:
        """A tile holds the queries of one KV head for some rows of one span."""
        fitting = 16 if self.dim > 256 else 32 if self.rows <= 64 or self.dim > 128 else 64
        return max(fitting, 1 << (self.group - 1).bit_length())

    @property
    def splits(self) -> int:
        """Few tiles would leave most of a GPU idle, so a small batch splits each tile's keys (split-KV)."""
        return 8 if self.rows <= 16 else 4 if self.rows <= 64 else 1

    @property
    def fixed_size(self) -> int:
        return sum(self._sizes())

    def pack(self, spans: Sequence[Span]) -> NDArray[np.int32]:
        positions, slots, limits, tiles, tables = (list[int]() for _ in range(5))
        height, words = self.tile_queries // self.group, self.words
        for span in spans:
            start, end, committed_len = span.start, span.end, span.committed_len
            for top in range(start, end, height):
                bottom = top + height if top + height < end else end
                read = bottom if span.causal else end
                tiles += (len(slots) + top - start, bottom - top, len(tables), committed_len, read)
            if span.causal and start < committed_len:
                limits += range(start + 1, (end if end < committed_len else committed_len) + 1)
            positions += span.positions()
            slots += span.slots()
            limits += [end if end < committed_len else committed_len] * (len(slots) - len(limits))
            tables += span.blocks[: blocks_for(end)]
        slots += [-1] * (self.rows - len(slots))
        masks = [
            b"".join(
                [
                    _ancestors(
                        tuple(s.parents), s.start - s.committed_len, s.end - s.committed_len, window, words
                    )
                    for s in spans
                ]
            )
            for window in self.windows
        ]
        parts = [*(array("i", part).tobytes() for part in (positions, slots, limits, tiles)), *masks]
        padded = [part.ljust(4 * size, b"\0") for part, size in zip(parts, self._sizes(), strict=True)]
        return np.frombuffer(bytearray().join([*padded, array("i", tables)]), np.int32)

    def view(self, packed: torch.Tensor) -> AttentionMetadata:
        positions, slots, limits, tiles, *masks = packed[: self.fixed_size].split(self._sizes())
        ancestors = dict(zip(self.windows, masks, strict=True))
        return AttentionMetadata(positions, slots, limits, tiles, ancestors, packed[self.fixed_size :])

    def _sizes(self) -> list[int]:
        # Every size is a multiple of 16 bytes, since Triton recompiles a kernel for each pointer alignment.
        rows = self.rows + -self.rows % 4
        return [rows, rows, rows, rows * TILE_FIELDS, *[rows * self.words] * len(self.windows)]


@functools.lru_cache(1024)
def _ancestors(parents: tuple[int, ...], start: int, end: int, window: int, words: int) -> bytes:
    """Returns the tree masks of a span's rows. `start` and `end` count from the tree's first node."""
    seen: list[int] = []
    for node, parent in enumerate(parents[: max(0, end)]):
        seen.append((0 if parent == ROOT else seen[parent]) | 1 << node)
    for node, depth in enumerate(depths(parents)[: len(seen)] if window else ()):
        for _ in range(depth - window):
            seen[node] &= seen[node] - 1  # The lowest bit is the farthest ancestor.
    text = bytes(4 * words * max(0, min(end, 0) - start))
    return text + b"".join(bits.to_bytes(4 * words, "little") for bits in seen[max(0, start) :])
