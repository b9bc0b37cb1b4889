"""Moves all that is cached for accepted branches to just after their requests' text."""

import torch
import triton
import triton.language as tl

from engine.cache.block_table import BLOCK_TOKENS
from engine.cache.kv_cache import KVCache
from engine.cuda.launch import await_inputs, launch

_BLOCK_TOKENS = tl.constexpr(BLOCK_TOKENS)
_COLUMNS = 128  # of one program


@triton.jit(do_not_specialize=["depth"])
def _move(
    stored: tl.tensor,
    pages: tl.tensor,
    moves: tl.tensor,
    depth: tl.tensor,
    layer_stride: tl.tensor,
    block_stride: tl.tensor,
    head_stride: tl.tensor,
    slot_stride: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A node only ever moves back, so in the order of its branch no slot is written before it is read."""
    request, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    stored += head // HEADS * layer_stride + head % HEADS * head_stride + column
    await_inputs(PDL)
    for place in range(depth):
        source = tl.load(moves + request * depth + place)
        target = tl.load(moves + (tl.num_programs(0) + request) * depth + place)
        if source != target:
            page, to_page = source // _BLOCK_TOKENS, target // _BLOCK_TOKENS
            if pages is not None:
                page, to_page = tl.load(pages + page).to(tl.int64), tl.load(pages + to_page).to(tl.int64)
            read = stored + page * block_stride + source % _BLOCK_TOKENS * slot_stride
            written = stored + to_page * block_stride + target % _BLOCK_TOKENS * slot_stride
            tl.store(written, tl.load(read, column < DIM), column < DIM)


def move_branches(cache: KVCache, moves: torch.Tensor) -> None:
    """Carries out the `moves` of `AcceptedBranches`."""
    _, requests, depth = moves.shape
    for stored, pages in cache.movable:
        layers, _, heads, _, dim = stored.shape
        assert stored.stride(4) == 1 and moves.is_contiguous()
        grid = requests, layers * heads, -(-dim // _COLUMNS)
        launch(
            _move, grid, stored, pages, moves, depth, *stored.stride()[:4], heads, dim, _COLUMNS, num_warps=1
        )
