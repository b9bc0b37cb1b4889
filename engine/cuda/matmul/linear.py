"""Linear layers on a GPU. Weights stay quantised in memory. Only FP8 weights may take quantised inputs.

Every output is summed in the order of the inputs. A narrow matrix has too few tiles to keep a GPU's memory
busy, so its inputs are split (split-K) at places that its shape alone fixes. For a few rows each split has
its own program and a second kernel adds the splits. For many rows one program adds them, in the same order.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from engine.cuda.choices import Kernel, KernelChoices
from engine.cuda.launch import await_inputs, launch
from engine.cuda.matmul.activations import row_stride
from engine.cuda.matmul.product import product, store_tile, tile_columns
from engine.cuda.matmul.section import Section, tiles_of
from engine.cuda.matmul.table import TritonTable
from engine.cuda.pointwise import sum_parts
from engine.cuda.tiles import Tile, row_class
from engine.model.kinds import Mlp
from engine.nn.linear import EmbeddingTable, LinearLayer

_FEW_ROWS = 256
_SPLIT_UNIT = 256  # inputs, which every tile's depth divides
_BAND = 8  # Programs that run together share this many tiles of rows, which then stay in the L2 cache.
_EXPANDED_AT_ONCE = 1 << 24  # weights, in the torch definition


@triton.jit
def _prefetch(
    matrix: tl.tensor,
    column: tl.tensor,
    first: tl.tensor,
    all_steps: tl.tensor,
    outputs: int,
    inputs: int,
    CODING: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Asks the L2 cache for a tile's first weights, which wait for no kernel. Asking for more is slower."""
    if CODING is None:
        line = first * DEPTH + tl.arange(0, 4) * (1024 // matrix.dtype.element_ty.primitive_bitwidth)
        address = matrix + column.to(tl.int64)[:, None] * inputs + tl.minimum(line, inputs - 1)[None, :]
    else:
        step = tl.minimum(first + tl.arange(0, 2), all_steps - 1).to(tl.int64)
        address = matrix[0] + (step[None, :] * outputs + column[:, None]) * (4 * CODING.low_bits)
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [address.to(tl.int64)], tl.int32, False, 1
    )


@triton.jit(do_not_specialize=["count", "steps", "across"])
def _multiply(
    x: tl.tensor,
    matrix: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: int,
    outputs: int,
    inputs: int,
    stored: int,
    width: int,
    steps: int,
    across: int,
    limit: float,
    ACTIVATION: tl.constexpr,
    ADDS_SPLITS: tl.constexpr,
    LEAD: tl.constexpr,
    CODING: tl.constexpr,
    EVEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Computes one tile. A split has `steps` steps. `out` is `stored` columns of [across, count, width]."""
    split, band = tl.program_id(2) % across, tl.program_id(2) // across
    top, all_steps = (
        (band * tl.num_programs(0) + tl.program_id(0)) * ROWS,
        (LEAD + inputs + DEPTH - 1) // DEPTH,
    )
    column = tile_columns(tl.program_id(1), outputs, COLUMNS, ACTIVATION)
    if PDL and ROWS <= 64:
        _prefetch(matrix, column, split * steps, all_steps, outputs, inputs, CODING, DEPTH)
    await_inputs(PDL)
    if top < count:
        row = top + tl.arange(0, ROWS)
        live, rows = row < count, x + row.to(tl.int64) * row_stride(x, inputs, LEAD)
        if ADDS_SPLITS:
            total = tl.full([COLUMNS, ROWS], 0, tl.float32)
            for first in range(0, all_steps, steps):
                end = tl.minimum(first + steps, all_steps)
                total += product(
                    rows, live, matrix, 0, first, end, column, outputs, inputs, LEAD, CODING, DEPTH, EVEN
                )
        else:
            first, end = split * steps, tl.minimum((split + 1) * steps, all_steps)
            total = product(
                rows, live, matrix, 0, first, end, column, outputs, inputs, LEAD, CODING, DEPTH, EVEN
            )
        if bias is not None:
            total += tl.load(bias + column).to(tl.float32)[:, None]
        results = out + (split * count + row).to(tl.int64) * width
        store_tile(total, results, live, tl.program_id(1), stored, limit, ACTIVATION)


class TritonLinear(LinearLayer):
    """A linear layer whose result for a row has the same bits whatever the other rows are."""

    def __init__(
        self,
        sections: Sequence[Section],
        bias: torch.Tensor | None,
        dtype: torch.dtype,
        choices: KernelChoices,
    ) -> None:
        self.sections, self.dtype, self.choices = list(sections), dtype, choices
        self.outputs, self.inputs = sum(each.outputs for each in sections), sections[0].inputs
        self.device, self.quantised = sections[0].tensors[0].device, sections[0].coding is not None
        self.bias = None if bias is None else bias.to(self.device)
        self.nbytes = sum(tensor.nbytes for each in sections for tensor in each.tensors)
        self.kernel = Kernel.QUANTISED_MATMUL if self.quantised else Kernel.MATMUL
        shapes = [
            (each.outputs, each.inputs, each.lead, each.activations, *(each.coding or ()))
            for each in sections
        ]
        self.signature = f"{dtype} {shapes} {bias is not None}"  # Layers that share this share their tiles.
        self._split_inputs, self._splits = _split(sections)
        # Whether the kernel can apply a gated activation, which needs whole sums of both halves in one tile.
        self.can_gate = len(sections) == 1 and self._splits == 1

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self.multiply(x.reshape(-1, self.inputs)).view(*x.shape[:-1], self.outputs)

    def multiply(
        self,
        x: torch.Tensor,
        dtype: torch.dtype | None = None,
        gate: Mlp | None = None,
        tile: Tile | None = None,
    ) -> torch.Tensor:
        """Returns [rows, outputs] in `dtype`. With `gate`, it returns their gated activation."""
        assert gate is None or (self.can_gate and self.choices.allows(self.kernel))
        if not self.choices.allows(self.kernel):
            return self.in_torch(x).to(dtype or x.dtype)
        x, count, halves = x.contiguous(), len(x), 2 if gate else 1
        out = x.new_empty(count, self.outputs // halves, dtype=dtype)
        if not count:
            return out
        tile = tile or self.choices.tiles.get((self.signature, row_class(count))) or self.tiles(count)[0]
        across, row_tiles = self._splits if count <= _FEW_ROWS else 1, triton.cdiv(count, tile.rows)
        parts = out if across == 1 else x.new_empty(across, *out.shape, dtype=torch.float32)
        band, bias = min(_BAND, row_tiles), self.bias if across == 1 else None
        grid_depth = triton.cdiv(row_tiles, band) * across
        for each in self.sections:
            launch(
                _multiply, (band, triton.cdiv(each.outputs, tile.columns), grid_depth),
                each.input_of(x), each.operand, None if bias is None else bias[each.start :],
                parts[..., each.start :] if each.start else parts,
                count, each.outputs, self.inputs, each.outputs // halves, out.shape[1],
                self._split_inputs // tile.depth, across, float(gate.limit if gate else 0),
                gate.activation if gate else None, self._splits > across, **each.constants(tile),
            )  # fmt: skip
        if across > 1:
            sum_parts(parts, out, self.bias)
        return out

    def tiles(self, rows: int) -> list[Tile]:
        """The tiles that may multiply this many rows, the default first."""
        return tiles_of(self.sections, rows, self.dtype)

    def in_torch(self, x: torch.Tensor) -> torch.Tensor:
        """The definition, in the dtype of `x`. It expands a few outputs' weights at a time."""
        size = max(1, _EXPANDED_AT_ONCE // self.inputs)
        products = [
            F.linear(each.rounded(x), each.weights(slice(first, first + size), x.dtype))
            for each in self.sections
            for first in range(0, each.outputs, size)
        ]
        result = torch.cat(products, dim=1)
        return result if self.bias is None else result + self.bias.to(x.dtype)

    def table(self) -> EmbeddingTable | None:
        if len(self.sections) > 1:
            return None
        (section,) = self.sections
        return TritonTable(section, self.dtype, self.choices) if self.quantised else section.tensors[0]


def _split(sections: Sequence[Section]) -> tuple[int, int]:
    """Returns the inputs in one split, and the number of splits."""
    units = max(triton.cdiv(each.lead + each.inputs, _SPLIT_UNIT) for each in sections)
    outputs = max(each.outputs for each in sections)
    tiles = triton.cdiv(outputs, 64)
    if coding := sections[0].coding:
        # Dequantising takes time, so each multiprocessor needs several programs, and more for fewer bits.
        wanted = max(1, (768 if coding.low_bits == 4 else 384) // tiles)
        each = max(2, triton.cdiv(units, 1 << wanted.bit_length() - 1))
    else:  # From 2,048 outputs on, narrow tiles make enough programs.
        each = triton.cdiv(units, 1 if outputs >= 2048 else 128 // tiles)
    return each * _SPLIT_UNIT, triton.cdiv(units, each)
