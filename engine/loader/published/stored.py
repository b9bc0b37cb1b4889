"""What the readers of the published formats share: one matrix's stored tensors, and their checks."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.errors import ConfigError
from engine.loader.published.methods import QuantMethod
from engine.quant.encodings import int4_blocks
from engine.quant.matrix import INT4_TYPES, QuantMatrix


@dataclass(frozen=True, slots=True)
class StoredMatrix:
    """The tensors that stand for one matrix, or for one expert of a stack. They are named by suffixes."""

    model: str
    key: str
    method: QuantMethod
    inputs: int
    find: Callable[[str], Tensor | None]

    def __getitem__(self, suffix: str) -> Tensor:
        if (tensor := self.find(suffix)) is None:
            raise self.fault(f"lacks its {suffix.strip('_')}")
        return tensor

    def fault(self, what: str) -> ConfigError:
        return ConfigError(f"In {self.model!r}, the quantised {self.key} {what}.")

    def nibbles(self, suffix: str, dim: int) -> Tensor:
        """Unpacks a matrix of int32, each of which has eight numbers along `dim`, the lowest bits first."""
        words = self[suffix]
        if words.dtype != torch.int32 or words.dim() != 2:
            raise self.fault(f"has a {suffix} that is not a matrix of int32")
        data = words.movedim(dim, 1).contiguous().view(torch.uint8)
        return torch.stack([data & 15, data >> 4], 2).flatten(1).movedim(1, dim)

    def int4(self, levels: Tensor, scales: Tensor, zeros: Tensor) -> QuantMatrix:
        """A weight is `(level - zero) * scale`. Each tensor has a row for each output."""
        inputs, groups = self.inputs, scales.shape[-1]
        if not 0 <= levels.shape[1] - inputs < 8:
            raise self.fault(f"has {levels.shape[1]} inputs, but the config implies {inputs}")
        fitting = [size for size in self.method.group_sizes if -(-inputs // size) == groups]
        if not (groups == 1 or fitting) or not scales.shape == zeros.shape == (len(levels), groups):
            raise self.fault(f"has scales of the shape {tuple(scales.shape)}, which do not fit its config")
        group = max(INT4_TYPES) * inputs if groups == 1 else fitting[0]
        type = INT4_TYPES[max(size for size in INT4_TYPES if group % size == 0)]
        own = torch.arange(0, inputs, type.size) // group  # the group of each block
        return QuantMatrix(
            type, int4_blocks(levels[:, :inputs], scales[:, own], zeros[:, own], type.size), inputs
        )
