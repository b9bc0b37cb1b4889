"""The weight format of the CPU kernels: plain numbers or blocks, laid out in panels of outputs."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import torch
import torch.nn.functional as F

from engine.kernels import structures
from engine.kernels.library import Kernels
from engine.model.formats import WeightFormat
from engine.model.linear import Linear, Table, address
from engine.model.memory import Arena
from engine.model.quantised.matrix import Quantised


class PackedLinear(Linear):
    """As `engine/kernels/linear.h` has it. Its outputs are padded to a whole number of panels."""

    def __init__(self, outputs: int, inputs: int, bias: torch.Tensor | None, kernels: Kernels) -> None:
        self.outputs, self.inputs, self._kernels = outputs, inputs, kernels
        padding = -outputs % kernels.panel_width
        self.bias = None if bias is None else F.pad(bias.float(), (0, padding))
        self.structure = structures.Linear(bias=address(self.bias), inputs=inputs, outputs=outputs + padding)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.float().contiguous()
        staged = torch.empty(len(x), self.inputs + self._kernels.staging_slack)
        y = torch.empty(len(x), self.structure.outputs)
        layer, threads = ctypes.byref(self.structure), torch.get_num_threads()
        self._kernels.linear(layer, rows.data_ptr(), len(x), staged.data_ptr(), y.data_ptr(), threads)
        return y[:, : self.outputs].to(x.dtype)


class _PlainLinear(PackedLinear):
    def __init__(
        self, weight: torch.Tensor, bias: torch.Tensor | None, kernels: Kernels, arena: Arena
    ) -> None:
        super().__init__(len(weight), weight.shape[1], bias, kernels)
        source, threads = weight.contiguous(), torch.get_num_threads()
        self.weight = arena.zeros((self.structure.outputs, self.inputs), weight.dtype)
        kernels.pack(source.data_ptr(), self.outputs, self.inputs, self.weight.data_ptr(), threads)
        self.structure.weights, self.nbytes = self.weight.data_ptr(), weight.nbytes


class _BlockLinear(PackedLinear):
    """All parts cover the same blocks' inputs, and each but the last is a whole number of panels."""

    def __init__(
        self,
        parts: Sequence[Quantised],
        bias: torch.Tensor | None,
        kernels: Kernels,
        arena: Arena,
        dtype: torch.dtype,
    ) -> None:
        first, structure = parts[0], structures.Part * len(parts)
        super().__init__(sum(map(len, parts)), first.inputs, bias, kernels)
        self.device, self.dtype = torch.device("cpu"), dtype
        self.nbytes = sum(part.data.nbytes for part in parts)
        self._panels: list[torch.Tensor] = []
        self._parts = structure(*(self._pack(part, arena) for part in parts))
        self.structure.parts = ctypes.addressof(self._parts)
        self.structure.types = sum({1 << part.type for part in self._parts})
        self.structure.lead, self.structure.groups = first.lead, _covered(first) // structures.GROUP

    def _pack(self, part: Quantised, arena: Arena) -> structures.Part:
        kernels, source = self._kernels, part.data.cpu().contiguous()
        kind, (outputs, blocks, nbytes) = structures.BLOCK_TYPES.index(part.type.name), source.shape
        panels = arena.zeros((outputs + -outputs % kernels.panel_width, blocks, nbytes), torch.uint8)
        threads = torch.get_num_threads()
        kernels.pack_blocks(kind, source.data_ptr(), outputs, blocks, panels.data_ptr(), threads)
        self._panels.append(panels)
        return structures.Part(panels.data_ptr(), kind, len(panels))

    def table(self) -> Table | None:
        whole = len(self._parts) == 1 and self.structure.groups * structures.GROUP == self.inputs
        return self if whole else None

    def __getitem__(self, tokens: torch.Tensor) -> torch.Tensor:
        ids, rows = tokens.long().contiguous(), torch.empty(len(tokens), self.inputs)
        if len(listed := ids.tolist()) and not 0 <= min(listed) <= max(listed) < self.outputs:
            raise IndexError(f"A token lies outside the vocabulary of {self.outputs}.")
        self._kernels.expand(self._parts, self._panels[0].shape[1], ids.data_ptr(), len(ids), rows.data_ptr())
        return rows


class PackedFormat(WeightFormat):
    def __init__(self, kernels: Kernels, dtype: torch.dtype, quantization: str | None = None) -> None:
        super().__init__(torch.device("cpu"), dtype, quantization)
        self._kernels, self._arena = kernels, Arena()

    def _plain(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
        if weight.shape[1] % 8:  # the kernel takes up to eight inputs at a time
            return super()._plain(weight, bias)
        return _PlainLinear(weight, bias, self._kernels, self._arena)

    def _blocks(self, parts: Sequence[Quantised], bias: torch.Tensor | None) -> Linear:
        runs = [_joined(list(run)) for _, run in groupby(parts, lambda part: part.type)]
        ragged = any(len(run) % self._kernels.panel_width for run in runs[:-1])
        if ragged or len({(run.lead, _covered(run)) for run in runs}) > 1:
            return self._expand(parts, bias)
        return _BlockLinear(runs, bias, self._kernels, self._arena, self.dtype)


def _joined(parts: Sequence[Quantised]) -> Quantised:
    return parts[0] if len(parts) == 1 else replace(parts[0], data=torch.cat([part.data for part in parts]))


def _covered(part: Quantised) -> int:
    return part.data.shape[1] * part.type.size
