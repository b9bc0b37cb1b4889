"""The small kernels between the matmuls: add and norm, gated activations, and sums in a fixed order."""

import torch
import triton
import triton.language as tl

from engine.cuda.launch import await_inputs, launch
from engine.model.kinds import BlockConvolution, Mlp
from engine.nn.layers.mlp import CLAMPED_SLOPE
from engine.nn.norm import Norm

_CHUNK = 1024  # the elements that one program handles, unless one row has more
_CLAMPED_SLOPE = tl.constexpr(CLAMPED_SLOPE)


@triton.jit(do_not_specialize=["rows"])
def _add_and_norm(
    residual: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    rows: int,
    epsilon: float,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The tile depends on the width alone, and so does the order of a row's sum."""
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.arange(0, PADDED_WIDTH)[None, :]
    real, where = (row < rows) & (col < WIDTH), row * WIDTH + col
    x = tl.load(residual + where, real, other=0.0).to(tl.float32)
    if weight is not None:
        scale = tl.load(weight + col, col < WIDTH, other=0.0)
    if delta is not None:
        x += tl.load(delta + where, real, other=0.0).to(tl.float32)
        tl.store(total + where, x.to(total.dtype.element_ty), real)
    if bias is not None:
        x = tl.where(real, x - (tl.sum(x, 1) / WIDTH)[:, None], 0.0)
    y = x * tl.rsqrt(tl.sum(x * x, 1) / WIDTH + epsilon)[:, None]
    if weight is not None:
        y *= scale
    if bias is not None:
        y += tl.load(bias + col, col < WIDTH, other=0.0)
    tl.store(normed + where, y.to(normed.dtype.element_ty), real)


def add_and_norm(
    residual: torch.Tensor, delta: torch.Tensor | None, norm: Norm
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the new residual, which is the old one plus `delta`, and its norm."""
    residual, (rows, width) = residual.contiguous(), residual.shape
    total, normed = residual if delta is None else torch.empty_like(residual), torch.empty_like(residual)
    padded = triton.next_power_of_2(width)
    together = max(1, _CHUNK // padded)
    launch(
        _add_and_norm, (triton.cdiv(rows, together),),
        residual, None if delta is None else delta.contiguous(), norm.weight, norm.bias, total, normed,
        rows, norm.epsilon, width, padded, together, num_warps=8 if padded >= 4096 else 4,
    )  # fmt: skip
    return total, normed


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, limit: float, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Returns the activation of `gate` times `up`, in float32."""
    logit = gate
    if ACTIVATION == "gelu_tanh":
        logit = 1.59576912 * (gate + 0.044715 * gate * gate * gate)
    elif ACTIVATION == "clamped":
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1
        logit = _CLAMPED_SLOPE * gate
    return gate / (1 + tl.exp(-logit)) * up


@triton.jit(do_not_specialize=["rows"])
def _gate(
    both: tl.tensor,
    out: tl.tensor,
    rows: int,
    limit: float,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    each = tl.program_id(0).to(tl.int64) * CHUNK + tl.arange(0, CHUNK)
    real, source = each // WIDTH < rows, both + each + each // WIDTH * WIDTH
    gate, up = tl.load(source, real, other=0.0), tl.load(source + WIDTH, real, other=0.0)
    result = gated(gate.to(tl.float32), up.to(tl.float32), limit, ACTIVATION)
    tl.store(out + each, result.to(out.dtype.element_ty), real)


def gate(both: torch.Tensor, spec: Mlp) -> torch.Tensor:
    """Returns the activation of each row's first half, times the row's second half."""
    out = both.new_empty(len(both), both.shape[1] // 2)
    launch(
        _gate, (triton.cdiv(out.numel(), _CHUNK),),
        both, out, len(out), float(spec.limit), out.shape[1], _CHUNK, spec.activation,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _times_sigmoid(
    x: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    each = tl.program_id(0).to(tl.int64) * CHUNK + tl.arange(0, CHUNK)
    real = each // WIDTH < rows
    gate = tl.load(gates + each // WIDTH * ROW_STRIDE + each % WIDTH * COLUMN_STRIDE, real, other=0.0)
    result = tl.load(x + each, real, other=0.0).to(tl.float32) / (1 + tl.exp(-gate.to(tl.float32)))
    tl.store(out + each, result.to(out.dtype.element_ty), real)


def times_sigmoid(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    x, out, strides = x.contiguous(), x.new_empty(x.shape), (gate.stride(0), int(gate.shape[1] > 1))
    launch(_times_sigmoid, (triton.cdiv(x.numel(), _CHUNK),), x, gate, out, *x.shape, *strides, _CHUNK)
    return out


@triton.jit(do_not_specialize=["rows"])
def _convolve_blocks(
    x: tl.tensor,
    changes: tl.tensor,
    kernel: tl.tensor,
    out: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    each = tl.program_id(0).to(tl.int64) * CHUNK + tl.arange(0, CHUNK)
    row, col, total = each // WIDTH, each % WIDTH, tl.zeros([CHUNK], tl.float32)
    for tap in tl.static_range(TAPS):
        change = tl.load(changes + row * STRIDE + (tap * WIDTH + col) // GROUP, row < rows, other=0.0)
        earlier = tl.load(x + each - tap * WIDTH, (row < rows) & (row % BLOCK_SIZE >= tap), other=0.0)
        total += (tl.load(kernel + tap * WIDTH + col) + change.to(tl.float32)) * earlier.to(tl.float32)
    tl.store(out + each, total.to(out.dtype.element_ty), row < rows)


def convolve_blocks(
    x: torch.Tensor, changes: torch.Tensor, kernel: torch.Tensor, spec: BlockConvolution
) -> torch.Tensor:
    """As `BlockConvolutionLayer.convolve`, with one side's changes and kernel."""
    x, out = x.contiguous(), x.new_empty(x.shape)
    launch(
        _convolve_blocks, (triton.cdiv(x.numel(), _CHUNK),),
        x, changes, kernel, out, *x.shape, changes.stride(0), spec.taps, spec.group, spec.block_size, _CHUNK,
    )  # fmt: skip
    return out


@triton.jit
def _sum_parts(
    parts: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    size: int,
    width: int,
    PARTS: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    each = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    total, source = tl.full([CHUNK], 0, tl.float32), parts + each
    for _ in tl.static_range(PARTS):
        total += tl.load(source, each < size, other=0.0).to(tl.float32)
        source += size
    if bias is not None:
        total += tl.load(bias + each % width).to(tl.float32)
    tl.store(out + each, total.to(out.dtype.element_ty), each < size)


def sum_parts(parts: torch.Tensor, out: torch.Tensor, bias: torch.Tensor | None = None) -> None:
    """Adds contiguous [parts, *out.shape] in their order, in float32, and then the bias."""
    size, chunk = out.numel(), 512
    launch(_sum_parts, (triton.cdiv(size, chunk),), parts, bias, out, size, out.shape[-1], len(parts), chunk)
