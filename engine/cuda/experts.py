"""All of a mixture's experts in one Triton kernel, so that the host need not know which were chosen."""

import torch
import triton
import triton.language as tl

from engine.model.linear import LinearStack

_COLUMNS, _STEP = 64, 64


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
    STEP: tl.constexpr,
) -> None:
    """Some columns of one expert, for all of its choices. An expert with none reads no weights."""
    expert, column = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    own, end, real = expert.to(tl.int64) * OUTPUTS + column, tl.load(starts + expert + 1), column < OUTPUTS
    for first in range(tl.load(starts + expert), end, ROWS):
        place = first + tl.arange(0, ROWS)
        live = place < end
        choice = tl.load(order + place, live, other=0)
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, INPUTS, STEP):
            k = start + tl.arange(0, STEP)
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


class Choices:
    """Each row's experts, sorted by expert on the device."""

    def __init__(self, chosen: torch.Tensor, count: int) -> None:
        experts, self._order = chosen.flatten().sort()
        self._starts = torch.searchsorted(
            experts, torch.arange(count + 1, device=chosen.device), out_int32=True
        )

    def multiply(self, x: torch.Tensor, stack: LinearStack) -> torch.Tensor:
        """[choices, outputs], from a row for each token or for each choice."""
        (count, outputs, inputs), choices = stack.weights.shape, len(self._order)
        out = x.new_empty(choices, outputs)
        _multiply_experts[triton.cdiv(outputs, _COLUMNS), count](
            x.contiguous(), stack.weights, out if stack.biases is None else stack.biases, out,
            self._order, self._starts, inputs, outputs, choices // len(x), stack.biases is not None,
            16 if choices <= 16 * count else 64, _COLUMNS, _STEP,
        )  # fmt: skip
        return out
