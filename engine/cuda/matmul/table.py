"""A quantised embedding table on a GPU."""

import torch
import triton
import triton.language as tl

from engine.cuda.choices import Kernel, KernelChoices
from engine.cuda.launch import await_inputs, launch
from engine.cuda.matmul.dequantize import STEP, dequantize
from engine.cuda.matmul.section import Section

_LOOKED_UP = 16  # the tokens that one program looks up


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
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row, step = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    token, k = tl.load(tokens + row, row < count, other=0), step * STEP - LEAD + tl.arange(0, STEP)
    weights = dequantize(
        matrix, step, tl.minimum(tl.maximum(token, 0), outputs - 1), outputs, CODING, tl.float32
    )
    wanted = (row < count)[:, None] & ((k >= 0) & (k < INPUTS))[None, :]
    tl.store(out + row[:, None] * INPUTS + k[None, :], weights.to(out.dtype.element_ty), wanted)


class TritonTable:
    """Dequantises only the rows that are looked up."""

    def __init__(self, section: Section, dtype: torch.dtype, choices: KernelChoices) -> None:
        self.section, self.dtype, self._choices = section, dtype, choices
        self.device = section.tensors[0].device

    def __getitem__(self, tokens: torch.Tensor) -> torch.Tensor:
        section, count, tokens = self.section, tokens.numel(), tokens.to(self.device).contiguous()
        if not self._choices.allows(Kernel.QUANTISED_MATMUL):
            return section.weights(tokens.flatten(), self.dtype).reshape(*tokens.shape, -1)
        out = torch.empty(*tokens.shape, section.inputs, dtype=self.dtype, device=self.device)
        launch(
            _look_up, (triton.cdiv(count, _LOOKED_UP), len(section.tensors[0])),
            tokens, section.operand, out, count, section.outputs,
            section.inputs, section.lead, section.coding, _LOOKED_UP,
        )  # fmt: skip
        return out
