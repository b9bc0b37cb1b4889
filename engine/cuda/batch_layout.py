"""A batch's attention metadata: int32 tensors of a fixed shape, which the host packs or a kernel writes."""

import functools
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from engine.cache.batch import Span
from engine.cache.block_table import blocks_for
from engine.tree import ROOT

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
TILE_FIELDS = 8


def bucket(rows: int, buckets: Sequence[int] = BUCKETS) -> int | None:
    index = bisect_left(buckets, rows)
    return buckets[index] if index < len(buckets) else None


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """What a pass knows of its rows. Each tensor is int32 and contiguous, and they need not share memory.

    A tile is up to `BatchLayout.tile_rows` consecutive rows of one request. Its fields are:

    0. its first row;
    1. its number of rows, which is 0 for an unused tile;
    2. the offset in `tables` of the request's block table;
    3. the request's committed length, after which node `i` of its tree has the slot `committed_len + i`;
    4. `branched`: 0 if every row's ancestors are in the slots of their positions, as in a prompt or a
       chain, and otherwise 1. 1 is never wrong;
    5. the slot of the request's first row, counted from its committed length;
    6. the request's first row;
    7. the request's number of rows. Only recurrent layers use the last three.

    Every real row is in exactly one tile, and tiles may come in any order. A padding row may be anywhere. It
    is in no tile, has the slot -1, and has 0 or any earlier value in its other fields.
    """

    positions: torch.Tensor  # [rows]: a node of depth d, counted from 1, is at `committed_len - 1 + d`
    slots: torch.Tensor  # [rows]: where in the whole KV cache the row's keys and values go (the slot mapping)
    limits: torch.Tensor  # [rows]: a row attends to the positions below this, `position + 1` if it is causal
    # [rows]: for a node, the offset in `tables` of its path: the nodes from the root's child down to itself
    paths: torch.Tensor
    tiles: torch.Tensor  # [BatchLayout.tiles * TILE_FIELDS]
    tables: torch.Tensor  # block tables and paths, in any order and with any gaps


@dataclass(frozen=True, slots=True)
class BatchLayout:
    """The sizes that fix the metadata's shape and the attention kernel's tiling. None changes any bits."""

    rows: int
    group: int  # the most query heads per KV head in any layer
    head_bytes: int = 256  # of the largest head's key
    requests: int | None = None  # the most requests in a pass, if that is fewer than one for each row

    @property
    def tile_queries(self) -> int:
        """A tile holds the queries of one KV head for its rows."""
        fitting = 16 if self.head_bytes > 512 else 32 if self.head_bytes > 256 else 64
        if fitting == 64 and self.rows > BUCKETS[-1]:  # A long prompt then reads its keys half as often.
            fitting = 128
        return max(fitting, 1 << (self.group - 1).bit_length())

    @property
    def tile_rows(self) -> int:
        return self.tile_queries // self.group

    @property
    def tiles(self) -> int:
        """The most tiles that a pass can need."""
        requests = self.rows if self.requests is None else min(self.rows, self.requests)
        return requests + (self.rows - requests) // self.tile_rows

    @property
    def fixed_size(self) -> int:
        """The length of a packed array without its `tables`."""
        return sum(self._sizes())

    def pack(self, spans: Sequence[Span]) -> NDArray[np.int32]:
        """Returns the fields of `AttentionMetadata` end to end."""
        positions, slots, limits, paths, tiles, tables = (list[int]() for _ in range(6))
        height = self.tile_rows
        for span in spans:
            start, end, committed_len, own = span.start, span.end, span.committed_len, span.positions()
            in_place, offsets, nodes = tree_paths(tuple(span.parents))
            whole = start - committed_len, len(slots), end - start
            for top in range(start, end, height):
                bottom = top + height if top + height < end else end
                branched = bottom > committed_len + in_place
                tiles += (
                    len(slots) + top - start,
                    bottom - top,
                    len(tables),
                    committed_len,
                    branched,
                    *whole,
                )
            tables += span.blocks[: blocks_for(end)]
            if end > committed_len + in_place:
                paths += [0] * (len(slots) + max(0, committed_len - start) - len(paths))
                new = offsets[max(0, start - committed_len) : end - committed_len]
                paths += [len(tables) + offset for offset in new]
                tables += nodes
            seen = 0 if span.causal else min(end, committed_len)
            limits += [position + 1 if position >= seen else seen for position in own]
            positions += own
            slots += span.slots()
        slots += [-1] * (self.rows - len(slots))
        parts = [array("i", part).tobytes() for part in (positions, slots, limits, paths, tiles)]
        padded = [part.ljust(4 * size, b"\0") for part, size in zip(parts, self._sizes(), strict=True)]
        return np.frombuffer(bytearray().join([*padded, array("i", tables)]), np.int32)

    def view(self, packed: torch.Tensor) -> AttentionMetadata:
        return AttentionMetadata(*packed.split([*self._sizes(), len(packed) - self.fixed_size]))

    def _sizes(self) -> list[int]:
        return [*[self.rows] * 4, self.tiles * TILE_FIELDS]


@functools.lru_cache(1024)
def tree_paths(parents: tuple[int, ...]) -> tuple[int, list[int], list[int]]:
    """Returns how many leading nodes form a chain, each node's offset into the paths, and the paths."""
    offsets: list[int] = []
    lengths: list[int] = []
    nodes: list[int] = []
    for node, parent in enumerate(parents):
        above = 0 if parent == ROOT else lengths[parent]
        if above and parent != node - 1:  # The previous node's path ends the list, and needs no copy.
            nodes += nodes[offsets[parent] : offsets[parent] + above]
        offsets.append(len(nodes) - above)
        lengths.append(above + 1)
        nodes.append(node)
    return sum(length == node + 1 for node, length in enumerate(lengths)), offsets, nodes
