"""Names the part of a stored matrix that one rank's layer is made of."""

from typing import NamedTuple

import torch

from engine.loader.checkpoint import Shape, Tensors, read_matrix
from engine.quant.matrix import Matrix

ALL = slice(None)


class WeightSlice(NamedTuple):
    """The rows and columns of a stored matrix that one rank needs."""

    key: str
    shape: Shape  # of the whole tensor, ending in (outputs, inputs)
    outputs: slice = ALL
    inputs: slice = ALL
    expert: int | None = None  # the index in a tensor of stacked experts
    transposed: bool = False
    bias: str | None = None  # the bias's key, if the checkpoint may have a bias

    @property
    def size(self) -> tuple[int, int]:
        """The outputs and inputs of this slice."""
        outputs, inputs = (range(each or 0) for each in self.shape[-2:])
        return len(outputs[self.outputs]), len(inputs[self.inputs])

    def read(self, tensors: Tensors) -> Matrix:
        stack = () if self.expert is None else (self.expert,)
        if not self.transposed:
            return read_matrix(tensors, self.key, self.shape, *stack, self.outputs, self.inputs)
        shape = (*self.shape[:-2], self.shape[-1], self.shape[-2])
        return tensors.read(self.key, shape, *stack, self.inputs)[:, self.outputs].T

    def read_bias(self, tensors: Tensors) -> torch.Tensor | None:
        if self.bias is None or self.bias not in tensors:
            return None
        stack = () if self.expert is None else (self.expert,)
        return tensors.read(self.bias, self.shape[:-1], *stack)[self.outputs]
