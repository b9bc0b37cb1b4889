"""The base weight format, which turns slices of stored matrices into linear layers for a device."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch

from engine.loader.checkpoint import Tensors
from engine.nn.linear import EmbeddingTable, HeadwiseLinear, JoinedLinear, LinearLayer, OneDnnLinear
from engine.nn.weight_slice import WeightSlice
from engine.quant.matrix import PUBLISHED_TYPES, BlockType, Matrix, QuantMatrix, dequantize
from engine.quant.quantize import quantize


class WeightFormat:
    """Loads 16- or 32-bit linear layers that torch multiplies on any device, dequantising if need be.

    The CPU and CUDA subclasses have kernels for quantised blocks. With `quantization`, they also quantise
    the plain matrices that they are given.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, quantization: str | None = None) -> None:
        self.device, self.dtype, self._quantization = device, dtype, quantization

    def stack_experts(self, experts: Sequence[tuple[LinearLayer, LinearLayer]]) -> Any:
        """Joins the experts' up and down projections, if one kernel multiplies by all of them. Else None."""

    def recycle(self) -> None:
        """Says that the layers which were loaded so far are out of use, so their memory may be used again."""

    def load(self, tensors: Tensors, pieces: Sequence[WeightSlice]) -> LinearLayer:
        """One linear layer whose outputs are those of all the slices, in order."""
        parts, bias = [piece.read(tensors) for piece in pieces], None
        biases = [piece.read_bias(tensors) for piece in pieces]
        if any(own is not None for own in biases):
            sized = zip(parts, biases, strict=True)
            bias = torch.cat([torch.zeros(len(p), dtype=self.dtype) if b is None else b for p, b in sized])
        layer = self._stack(parts, bias)
        layer.pieces = pieces
        return layer

    def convert(self, weight: Matrix, bias: torch.Tensor | None) -> LinearLayer:
        return self._stack([weight], bias)

    def exact(self, weight: torch.Tensor, bias: torch.Tensor | None) -> LinearLayer:
        """A small float32 layer that is already on the device, such as a router. It is never quantised."""
        return LinearLayer(weight, bias)

    def by_head(self, weights: torch.Tensor) -> HeadwiseLinear:
        return HeadwiseLinear(weights.contiguous().to(self.device))

    def table(self, rows: Matrix) -> EmbeddingTable:
        if isinstance(rows, QuantMatrix) and (table := self._blocks([rows], None).table()) is not None:
            return table
        return dequantize(rows, self.dtype).to(self.device, copy=True)

    def _stack(self, parts: Sequence[Matrix], bias: torch.Tensor | None) -> LinearLayer:
        runs = [list(run) for _, run in groupby(parts, _type_of)]
        if len(runs) > 1 and not PUBLISHED_TYPES.isdisjoint(map(_type_of, parts)):
            # What a checkpoint's maker has left in 16 bits stays so.
            biases = [None] * len(runs) if bias is None else bias.split([sum(map(len, run)) for run in runs])
            return JoinedLinear(list(map(self._stack, runs, biases)))
        # A fused layer has one kernel, so if most of its rows are quantised the rest are quantised too.
        in_blocks = sum(len(part) for part in parts if isinstance(part, QuantMatrix))
        if how := self._quantization or ("int8" if 2 * in_blocks > sum(map(len, parts)) else None):
            parts = [part if isinstance(part, QuantMatrix) else quantize(part, how) for part in parts]
        blocks = [part for part in parts if isinstance(part, QuantMatrix)]
        return self._blocks(blocks, bias) if len(blocks) == len(parts) else self._expand(parts, bias)

    def _blocks(self, parts: Sequence[QuantMatrix], bias: torch.Tensor | None) -> LinearLayer:
        """Subclasses override this to keep the blocks. The parts share inputs, but may differ in type."""
        return self._expand(parts, bias)

    def _expand(self, parts: Sequence[Matrix], bias: torch.Tensor | None) -> LinearLayer:
        return self._plain(torch.cat([dequantize(part, self.dtype) for part in parts]), bias)

    def _plain(self, weight: torch.Tensor, bias: torch.Tensor | None) -> LinearLayer:
        if self.device.type == "cpu" and weight.dtype == torch.bfloat16 and OneDnnLinear.available():
            return OneDnnLinear(weight, bias)
        return LinearLayer(weight.to(self.device), None if bias is None else bias.to(self.device))


def _type_of(part: Matrix) -> BlockType | None:
    return part.type if isinstance(part, QuantMatrix) else None
