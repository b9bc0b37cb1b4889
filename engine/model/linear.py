"""Linear layers: the matrix products of the weight formats."""

from typing import Protocol

import torch
import torch.nn.functional as F


class Table(Protocol):
    """Rows to look up, as a plain tensor has them."""

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype:
        """The model's. The rows may come in a finer one."""

    def __getitem__(self, tokens: torch.Tensor, /) -> torch.Tensor: ...


class Linear:
    """The portable layer."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self.outputs, self.inputs = weight.shape
        self.nbytes = weight.nbytes
        self.weight, self.bias = weight, bias

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.weight, self.bias)

    def table(self) -> Table | None:
        """Its rows as an embedding in the same memory, if its layout allows."""
        return None


class OneDnnLinear(Linear):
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


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
