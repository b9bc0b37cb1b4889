"""Fused MoE: one Triton kernel runs all of a layer's experts, so the host never waits for the routing."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import triton
import triton.language as tl

from engine.cuda.dequantize import STEP, product
from engine.cuda.quantised import Section, Tile, TritonLinear
from engine.cuda.repacking import Planes
from engine.errors import ConfigError
from engine.nn.linear import LinearLayer

_COLUMNS, _CHUNK = 64, 64


@triton.jit
def _multiply_experts(
    x: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SHARING: tl.constexpr,
    BIASED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Computes a tile of one expert's outputs for all its tokens. An expert with no tokens reads nothing."""
    expert, column = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    own, end, real = expert.to(tl.int64) * OUTPUTS + column, tl.load(starts + expert + 1), column < OUTPUTS
    for first in range(tl.load(starts + expert), end, ROWS):
        place = first + tl.arange(0, ROWS)
        live = place < end
        choice = tl.load(order + place, live, other=0)
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, INPUTS, CHUNK):
            k = start + tl.arange(0, CHUNK)
            within = (k < INPUTS)[None, :]
            a = tl.load(
                x + (choice // SHARING * INPUTS)[:, None] + k[None, :], live[:, None] & within, other=0.0
            )
            b = tl.load(weights + (own * INPUTS)[:, None] + k[None, :], real[:, None] & within, other=0.0)
            total += tl.dot(a, tl.trans(b), input_precision="ieee")
        if BIASED:
            total += tl.load(biases + own, real, other=0.0).to(tl.float32)[None, :]
        where = (choice * OUTPUTS)[:, None] + column[None, :]
        tl.store(out + where, total.to(out.dtype.element_ty), live[:, None] & real[None, :])


@triton.jit
def _multiply_expert_blocks(
    x: tl.tensor,
    matrix: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    outputs: int,
    width: int,
    steps: int,
    INPUTS: tl.constexpr,
    LEAD: tl.constexpr,
    CODING: tl.constexpr,
    SHARING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The same for quantised experts of `steps` steps each. `out` and `biases` have row stride `width`."""
    expert, column = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    end, real = tl.load(starts + expert + 1), column < outputs
    for first in range(tl.load(starts + expert), end, ROWS):
        place = first + tl.arange(0, ROWS)
        live = place < end
        choice = tl.load(order + place, live, other=0)
        total = product(
            x + choice // SHARING * INPUTS, live, matrix, expert * steps, 0, tl.cdiv(LEAD + INPUTS, STEP),
            tl.minimum(column, outputs - 1), outputs, INPUTS, LEAD, CODING,
        )  # fmt: skip
        if biases is not None:
            total += tl.load(biases + expert * width + column, real, other=0.0).to(tl.float32)[:, None]
        where = (choice * width)[None, :] + column[:, None]
        tl.store(out + where, total.to(out.dtype.element_ty), real[:, None] & live[None, :])


class LinearStack:
    """One projection of every expert, stacked. Each expert's own layer is repointed into the stack."""

    def __init__(self, layers: Sequence[LinearLayer]) -> None:
        self.count, self.outputs, self.inputs = len(layers), layers[0].outputs, layers[0].inputs
        biases = [layer.bias for layer in layers if layer.bias is not None]
        self.biases = torch.stack(biases) if biases else None
        self.weights: torch.Tensor | None = None
        self.sections: list[Section] = []  # for quantised experts, whose steps are concatenated
        sections = [layer.sections if isinstance(layer, TritonLinear) else [] for layer in layers]
        if len({tuple((each.coding, each.start) for each in own) for own in sections}) > 1:
            raise ConfigError("On a GPU, all experts of a layer must be quantised in the same way.")
        if sections[0]:
            self.sections = [_joined(alike) for alike in zip(*sections, strict=True)]
        else:
            self.weights = torch.stack([layer.weight for layer in layers])
            for layer, weight in zip(layers, self.weights, strict=True):
                layer.weight = weight


def stack_experts(experts: Sequence[tuple[LinearLayer, LinearLayer]]) -> list[LinearStack]:
    """Returns one stack of the experts' up projections, and one of their down projections."""
    return [LinearStack(projections) for projections in zip(*experts, strict=True)]


def _joined(sections: Sequence[Section]) -> Section:
    stacked = [torch.stack(alike) for alike in zip(*(each.planes for each in sections), strict=True)]
    for index, section in enumerate(sections):
        section.planes = Planes(*(plane[index] for plane in stacked))
    return replace(sections[0], planes=Planes(*(plane.flatten(0, 1) for plane in stacked)))


class ExpertRouting:
    """The (token, expert) pairs that the routing chose, sorted by expert on the device."""

    def __init__(self, chosen: torch.Tensor, count: int) -> None:
        experts, self._order = chosen.flatten().sort()
        self._starts = torch.searchsorted(
            experts, torch.arange(count + 1, device=chosen.device), out_int32=True
        )

    def multiply(self, x: torch.Tensor, stack: LinearStack) -> torch.Tensor:
        """Returns [pairs, outputs]. `x` has either a row for each token or a row for each pair."""
        count, outputs, inputs, biases = stack.count, stack.outputs, stack.inputs, stack.biases
        x, choices = x.contiguous(), len(self._order)
        out, rows = x.new_empty(choices, outputs), 16 if choices <= 16 * count else 64
        if stack.weights is not None:
            _multiply_experts[triton.cdiv(outputs, _COLUMNS), count](
                x, stack.weights, out if biases is None else biases, out, self._order, self._starts,
                inputs, outputs, choices // len(x), biases is not None, rows, _COLUMNS, _CHUNK,
            )  # fmt: skip
        tile = Tile.of(rows, x.dtype)
        # An expert's inputs are not split, so a few rows need narrow tiles to make enough programs.
        columns = min(tile.columns, _COLUMNS) if rows == 16 else tile.columns
        for each in stack.sections:
            _multiply_expert_blocks[triton.cdiv(each.outputs, columns), count](
                x, tuple(each.planes), None if biases is None else biases[:, each.start :],
                out[:, each.start :], self._order, self._starts,
                each.outputs, outputs, len(each.planes.low) // count,
                inputs, each.lead, each.coding, choices // len(x), tile.rows, columns, **tile.options,
            )  # fmt: skip
        return out
