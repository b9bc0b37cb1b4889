"""The weight format of the CPU kernels: plain or quantised weights, packed in panels of a few outputs."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F

from engine.cpu.library import CpuKernels, address
from engine.device.memory import Arena
from engine.nn.linear import EmbeddingTable, LinearLayer
from engine.nn.weight_format import WeightFormat
from engine.quant.matrix import Matrix, QuantMatrix, dequantize


class PackedLinear(LinearLayer):
    """A linear layer that the CPU kernels run. Its outputs are padded to a whole number of panels."""

    computes_in_float32 = True

    def __init__(self, outputs: int, inputs: int, bias: torch.Tensor | None, kernels: CpuKernels) -> None:
        self.outputs, self.inputs, self._kernels = outputs, inputs, kernels
        padding = -outputs % kernels.panel_width
        self.bias = None if bias is None else F.pad(bias.float(), (0, padding))
        fields = {"bias": address(self.bias), "inputs": inputs, "outputs": outputs + padding}
        self.structure = kernels.ffi.new("Linear *", fields)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.float().contiguous()
        staged = torch.empty(len(x), self.inputs + self._kernels.staging_slack)
        y = torch.empty(len(x), self.structure.outputs)
        lib, threads = self._kernels.lib, torch.get_num_threads()
        lib.linear(self.structure, rows.data_ptr(), len(x), staged.data_ptr(), y.data_ptr(), threads)
        return y[:, : self.outputs].to(x.dtype)

    def __getitem__(self, tokens: torch.Tensor) -> torch.Tensor:
        """Looks up rows in float32, when this layer is also the embedding table."""
        ids, rows = tokens.long().contiguous(), torch.empty(len(tokens), self.inputs)
        if len(listed := ids.tolist()) and not 0 <= min(listed) <= max(listed) < self.outputs:
            raise IndexError(f"A token lies outside the vocabulary of {self.outputs}.")
        self._look_up(ids.data_ptr(), len(ids), rows.data_ptr())
        return rows

    def _look_up(self, ids: int, count: int, rows: int) -> None:
        raise NotImplementedError


class _PlainLinear(PackedLinear):
    """An unquantised layer. Its parts cover the same inputs, and all but the last fill whole panels."""

    def __init__(
        self, parts: Sequence[torch.Tensor], bias: torch.Tensor | None, kernels: CpuKernels, arena: Arena
    ) -> None:
        super().__init__(sum(map(len, parts)), parts[0].shape[1], bias, kernels)
        self.weight = arena.zeros((self.structure.outputs, self.inputs), parts[0].dtype)
        self.structure.weights, self.nbytes = self.weight.data_ptr(), self.weight[: self.outputs].nbytes
        row = 0
        for part in parts:
            source, panels = part.contiguous(), self.weight[row:].data_ptr()
            kernels.lib.pack(source.data_ptr(), len(part), self.inputs, panels, torch.get_num_threads())
            row += len(part)
        self.device, self.dtype = self.weight.device, self.weight.dtype

    def table(self) -> EmbeddingTable:
        return self

    def _look_up(self, ids: int, count: int, rows: int) -> None:
        self._kernels.lib.unpack_rows(self.weight.data_ptr(), self.inputs, ids, count, rows)


class _QuantisedLinear(PackedLinear):
    """A quantised layer. Its parts cover the same inputs, and all but the last fill whole panels."""

    def __init__(
        self,
        parts: Sequence[QuantMatrix],
        bias: torch.Tensor | None,
        kernels: CpuKernels,
        arena: Arena,
        dtype: torch.dtype,
    ) -> None:
        first = parts[0]
        super().__init__(sum(map(len, parts)), first.inputs, bias, kernels)
        self.device, self.dtype = torch.device("cpu"), dtype
        self.nbytes = sum(part.data.nbytes for part in parts)
        self._panels: list[torch.Tensor] = []
        self._parts = kernels.ffi.new("Part[]", [self._pack(part, arena) for part in parts])
        self.structure.parts = self._parts
        self.structure.types = sum({1 << part.type for part in self._parts})
        self.structure.lead, self.structure.groups = first.lead, _block_inputs(first) // kernels.lib.GROUP

    def _pack(self, part: QuantMatrix, arena: Arena) -> dict[str, Any]:
        kernels, source = self._kernels, part.data.cpu().contiguous()
        kind, (outputs, blocks, nbytes) = getattr(kernels.lib, part.type.name), source.shape
        panels = arena.zeros((outputs + -outputs % kernels.panel_width, blocks, nbytes), torch.uint8)
        packed, threads = panels.data_ptr(), torch.get_num_threads()
        kernels.lib.pack_blocks(kind, source.data_ptr(), outputs, blocks, packed, threads)
        self._panels.append(panels)
        return {"panels": packed, "type": kind, "outputs": len(panels)}

    def table(self) -> EmbeddingTable | None:
        whole = len(self._parts) == 1 and self.structure.groups * self._kernels.lib.GROUP == self.inputs
        return self if whole else None

    def _look_up(self, ids: int, count: int, rows: int) -> None:
        self._kernels.lib.dequantize_rows(self._parts, self._panels[0].shape[1], ids, count, rows)


class PackedFormat(WeightFormat):
    """Builds a `PackedLinear` from each matrix whose shape the CPU kernels support."""

    def __init__(self, kernels: CpuKernels, dtype: torch.dtype, quantization: str | None = None) -> None:
        super().__init__(torch.device("cpu"), dtype, quantization)
        self._kernels, self._arena = kernels, Arena()

    def recycle(self) -> None:
        self._arena.recycle()

    def _expand(self, parts: Sequence[Matrix], bias: torch.Tensor | None) -> LinearLayer:
        if parts[0].shape[1] % 8:  # The kernel takes up to eight inputs at a time.
            return super()._expand(parts, bias)
        plain = [dequantize(part, self.dtype) for part in parts]
        ragged = any(len(part) % self._kernels.panel_width for part in plain[:-1])
        return _PlainLinear([torch.cat(plain)] if ragged else plain, bias, self._kernels, self._arena)

    def _blocks(self, parts: Sequence[QuantMatrix], bias: torch.Tensor | None) -> LinearLayer:
        runs = [_joined(list(run)) for _, run in groupby(parts, lambda part: part.type)]
        ragged = any(len(run) % self._kernels.panel_width for run in runs[:-1])
        if ragged or len({(run.lead, _block_inputs(run)) for run in runs}) > 1:
            return self._expand(parts, bias)
        return _QuantisedLinear(runs, bias, self._kernels, self._arena, self.dtype)


def _joined(parts: Sequence[QuantMatrix]) -> QuantMatrix:
    return parts[0] if len(parts) == 1 else replace(parts[0], data=torch.cat([part.data for part in parts]))


def _block_inputs(part: QuantMatrix) -> int:
    return part.data.shape[1] * part.type.size
