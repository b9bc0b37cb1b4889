"""Works out on the device what all recurrent layers of a pass need, from the pass's attention metadata."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from engine.cache.block_table import BLOCK_TOKENS
from engine.cache.recurrent import RecurrentCache
from engine.cache.state_slots import RING_PAGES, RING_TOKENS
from engine.cuda.batch_layout import TILE_FIELDS, AttentionMetadata, BatchLayout
from engine.cuda.launch import await_inputs, launch

NO_ROW, SPAN_FIELDS = tl.constexpr(-1), tl.constexpr(7)
_BLOCK, _RING, _RING_PAGES = tl.constexpr(BLOCK_TOKENS), tl.constexpr(RING_TOKENS), tl.constexpr(RING_PAGES)
_TILE_FIELDS = tl.constexpr(TILE_FIELDS)


class RecurrentInputs(NamedTuple):
    """`spans` has the last span's index, and then seven fields for each span, in any order of the spans.

    The fields are its sequence, its first row, the offset of its block table, the tokens in its state, its
    first slot, its committed length, and the slot after its last.
    """

    # [rows, history]: each row's nearest ancestors, farthest first. Each is a row of the pass, NO_ROW
    # before the start of the text, or `NO_ROW - i` for row i of the rings.
    earlier: torch.Tensor
    ring_rows: torch.Tensor  # [rows]: where in the rings each row is kept, or NO_ROW
    spans: torch.Tensor
    most_spans: int


@triton.jit(do_not_specialize_on_alignment=["tiles", "positions", "paths", "tables", "ring_rows", "spans"])
def _plan_recurrence(
    tiles: tl.tensor,
    positions: tl.tensor,
    paths: tl.tensor,
    tables: tl.tensor,
    page_of: tl.tensor,
    folded: tl.tensor,
    earlier: tl.tensor,
    ring_rows: tl.tensor,
    spans: tl.tensor,
    HISTORY: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program takes one tile. That of a span's first tile also records what the pass will fold."""
    await_inputs(PDL)
    tile = tiles + tl.program_id(0) * _TILE_FIELDS
    first, height, table, committed_len = (
        tl.load(tile),
        tl.load(tile + 1),
        tl.load(tile + 2),
        tl.load(tile + 3),
    )
    if height > 0:
        start, first_row = committed_len + tl.load(tile + 5), tl.load(tile + 6)
        end = start + tl.load(tile + 7)
        ring = tl.load(page_of + tl.load(tables + table + start // _BLOCK)) // _RING_PAGES
        last = tl.minimum(end, committed_len) - 1
        if ring > 0:  # A request that only pads a resident batch has no sequence.
            row, live = first + tl.arange(0, ROWS), tl.arange(0, ROWS) < height
            slot, position = start + row - first_row, tl.load(positions + row, live, other=0)
            is_moved = live & (slot != position)
            nodes = tables + tl.load(paths + row, is_moved, other=0) - committed_len
            for tap in tl.static_range(HISTORY):
                at = position - HISTORY + tap
                is_node = is_moved & (at >= committed_len)
                own = tl.where(is_node, committed_len + tl.load(nodes + at, is_node, other=0), at)
                source = tl.where(own >= start, first_row + own - start, NO_ROW - ring * _RING - own % _RING)
                tl.store(earlier + row * HISTORY + tap, tl.where(at < 0, NO_ROW, source), live)
            tl.store(ring_rows + row, ring * _RING + slot % _RING, live & (slot >= last - HISTORY))
            if first == first_row:
                span = spans + 1 + (tl.atomic_add(spans, 1) + 1) * SPAN_FIELDS
                tl.store(span, ring - 1)
                tl.store(span + 1, first_row)
                tl.store(span + 2, table)
                tl.store(span + 3, tl.load(folded + ring - 1, start > 0, other=0))
                tl.store(span + 4, start)
                tl.store(span + 5, committed_len)
                tl.store(span + 6, end)
                tl.debug_barrier()  # Every thread has read the old count before one thread replaces it.
                tl.store(folded + ring - 1, last)


def plan_recurrence(
    cache: RecurrentCache, layout: BatchLayout, metadata: AttentionMetadata, rows: int
) -> RecurrentInputs:
    """Must be called once in a pass, since it advances the cache's counts of folded tokens."""
    history, most_spans = cache.spec.history, min(layout.tiles, cache.sequences)
    sizes = [rows * history, rows, 1 + most_spans * SPAN_FIELDS.value]
    earlier, ring_rows, spans = metadata.tiles.new_full((sum(sizes),), NO_ROW.value).split(sizes)
    launch(
        _plan_recurrence, (layout.tiles,),
        metadata.tiles, metadata.positions, metadata.paths, metadata.tables, cache.page_of.on_device,
        cache.folded, earlier, ring_rows, spans, history, triton.next_power_of_2(layout.tile_rows),
        num_warps=1,
    )  # fmt: skip
    return RecurrentInputs(earlier, ring_rows, spans, most_spans)
