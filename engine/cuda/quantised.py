"""Quantised linear layers on a GPU. Weights stay quantised in memory, and activations are not quantised."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from engine.cuda.dequantize import STEP, dequantize, product
from engine.cuda.repacking import QUANT_SCHEMES, Planes, QuantScheme
from engine.nn.linear import EmbeddingTable, LinearLayer
from engine.quant.matrix import QuantMatrix

_PROGRAMS = 528  # the number of programs that an H100 runs at once: four on each multiprocessor
_LEAST_STEPS = 4  # A split has at least this many steps, so that its loads overlap its arithmetic.
_SPLIT_ROWS = 64  # Up to this batch size, a row's sums have the same order whatever else is in the batch.
_SUMMED, _LOOKED_UP = 512, 16  # the elements that one program sums, and the tokens that one looks up


class Tile(NamedTuple):
    """The tile shape and launch options of a quantised matmul."""

    rows: int
    columns: int
    warps: int
    stages: int

    @classmethod
    def of(cls, rows: int, dtype: torch.dtype) -> "Tile":
        if dtype == torch.float32:  # Tensor cores do not multiply float32.
            return cls(16, 32, 4, 2)
        if rows > _SPLIT_ROWS:
            return cls(128, 128, 8, 2)
        return cls(max(16, triton.next_power_of_2(rows)), 128, 4, 3 if rows <= 32 else 2)

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


@triton.jit(do_not_specialize=["count"])
def _multiply_blocks(
    x: tl.tensor,
    matrix: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: int,
    outputs: int,
    width: int,
    steps: int,
    INPUTS: tl.constexpr,
    LEAD: tl.constexpr,
    CODING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Computes one tile over one split of `steps` steps. `out` is some columns of [splits, count, width]."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column, split = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(2)
    live, real = row < count, column < outputs
    end = tl.minimum((split + 1) * steps, tl.cdiv(LEAD + INPUTS, STEP))
    total = product(
        x + row * INPUTS, live, matrix, 0, split * steps, end, tl.minimum(column, outputs - 1), outputs,
        INPUTS, LEAD, CODING,
    )  # fmt: skip
    if bias is not None:
        once = column < tl.where(split == 0, outputs, 0)
        total += tl.load(bias + column, once, other=0.0).to(tl.float32)[:, None]
    where = ((split * count + row) * width)[None, :] + column[:, None]
    tl.store(out + where, total.to(out.dtype.element_ty), real[:, None] & live[None, :])


@triton.jit
def _sum_splits(
    partial: tl.tensor, out: tl.tensor, size: int, SPLITS: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    where = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    total = tl.zeros([CHUNK], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(partial + split * size + where, where < size, other=0.0)
    tl.store(out + where, total.to(out.dtype.element_ty), where < size)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["tokens"])
def _look_up(
    tokens: tl.tensor,
    matrix: tl.tensor,
    out: tl.tensor,
    count: int,
    outputs: int,
    INPUTS: tl.constexpr,
    LEAD: tl.constexpr,
    CODING: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, step = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    token, k = tl.load(tokens + row, row < count, other=0), step * STEP - LEAD + tl.arange(0, STEP)
    weights = dequantize(
        matrix, step, tl.minimum(tl.maximum(token, 0), outputs - 1), outputs, CODING, tl.float32
    )
    wanted = (row < count)[:, None] & ((k >= 0) & (k < INPUTS))[None, :]
    tl.store(out + row[:, None] * INPUTS + k[None, :], weights.to(out.dtype.element_ty), wanted)


@dataclass(slots=True)
class Section:
    """Consecutive outputs of a layer that have the same block type."""

    planes: Planes
    coding: QuantScheme
    lead: int
    start: int
    outputs: int


class TritonLinear(LinearLayer):
    """A quantised linear layer, which dequantises its weights inside the matmul kernel.

    A narrow matrix has too few tiles to keep a GPU's memory busy, so its inputs are split as well (split-K).
    A second kernel adds the splits in a fixed order.
    """

    def __init__(
        self,
        parts: Sequence[QuantMatrix],
        bias: torch.Tensor | None,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.outputs, self.inputs, self._dtype = 0, parts[0].inputs, dtype
        self.bias = None if bias is None else bias.to(device)
        self.sections: list[Section] = []
        for (type, lead), alike in groupby(parts, lambda part: (part.type, part.lead)):
            planes = Planes.of(list(alike), device)
            self.sections.append(
                Section(planes, QUANT_SCHEMES[type], lead, self.outputs, planes.low.shape[1])
            )
            self.outputs += self.sections[-1].outputs
        self.nbytes = sum(plane.nbytes for section in self.sections for plane in section.planes)
        self._steps = max(triton.cdiv(section.lead + self.inputs, STEP.value) for section in self.sections)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, self.inputs).contiguous()
        count, tile = len(rows), Tile.of(len(rows), x.dtype)
        steps = self._split_steps(tile) if count <= _SPLIT_ROWS else self._steps
        splits, out = triton.cdiv(self._steps, steps), x.new_empty(count, self.outputs)
        partial = out if splits == 1 else x.new_empty(splits * count, self.outputs, dtype=torch.float32)
        for each in self.sections if count else ():
            _multiply_blocks[triton.cdiv(count, tile.rows), triton.cdiv(each.outputs, tile.columns), splits](
                rows, tuple(each.planes), None if self.bias is None else self.bias[each.start :],
                partial[:, each.start :], count, each.outputs, self.outputs, steps,
                self.inputs, each.lead, each.coding, tile.rows, tile.columns,
                **tile.options,
            )  # fmt: skip
        if splits > 1 and count:
            _sum_splits[(triton.cdiv(out.numel(), _SUMMED),)](partial, out, out.numel(), splits, _SUMMED)
        return out.view(*x.shape[:-1], self.outputs)

    def table(self) -> EmbeddingTable | None:
        return TritonTable(self.sections[0], self.inputs, self._dtype) if len(self.sections) == 1 else None

    def _split_steps(self, tile: Tile) -> int:
        tiles = triton.cdiv(max(section.outputs for section in self.sections), tile.columns)
        return max(_LEAST_STEPS, -(-self._steps // max(1, _PROGRAMS // tiles)))


class TritonTable:
    """A quantised embedding table, which dequantises only the rows that are looked up."""

    def __init__(self, section: Section, inputs: int, dtype: torch.dtype) -> None:
        self.device, self.dtype = section.planes.low.device, dtype
        self._section, self._inputs = section, inputs

    def __getitem__(self, tokens: torch.Tensor) -> torch.Tensor:
        section, count = self._section, tokens.numel()
        out = torch.empty(*tokens.shape, self._inputs, dtype=self.dtype, device=self.device)
        _look_up[triton.cdiv(count, _LOOKED_UP), len(section.planes.low)](
            tokens.to(self.device).contiguous(), tuple(section.planes), out, count, section.outputs,
            self._inputs, section.lead, section.coding, _LOOKED_UP,
        )  # fmt: skip
        return out
