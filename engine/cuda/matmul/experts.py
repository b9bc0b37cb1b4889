"""Fused MoE: one Triton kernel runs all of a layer's experts, so the host never waits for the routing."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import triton
import triton.language as tl

from engine.cuda.launch import await_inputs, launch
from engine.cuda.matmul.activations import row_stride
from engine.cuda.matmul.linear import TritonLinear
from engine.cuda.matmul.product import product, store_tile, tile_columns
from engine.cuda.matmul.repacking import Planes
from engine.cuda.matmul.section import Section, tiles_of
from engine.cuda.routing import FEW_PAIRS, ExpertPairs
from engine.cuda.tiles import Tile
from engine.errors import ConfigError
from engine.model.kinds import Mlp


@triton.jit(do_not_specialize=["sharing", "experts"])
def _multiply_experts(
    x: tl.tensor,
    matrix: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    chosen: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    outputs: int,
    inputs: int,
    stored: int,
    width: int,
    bias_width: int,
    stride: int,
    sharing: int,
    experts: int,
    limit: float,
    ACTIVATION: tl.constexpr,
    LEAD: tl.constexpr,
    CODING: tl.constexpr,
    EVEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Computes a tile of one expert's outputs for all its rows. An expert with no rows reads no weights.

    An expert's matrix is `stride` rows or steps after the last, and `sharing` pairs share a row of `x`.
    Without an `order` there is a program for each pair, and an expert's first pair stands for all of them.
    """
    await_inputs(PDL)
    column = tile_columns(tl.program_id(0), outputs, COLUMNS, ACTIVATION)
    if order is None:
        each, expert = tl.arange(0, FEW_PAIRS), tl.load(chosen + tl.program_id(1))
        is_own = tl.load(chosen + each, each < tl.num_programs(1), other=-1) == expert
        places = tl.where(is_own, tl.cumsum(is_own.to(tl.int32), 0) - 1, -1)
        is_first = (tl.min(tl.where(is_own, each, FEW_PAIRS), 0) == tl.program_id(1)) & (expert < experts)
        start, end = 0, tl.where(is_first, tl.max(places, 0) + 1, 0)
    else:
        expert = tl.program_id(1)
        start, end = tl.load(starts + expert), tl.load(starts + expert + 1)
    steps = (LEAD + inputs + DEPTH - 1) // DEPTH
    for first in range(start, end, ROWS):
        place = first + tl.arange(0, ROWS)
        live = place < end
        if order is None:
            pair = tl.max(tl.where(places[None, :] == place[:, None], each[None, :], 0), 1)
        else:
            pair = tl.load(order + place, live, other=0)
        total = product(
            x + (pair // sharing).to(tl.int64) * row_stride(x, inputs, LEAD), live, matrix, expert * stride,
            0, steps, column, outputs, inputs, LEAD, CODING, DEPTH, EVEN,
        )  # fmt: skip
        if biases is not None:
            total += tl.load(biases + expert * bias_width + column).to(tl.float32)[:, None]
        store_tile(total, out + pair.to(tl.int64) * width, live, tl.program_id(0), stored, limit, ACTIVATION)


class LinearStack:
    """One projection of every expert, stacked. Each expert's own layer is repointed into the stack."""

    def __init__(self, layers: Sequence[TritonLinear]) -> None:
        if len({tuple((each.coding, each.start) for each in layer.sections) for layer in layers}) > 1:
            raise ConfigError("On a GPU, all experts of a layer must be quantised in the same way.")
        self.count, self.outputs, self.inputs = len(layers), layers[0].outputs, layers[0].inputs
        biases = [layer.bias for layer in layers if layer.bias is not None]
        self.biases = torch.stack(biases) if biases else None
        self.sections = [_joined(alike) for alike in zip(*(layer.sections for layer in layers), strict=True)]
        self.can_gate = len(self.sections) == 1

    def multiply(self, x: torch.Tensor, pairs: ExpertPairs, gate: Mlp | None = None) -> torch.Tensor:
        """Returns [pairs, outputs], or its gated activation. `x` has a row per token or per pair."""
        assert gate is None or self.can_gate
        x, count, halves = x.contiguous(), len(pairs.chosen), 2 if gate else 1
        out, tile = x.new_empty(count, self.outputs // halves), self._tile(count, x.dtype)
        programs = count if pairs.order is None else self.count
        for each in self.sections:
            launch(
                _multiply_experts, (triton.cdiv(each.outputs, tile.columns), programs),
                each.input_of(x), each.operand, None if self.biases is None else self.biases[:, each.start :],
                out[:, each.start :], *pairs,
                each.outputs, self.inputs, each.outputs // halves, out.shape[1], self.outputs,
                len(each.tensors[0]) // self.count, count // len(x), self.count,
                float(gate.limit if gate else 0), gate.activation if gate else None, **each.constants(tile),
            )  # fmt: skip
        return out

    def _tile(self, pairs: int, dtype: torch.dtype) -> Tile:
        rows = 16 if pairs <= 16 * self.count else 64 if pairs <= 32 * self.count else 512
        return tiles_of(self.sections, rows, dtype)[0]


def _joined(sections: Sequence[Section]) -> Section:
    def matrix(tensors: Sequence[torch.Tensor]) -> torch.Tensor | Planes:
        return Planes(*tensors) if sections[0].coding else tensors[0]

    stacked = [torch.stack(alike) for alike in zip(*(each.tensors for each in sections), strict=True)]
    for index, section in enumerate(sections):
        section.matrix = matrix([tensor[index] for tensor in stacked])
    return replace(sections[0], matrix=matrix([tensor.flatten(0, 1) for tensor in stacked]))
