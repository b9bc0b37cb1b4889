"""The linear layers that torch multiplies, and the interface of an embedding table."""

from collections.abc import Sequence
from typing import Protocol

import torch
import torch.nn.functional as F

from engine.nn.lora import LoraTable
from engine.nn.weight_slice import WeightSlice


class EmbeddingTable(Protocol):
    """An embedding table: a plain tensor, or a quantised matrix that is indexed like one."""

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype:
        """The model's dtype. Looked-up rows may have a more precise dtype."""

    def __getitem__(self, tokens: torch.Tensor, /) -> torch.Tensor: ...


class LinearLayer:
    """A linear layer in plain torch. Each weight format with kernels has a subclass."""

    computes_in_float32 = False  # True if inputs and outputs are float32, whatever the weights' dtype.
    pieces: Sequence[WeightSlice] = ()  # the parts of stored matrices that it was loaded from
    lora: LoraTable | None = None  # `ForwardPass.project` applies this, and a plain call does not.

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self.outputs, self.inputs = weight.shape
        self.nbytes = weight.nbytes
        self.weight, self.bias = weight, bias

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.weight, self.bias)

    @property
    def parts(self) -> Sequence["LinearLayer"]:
        """The layers that each have one kernel."""
        return [self]

    def table(self) -> EmbeddingTable | None:
        """The weights as a tied embedding table in the same memory, if their layout allows that."""
        return None


class JoinedLinear(LinearLayer):
    """Projections of one input that are stored in ways too unlike for one kernel."""

    def __init__(self, parts: Sequence[LinearLayer]) -> None:
        self._parts, self.inputs = parts, parts[0].inputs
        self.outputs, self.nbytes = sum(part.outputs for part in parts), sum(part.nbytes for part in parts)
        self.computes_in_float32 = all(part.computes_in_float32 for part in parts)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([part(x) for part in self._parts], -1)

    @property
    def parts(self) -> Sequence[LinearLayer]:
        return self._parts


class HeadwiseLinear:
    """Multiplies each head of [rows, heads, inputs] by its own matrix of [heads, outputs, inputs]."""

    def __init__(self, weights: torch.Tensor) -> None:
        self.weights = weights

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return torch.einsum("rhi,hoi->rho", x, self.weights.to(x.dtype))


class OneDnnLinear(LinearLayer):
    """bfloat16 weights pre-packed by oneDNN, through private operators of torch."""

    @staticmethod
    def available() -> bool:
        return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__(weight, bias)
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        return y
