"""Adds the terms of LoRA adapters to a linear layer's result, for rows that each have their own adapter.

A tile multiplies once for each adapter among its rows, with the other rows as zeros. The tiles and the splits
of the inputs never depend on the batch, so neither do a row's bits.
"""

import torch
import triton
import triton.language as tl

from engine.cache.block_table import BLOCK_TOKENS
from engine.cuda.launch import await_inputs, launch
from engine.cuda.matmul.product import product
from engine.nn.lora import LoraTable

PANEL_WIDTH = 128
_BLOCK_TOKENS = tl.constexpr(BLOCK_TOKENS)
_ROWS, _RANKS = tl.constexpr(16), tl.constexpr(16)
_DEPTH = 128  # inputs that one step multiplies
_MOST_SPLITS = 8


@triton.jit
def _adapter_slots(
    kv_slots: tl.tensor, block_slots: tl.tensor, ranks: tl.tensor, row: tl.tensor, count: int
) -> tl.tensor:
    """Each row's LoRA slot. It is -1 for padding, the base model, and an adapter that lacks this layer."""
    kv_slot = tl.load(kv_slots + row, row < count, other=-1)
    slot = tl.load(block_slots + kv_slot // _BLOCK_TOKENS, kv_slot >= 0, other=-1)
    return tl.where(tl.load(ranks + slot, slot >= 0, other=0) > 0, slot, -1)


@triton.jit
def _next_slot(slots: tl.tensor, below: tl.tensor) -> tl.tensor:
    """The highest of `slots` that is lower than `below`, or -1."""
    return tl.max(tl.where(slots < below, slots, -1), 0)


@triton.jit(do_not_specialize=["count", "steps"], do_not_specialize_on_alignment=["kv_slots"])
def _shrink(
    x: tl.tensor,
    a: tl.tensor,
    hidden: tl.tensor,
    kv_slots: tl.tensor,
    block_slots: tl.tensor,
    ranks: tl.tensor,
    count: int,
    inputs: int,
    width: int,
    steps: int,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes `hidden`, [splits, count, width], for the rows that have an adapter. A split has `steps`."""
    await_inputs(PDL)
    row, column = (
        tl.program_id(0) * _ROWS + tl.arange(0, _ROWS),
        tl.program_id(1) * _RANKS + tl.arange(0, _RANKS),
    )
    split, slots = tl.program_id(2), _adapter_slots(kv_slots, block_slots, ranks, row, count)
    first, end = split * steps, tl.minimum((split + 1) * steps, (inputs + DEPTH - 1) // DEPTH)
    rows, results = x + row.to(tl.int64) * inputs, hidden + (split * count + row).to(tl.int64) * width
    slot = tl.max(slots, 0)
    while slot >= 0:
        own = slots == slot
        total = product(rows, own, a, slot * width, first, end, column, width, inputs, 0, None, DEPTH, False)
        tl.store(results[None, :] + column[:, None], total, own[None, :])
        slot = _next_slot(slots, slot)


@triton.jit(do_not_specialize=["count", "splits"], do_not_specialize_on_alignment=["kv_slots"])
def _expand(
    hidden: tl.tensor,
    b: tl.tensor,
    panels: tl.tensor,
    out: tl.tensor,
    kv_slots: tl.tensor,
    block_slots: tl.tensor,
    ranks: tl.tensor,
    count: int,
    outputs: int,
    width: int,
    splits: int,
    RANK: tl.constexpr,
    PANEL: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Adds one panel's terms to a tile of rows of `out`."""
    await_inputs(PDL)
    row, panel = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS), tl.program_id(1)
    slots, column = _adapter_slots(kv_slots, block_slots, ranks, row, count), tl.arange(0, PANEL)[None, :]
    first, size, matrix = (
        tl.load(panels + 3 * panel),
        tl.load(panels + 3 * panel + 1),
        tl.load(panels + 3 * panel + 2),
    )
    results = out + row.to(tl.int64)[:, None] * outputs + first + column
    slot = tl.max(slots, 0)
    while slot >= 0:
        own, total = (slots == slot)[:, None], tl.full([_ROWS, PANEL], 0, tl.float32)
        weights = b + (slot * tl.num_programs(1) + panel).to(tl.int64) * RANK * PANEL + column
        for start in range(0, tl.load(ranks + slot), _RANKS):
            k, summed = start + tl.arange(0, _RANKS), tl.full([_ROWS, _RANKS], 0, tl.float32)
            for split in range(splits):
                rows = hidden + (split * count + row).to(tl.int64)[:, None] * width + matrix * RANK
                summed += tl.load(rows + k[None, :], own, other=0.0)
            factor = tl.load(weights + k[:, None] * PANEL)
            total = tl.dot(summed.to(factor.dtype), factor, total, input_precision="ieee")
        wanted = own & (column < size)
        total += tl.load(results, wanted, other=0.0).to(tl.float32)
        tl.store(results, total.to(out.dtype.element_ty), wanted)
        slot = _next_slot(slots, slot)


def add_lora(
    table: LoraTable, x: torch.Tensor, y: torch.Tensor, kv_slots: torch.Tensor, block_slots: torch.Tensor
) -> None:
    """As `LoraTable.add`. A row's LoRA slot is that of the block which holds its KV slot."""
    assert y.is_contiguous()
    (_, matrices, rank, inputs), count = table.a.shape, len(x)
    x = x.contiguous() if inputs == table.inputs else torch.nn.functional.pad(x, (0, inputs - table.inputs))
    all_steps, width = triton.cdiv(inputs, _DEPTH), matrices * rank
    steps, row_tiles = triton.cdiv(all_steps, _MOST_SPLITS), triton.cdiv(count, _ROWS.value)
    splits, lookup = triton.cdiv(all_steps, steps), (kv_slots, block_slots, table.ranks, count)
    hidden = x.new_empty(splits, count, width, dtype=torch.float32)
    grid = row_tiles, width // _RANKS.value, splits
    launch(_shrink, grid, x, table.a, hidden, *lookup, inputs, width, steps, _DEPTH)
    launch(
        _expand, (row_tiles, len(table.panels)), hidden, table.b, table.panels, y, *lookup,
        y.shape[1], width, splits, rank, table.b.shape[3],
    )  # fmt: skip
