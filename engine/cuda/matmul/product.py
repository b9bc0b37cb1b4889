"""The parts of a matmul kernel that layers and experts share: a tile's sum, and how the tile is stored."""

import triton
import triton.language as tl

from engine.cuda.matmul.dequantize import dequantize
from engine.cuda.pointwise import gated


@triton.jit
def tile_columns(tile: tl.tensor, outputs: int, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Returns the matrix's rows that a tile multiplies. Past the matrix's end, the last row is repeated.

    With an activation, eight gates alternate with their eight up projections, since a thread of a tensor
    core holds results that are eight apart.
    """
    own = tile * COLUMNS + tl.arange(0, COLUMNS)
    if ACTIVATION is None:
        column = tl.minimum(own, outputs - 1)
    else:
        column = tl.minimum(own // 16 * 8 + own % 8, outputs // 2 - 1) + own // 8 % 2 * (outputs // 2)
    return column


@triton.jit
def _fp8_step(
    total: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    matrix: tl.tensor,
    origin: tl.tensor,
    step: tl.tensor,
    column: tl.tensor,
    outputs: int,
    inputs: int,
    LEAD: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Adds one step's scaled sum to `total`, in float32. The rows come from `quantise_rows`."""
    numbers, _, scales, _ = matrix
    byte, own = tl.arange(0, DEPTH)[None, :], tl.cast(origin + step, tl.int64) * outputs + column
    weights = tl.load(numbers.to(tl.pointer_type(tl.float8e4nv)) + own[:, None] * DEPTH + byte)
    # Bytes that became FP8 only after their load would pass through registers to reach the tensor cores.
    numbers_of_rows = rows.to(tl.pointer_type(tl.float8e4nv))
    x = tl.load(numbers_of_rows[:, None] + step * DEPTH + byte, live[:, None], other=0.0)
    row_scales = (rows + (LEAD + inputs + DEPTH - 1) // DEPTH * DEPTH).to(tl.pointer_type(tl.float32))
    scale = tl.load(scales + own).to(tl.float32, bitcast=True)[:, None]
    row_scale = tl.load(row_scales + step, live, other=0.0)[None, :]
    return tl.fma(tl.dot(weights, tl.trans(x)) * scale, row_scale, total)


@triton.jit
def product(
    rows: tl.tensor,
    live: tl.tensor,
    matrix: tl.tensor,
    origin: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    column: tl.tensor,
    outputs: int,
    inputs: int,
    LEAD: tl.constexpr,
    CODING: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """Returns [columns, rows], summed in order over the steps [first, end).

    `rows` holds pointers to the input rows. The matrix begins at row `origin`, or at step `origin` if it is
    quantised. The weights are the left operand, because tensor cores take that operand from registers and in
    the taller tile. `EVEN` says that the inputs fill all steps.
    """
    total = tl.full([column.shape[0], rows.shape[0]], 0, tl.float32)
    if CODING is None:
        own = matrix + (origin + column).to(tl.int64)[:, None] * inputs
    for step in range(first, end):
        if rows.dtype.element_ty == tl.uint8:
            total = _fp8_step(total, rows, live, matrix, origin, step, column, outputs, inputs, LEAD, DEPTH)
        else:
            k = (step * DEPTH - LEAD + tl.arange(0, DEPTH))[None, :]
            within = (k >= 0) & (k < inputs)
            x = tl.load(rows[:, None] + k, live[:, None] if EVEN else live[:, None] & within, other=0.0)
            if CODING is not None:
                weights = dequantize(matrix, origin + step, column, outputs, CODING, x.dtype)
            elif EVEN:
                weights = tl.load(own + k)
            else:
                weights = tl.load(own + k, within, other=0.0)
            # Three TF32 products on the tensor cores are about as precise as one in float32.
            PRECISION: tl.constexpr = "tf32x3" if CODING is None and weights.dtype == tl.float32 else "ieee"
            total = tl.dot(weights, tl.trans(x.to(weights.dtype)), total, input_precision=PRECISION)
    return total


@triton.jit
def store_tile(
    total: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    tile: tl.tensor,
    outputs: int,
    limit: float,
    ACTIVATION: tl.constexpr,
) -> None:
    """Stores [columns, rows], or its gated activation. `rows` holds pointers to the output rows."""
    if ACTIVATION is not None:
        both = tl.reshape(total, [total.shape[0] // 16, 2, 8, total.shape[1]])
        gate, up = tl.split(tl.permute(both, 0, 2, 3, 1))
        total = tl.reshape(gated(gate, up, limit, ACTIVATION), [total.shape[0] // 2, total.shape[1]])
    column = (tile * total.shape[0] + tl.arange(0, total.shape[0]))[:, None]
    tl.store(rows[None, :] + column, total.to(rows.dtype.element_ty), (column < outputs) & live[None, :])
