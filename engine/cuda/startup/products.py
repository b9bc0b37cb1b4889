"""Checks a model's matmuls, and chooses their tiles by timing those that give the same bits."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch

from engine.cuda.graphs import replay_seconds
from engine.cuda.matmul.linear import TritonLinear
from engine.cuda.startup.comparison import PROBE_ROWS, expect_close, expect_same, normal, repeated
from engine.cuda.tiles import ROW_CLASSES, Tile, row_class
from engine.host.pauses import pause_point
from engine.logs import logger
from engine.nn.layers.mlp import MlpLayer

_CHECKED_ROWS = 272  # more than the tallest tile
# Another order of a sum changes only about one result in 50,000, once the results are rounded to 16 bits.
_COMPARED_RESULTS, _MOST_PROBE_ROWS = 1 << 20, 1024
_COLD_BYTES = 256 << 20  # Timing reads this many bytes of weights in turn, which no L2 cache holds.
_MOST_TIMED_RESULTS = 1 << 27  # elements, which bounds the memory that timing takes


@dataclass
class Product:
    """The layers of a model that have one shape, with the way in which a pass calls them."""

    layers: list[TritonLinear] = field(default_factory=list)
    dtype: torch.dtype | None = None  # of the result, if it is not that of the inputs
    gated: MlpLayer | None = None  # the MLP whose activation the kernel applies

    def multiply(self, layer: TritonLinear, x: torch.Tensor, tile: Tile | None = None) -> torch.Tensor:
        return layer.multiply(x, self.dtype, self.gated.spec if self.gated else None, tile)

    def check(self) -> None:
        """Compares the kernel with torch, and every default tile's bits with those for a few rows."""
        layer = self.layers[0]
        expected = layer.in_torch(self._probe.float())
        expect_close(self._result, self.gated.activate(expected) if self.gated else expected, layer.dtype)
        for rows in ROW_CLASSES:
            self._check_tile(rows, layer.tiles(rows)[0])

    def fastest(self, rows: int, deadline: float) -> Tile:
        """Returns the fastest tile that keeps the bits, of those that there is time to try."""
        layer = self.layers[0]
        default, *others = layer.tiles(rows)
        tiles = [default]
        for tile in others if rows * layer.outputs <= _MOST_TIMED_RESULTS else ():
            if time.monotonic() < deadline:
                try:
                    self._check_tile(rows, tile)
                    tiles.append(tile)
                except Exception as error:
                    logger.debug("%s is not used for %s: %s", tile, layer.signature, error)
        if len(tiles) == 1:
            return default
        x, cold = repeated(self._probe, rows), self.layers[: -(-_COLD_BYTES // layer.nbytes)]
        return min(tiles, key=lambda tile: _seconds(partial(self._run, cold, x, tile), layer.device))

    @cached_property
    def _probe(self) -> torch.Tensor:
        layer, rows = self.layers[0], PROBE_ROWS
        if layer.device.type == "cuda":  # Triton's interpreter would take minutes.
            rows = min(max(rows, _COMPARED_RESULTS // layer.outputs), _MOST_PROBE_ROWS) | 1
        return normal(rows, layer.inputs, dtype=layer.dtype, device=layer.device)

    @cached_property
    def _result(self) -> torch.Tensor:
        return self._in_batches(self._probe, PROBE_ROWS, self.layers[0].tiles(1)[0])

    def _check_tile(self, rows: int, tile: Tile) -> None:
        rows = min(rows, _CHECKED_ROWS)
        count = -(-len(self._probe) // rows) * rows
        expect_same(self._in_batches(repeated(self._probe, count), rows, tile), repeated(self._result, count))

    def _in_batches(self, x: torch.Tensor, rows: int, tile: Tile) -> torch.Tensor:
        return torch.cat([self.multiply(self.layers[0], batch.clone(), tile) for batch in x.split(rows)])

    def _run(self, layers: Sequence[TritonLinear], x: torch.Tensor, tile: Tile) -> None:
        for layer in layers:
            self.multiply(layer, x, tile)


def choose_tiles(products: Iterable[Product], max_rows: int, deadline: float) -> dict[tuple[str, int], Tile]:
    """Tunes the smallest and the largest passes first. What the deadline cuts off keeps its default."""
    smallest, *between = [rows for rows in ROW_CLASSES if rows <= row_class(max_rows)]
    chosen = {}
    for rows in (smallest, *between[-1:], *between[:-1]):
        for product in products:
            pause_point()
            layer = product.layers[0]
            chosen[layer.signature, rows] = product.fastest(rows, deadline)
    return chosen


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    if device.type == "cuda":
        return replay_seconds(work)
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
