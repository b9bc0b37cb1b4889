"""Quantises a layer's inputs to FP8, for a GPU that multiplies in FP8. No scale spans two rows.

A quantised row has its bytes in the order of the weights' bytes in `Planes`, and then a float32 scale for
each step.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from engine.cuda.launch import await_inputs, launch
from engine.cuda.matmul import repacking

_STEP, _LARGEST, _LEAST = tl.constexpr(repacking.STEP), tl.constexpr(448.0), tl.constexpr(1e-10)
_STEPS_AT_ONCE = 8  # of one program, if each step has its own scale
_ADA = (8, 9)


def multiplies_in_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= _ADA


@triton.jit
def row_stride(x: tl.tensor, inputs: int, LEAD: tl.constexpr) -> tl.tensor:
    """The elements of `x` from one row to the next. Scales are padded to 16 bytes."""
    stride = inputs
    if x.dtype.element_ty == tl.uint8:
        steps = (LEAD + inputs + _STEP - 1) // _STEP
        stride = steps * _STEP + (steps + 3) // 4 * 16
    return stride


@triton.jit
def _quantise_rows(
    x: tl.tensor,
    out: tl.tensor,
    inputs: int,
    LEAD: tl.constexpr,
    STEPS: tl.constexpr,
    BY_ROW: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row, steps = tl.program_id(0).to(tl.int64), (LEAD + inputs + _STEP - 1) // _STEP
    step, byte = tl.program_id(1) * STEPS + tl.arange(0, STEPS)[:, None], tl.arange(0, _STEP)[None, :]
    k = step * _STEP - LEAD + byte % 2 * (_STEP // 2) + byte // 4 * 2 + byte // 2 % 2
    values = tl.load(x + row * inputs + k, (k >= 0) & (k < inputs), other=0.0).to(tl.float32)
    top = tl.max(tl.abs(values), 1)[:, None]
    if BY_ROW:
        top = tl.maximum(top, tl.max(top))
    scale, own = tl.maximum(top, _LEAST) * (1 / _LARGEST), out + row * row_stride(out, inputs, LEAD)
    numbers = tl.clamp(tl.div_rn(values, scale), -_LARGEST, _LARGEST, tl.PropagateNan.ALL).to(tl.float8e4nv)
    tl.store(own + step * _STEP + byte, numbers.to(tl.uint8, bitcast=True), step < steps)
    tl.store((own + steps * _STEP).to(tl.pointer_type(tl.float32)) + step, scale, step < steps)


def quantise_rows(x: torch.Tensor, lead: int, scaling: str) -> torch.Tensor:
    """Takes contiguous rows. `scaling` is "token" for one scale a row, or "group" for one a step."""
    steps, by_row = triton.cdiv(lead + x.shape[1], repacking.STEP), scaling == "token"
    out = x.new_empty(len(x), steps * repacking.STEP + triton.cdiv(steps, 4) * 16, dtype=torch.uint8)
    together = triton.next_power_of_2(steps) if by_row else _STEPS_AT_ONCE
    launch(
        _quantise_rows, (len(x), triton.cdiv(steps, together)), x, out, x.shape[1], lead, together, by_row,
        num_warps=8 if together > 32 else 4,
    )  # fmt: skip
    return out


def rounded_rows(x: torch.Tensor, lead: int, scaling: str) -> torch.Tensor:
    """The definition: the numbers that `quantise_rows` stands for, in the dtype and shape of `x`."""
    padded = F.pad(x.float(), (lead, -(lead + x.shape[1]) % repacking.STEP))
    groups = padded[:, None] if scaling == "token" else padded.unflatten(1, (-1, repacking.STEP))
    scales = groups.abs().amax(2, keepdim=True).clamp_min(_LEAST.value) * (1 / _LARGEST.value)
    numbers = (groups / scales).clamp(-_LARGEST.value, _LARGEST.value).to(torch.float8_e4m3fn)
    rounded: torch.Tensor = (numbers.float() * scales).flatten(1)
    return rounded[:, lead : lead + x.shape[1]].to(x.dtype)
