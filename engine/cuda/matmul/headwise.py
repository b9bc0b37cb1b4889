"""A product with another matrix for each attention head, as latent attention has on either side."""

import torch
import triton
import triton.language as tl

from engine.cuda.choices import Kernel, KernelChoices
from engine.cuda.launch import await_inputs, launch
from engine.cuda.matmul.product import product, store_tile, tile_columns
from engine.cuda.tiles import tiles_for
from engine.nn.linear import HeadwiseLinear


@triton.jit(do_not_specialize=["count"])
def _multiply_heads(
    x: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    count: int,
    outputs: int,
    inputs: int,
    EVEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row, tile, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1), tl.program_id(2)
    own, column = row.to(tl.int64) * tl.num_programs(2) + head, tile_columns(tile, outputs, COLUMNS, None)
    total = product(
        x + own * inputs, row < count, matrices, head * outputs, 0, (inputs + DEPTH - 1) // DEPTH,
        column, outputs, inputs, 0, None, DEPTH, EVEN,
    )  # fmt: skip
    store_tile(total, out + own * outputs, row < count, tile, outputs, 0.0, None)


class TritonHeadwise(HeadwiseLinear):
    def __init__(self, weights: torch.Tensor, choices: KernelChoices) -> None:
        super().__init__(weights)
        self._choices = choices

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if not self._choices.allows(Kernel.MATMUL):
            return super().__call__(x)
        (heads, outputs, inputs), count = self.weights.shape, len(x)
        out = x.new_empty(count, heads, outputs)
        tile = tiles_for(min(count, 64), x.dtype, x.element_size())[0]
        launch(
            _multiply_heads, (triton.cdiv(count, tile.rows), triton.cdiv(outputs, tile.columns), heads),
            x.contiguous(), self.weights, out, count, outputs, inputs, inputs % tile.depth == 0,
            tile.rows, tile.columns, tile.depth, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        return out
