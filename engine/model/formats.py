"""Weight formats. Each owns the way from pieces of stored matrices to a layer that multiplies by them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from engine.kernels.library import Kernels
from engine.model.checkpoint import Shape, Tensors
from engine.model.linear import Linear, OneDnnLinear, PackedLinear
from engine.model.memory import Arena

ALL = slice(None)


class Piece(NamedTuple):
    """Some outputs and inputs of a stored matrix: what one rank needs of it."""

    key: str
    shape: Shape  # of the whole tensor, ending in (outputs, inputs)
    outputs: slice = ALL
    inputs: slice = ALL
    expert: int | None = None  # in a stack of matrices
    transposed: bool = False
    bias: str | None = None  # its key, if the checkpoint may have one

    def read(self, tensors: Tensors) -> torch.Tensor:
        stack = () if self.expert is None else (self.expert,)
        if not self.transposed:
            return tensors.read(self.key, self.shape, *stack, self.outputs, self.inputs)
        shape = (*self.shape[:-2], self.shape[-1], self.shape[-2])
        return tensors.read(self.key, shape, *stack, self.inputs)[:, self.outputs].T

    def read_bias(self, tensors: Tensors) -> torch.Tensor | None:
        if self.bias is None or self.bias not in tensors:
            return None
        stack = () if self.expert is None else (self.expert,)
        return tensors.read(self.bias, self.shape[:-1], *stack)[self.outputs]


class WeightFormat:
    """16 or 32 bits, multiplied by torch on any device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def load(self, tensors: Tensors, pieces: Sequence[Piece]) -> Linear:
        """The pieces, one below the other."""
        parts, bias = [piece.read(tensors) for piece in pieces], None
        biases = [piece.read_bias(tensors) for piece in pieces]
        if any(own is not None for own in biases):
            bias = torch.cat(
                [p.new_zeros(len(p)) if b is None else b for p, b in zip(parts, biases, strict=True)]
            )
        return self.convert(parts[0].contiguous() if len(parts) == 1 else torch.cat(parts), bias)

    def convert(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
        """From a plain [outputs, inputs] matrix."""
        if self.device.type == "cpu" and weight.dtype == torch.bfloat16 and OneDnnLinear.available():
            return OneDnnLinear(weight, bias)
        return Linear(weight.to(self.device), None if bias is None else bias.to(self.device))


class PackedFormat(WeightFormat):
    """The CPU kernels' layout, in the numbers that they were compiled for. int8 is rounded as it loads."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__(torch.device("cpu"))
        self._kernels, self._arena = kernels, Arena()

    def convert(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
        if weight.shape[1] % 8:  # the kernel takes up to eight inputs at a time
            return super().convert(weight, bias)
        return PackedLinear(weight, bias, self._kernels, self._arena)
