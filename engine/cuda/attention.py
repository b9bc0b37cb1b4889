"""Attention over the paged cache, for prompts, chains and trees, with one order for every sum.

A query meets its keys in steps that begin at fixed positions, and a tree's node meets each ancestor at that
ancestor's position. A step in which a query sees no key changes none of its bits, so the other rows of its
tile do not matter.

In latent attention all heads share one vector for each token. Its first part is key and value at once, and
its last `ROTATED` numbers are only key. The heads are dealt out to the programs as if they had KV heads.
"""

import torch
import triton
import triton.language as tl

from engine.cache.block_table import BLOCK_TOKENS
from engine.cache.kv_cache import KVCache
from engine.cuda.batch_layout import TILE_FIELDS, AttentionMetadata, BatchLayout
from engine.cuda.key_chunks import (
    CHUNKS,
    LOG2_E,
    NO_SCORE,
    begin,
    begins_chunk,
    chunk_of,
    chunk_start,
    finish,
    merge,
)
from engine.cuda.launch import await_inputs, launch, shared_memory_bytes
from engine.model.kinds import Attention, LatentAttention
from engine.model.spec import ModelSpec
from engine.nn.layers.attention import AttentionLayer

# A pass of up to this many rows shares each tile's chunks among programs (split-KV), or most of a GPU would
# idle. In a larger pass one program merges a tile's chunks in its registers.
SPLIT_ROWS = tl.constexpr(64)
_PROGRAMS = 256  # about two for each multiprocessor
_LATENT_HEADS = 16
_STEP_BYTES = 16 << 10  # of keys
# Triton shares the stages between the loads of block ids and of keys, so five fetch keys two steps ahead.
_STAGES, _FEWER_STAGES, _ROOM_FOR_ALL_STAGES = 5, 3, 160 << 10
_JOINED_AT_ONCE = tl.constexpr(8)  # The loads of this many chunks are in flight together.
_UNSEEN = tl.constexpr(float("-inf"))
_BLOCK, _FIELDS = tl.constexpr(BLOCK_TOKENS), tl.constexpr(TILE_FIELDS)
_METADATA = ["positions", "limits", "paths", "tiles", "tables"]


@triton.jit
def _row_sums(weights: tl.tensor) -> tl.tensor:
    """Sums numbers from 0 to 1 as integers, since the order of a `tl.sum` depends on the tile's layout.

    The mantissa of `1 + weight` is the weight in units of 2 ** -23.
    """
    units = (weights + 1).to(tl.int32, bitcast=True) - 0x3F800000
    return tl.sum(units, 1).to(tl.float32) * 2.0**-23


@triton.jit
def _page_of(table: tl.tensor, pages: tl.tensor, position: tl.tensor, filled: tl.tensor) -> tl.tensor:
    block = tl.load(table + position // _BLOCK, filled, other=0)
    if pages is not None:
        block = tl.load(pages + block)
    return block.to(tl.int64)


@triton.jit
def _pages_of_step(
    table: tl.tensor, pages: tl.tensor, first: tl.tensor, end: tl.tensor, KEYS: tl.constexpr
) -> tl.tensor:
    """The page of each key of a step. Scalar loads let all keys of a page share the work on its address."""
    page = tl.full([KEYS], 0, tl.int64)
    for index in tl.static_range(0, KEYS, _BLOCK):
        own = _page_of(table, pages, first + index, first + index < end)
        page = tl.where(tl.arange(0, KEYS) >= index, own, page)
    return page


@triton.jit
def _scores(
    q: tl.tensor,
    rotated_q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page: tl.tensor,
    slot: tl.tensor,
    filled: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the [queries, slots] scores for some slots within their pages, and those slots' values."""
    col = tl.arange(0, q.shape[1])
    wanted = filled[:, None] & (col < DIM)[None, :]
    if ROTATED > 0:
        vector, last = (
            keys + ((page * _BLOCK + slot) * (DIM + ROTATED))[:, None],
            tl.arange(0, rotated_q.shape[1]),
        )
        v = tl.load(vector + col[None, :], wanted, other=0.0)
        k = tl.load(vector + DIM + last[None, :], filled[:, None] & (last < ROTATED)[None, :], other=0.0)
        scores = tl.dot(rotated_q, tl.trans(k), input_precision="ieee")
        scores = tl.dot(q, tl.trans(v), scores, input_precision="ieee")
    else:
        where = ((page * (KV_HEADS * _BLOCK) + slot) * DIM)[:, None] + col[None, :]
        k, v = tl.load(keys + where, wanted, other=0.0), tl.load(values + where, wanted, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    return scores, v


@triton.jit
def _step(
    scores: tl.tensor, v: tl.tensor, scale: float, top: tl.tensor, mass: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds some keys to the softmax. A key that a query does not see has the score minus infinity."""
    higher = tl.maximum(top, tl.max(scores, 1) * scale)
    weights, fade = tl.exp2(tl.fma(scores, scale, -higher[:, None])), tl.exp2(top - higher)
    total = tl.dot(weights.to(v.dtype), v, total * fade[:, None], input_precision="ieee")
    return higher, mass * fade + _row_sums(weights), total


@triton.jit
def _assignment(tiles: tl.tensor, count: int, sharing: int) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a program's tile, its place among that tile's programs, and the number of those.

    The first `sharing` programs are dealt out to the tiles that are in use. Each later program stands for
    one row, and gets that row's tile, or -1 for a padding row.
    """
    program, each = tl.program_id(0), tl.arange(0, SPLIT_ROWS)
    first = tl.load(tiles + each * _FIELDS, each < count, other=0)
    height = tl.load(tiles + each * _FIELDS + 1, each < count, other=0)
    used, row = tl.max(tl.where(height > 0, each + 1, 1), 0), program - sharing
    holder = tl.max(tl.where((first <= row) & (row < first + height), each, -1), 0)
    tile = tl.where(row < 0, program % used, holder)
    return tile, program // used, (sharing - tile + used - 1) // used


@triton.jit(do_not_specialize=["count", "sharing"], do_not_specialize_on_alignment=_METADATA)
def _attend(
    queries: tl.tensor,
    rotated_queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    out: tl.tensor,
    masses: tl.tensor,
    sinks: tl.tensor,
    positions: tl.tensor,
    limits: tl.tensor,
    paths: tl.tensor,
    tiles: tl.tensor,
    tables: tl.tensor,
    count: int,
    sharing: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    ROTATED: tl.constexpr,
    PADDED_ROTATED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Attends from one of `count` tiles. With `masses`, it writes some chunks' softmaxes for `_join`."""
    await_inputs(PDL)
    kv_head = tl.program_id(1)
    if masses is None:
        index = count - 1 - tl.program_id(0)  # A prompt's last tiles take longest, so they start first.
    else:
        index, place, peers = _assignment(tiles, count, sharing)
    tile = tiles + tl.maximum(index, 0) * _FIELDS
    first, height, table = tl.load(tile), tl.load(tile + 1), tables + tl.load(tile + 2)
    committed_len, branched = tl.load(tile + 3), tl.load(tile + 4) != 0
    if masses is not None:
        # The chunks that hold a branched tree differ by row, so each row has its own program for those.
        alone = tl.program_id(0) >= sharing
        first = tl.where(alone, tl.program_id(0) - sharing, first)
        height = tl.where(alone, (branched & (index >= 0)).to(tl.int32), height)
    if height > 0:
        own, col, offset = tl.arange(0, QUERIES), tl.arange(0, PADDED_DIM), tl.arange(0, KEYS)
        row, head, live = first + own // GROUP, kv_head * GROUP + own % GROUP, own // GROUP < height
        query, real = row.to(tl.int64) * (KV_HEADS * GROUP) + head, live[:, None] & (col < DIM)[None, :]
        q = tl.load(queries + query[:, None] * DIM + col[None, :], real, other=0.0)
        if ROTATED > 0:
            last = tl.arange(0, PADDED_ROTATED)[None, :]
            rotated_q = tl.load(
                rotated_queries + query[:, None] * ROTATED + last, live[:, None] & (last < ROTATED), other=0.0
            )
            own_keys, own_values = keys, values
        else:
            rotated_q, own_keys, own_values = (
                q,
                keys + kv_head * (_BLOCK * DIM),
                values + kv_head * (_BLOCK * DIM),
            )
        limit = tl.load(limits + row, live, other=0)
        start, end = 0, tl.max(limit, 0)
        if WINDOW > 0:
            oldest = tl.maximum(0, tl.load(positions + row, live, other=1 << 30) - WINDOW + 1)
            earliest = tl.min(oldest, 0)  # Earlier slots may be in pages that other requests now have.
            start = earliest // KEYS * KEYS
        shared_end = tl.where(branched, committed_len // KEYS * KEYS, end)
        seen_by_all = tl.min(tl.where(live, limit, end), 0)
        if masses is None:
            # All keys are one run, because a loop that began anew for each chunk could not fetch ahead.
            low, high, stride = 0, 1, 1
            all_top, all_mass, all_total = begin(sinks, head, PADDED_DIM)
        else:
            low, high = chunk_of(start), chunk_of(end - 1) + 1
            fork = tl.where(branched, tl.minimum(tl.maximum(chunk_of(committed_len), low), high), high)
            low, high = tl.where(alone, fork, low + place), tl.where(alone, high, fork)
            stride = tl.where(alone, 1, peers)

        for chunk in range(low, high, stride):
            top, mass, total = begin(None, head, PADDED_DIM)
            lower, upper = start, end
            if masses is not None:
                lower, upper = tl.maximum(start, chunk_start(chunk)), tl.minimum(end, chunk_start(chunk + 1))
            for step in range(lower // KEYS, (tl.minimum(upper, shared_end) + KEYS - 1) // KEYS):
                at, after = step * KEYS + offset, (step + 1) * KEYS
                filled = at < end
                if WINDOW > 0:
                    filled &= at >= earliest
                page = _pages_of_step(table, pages, step * KEYS, end, KEYS)
                within = (offset if KEYS >= _BLOCK else at) % _BLOCK
                scores, v = _scores(
                    q, rotated_q, own_keys, own_values, page, within, filled, KV_HEADS, DIM, ROTATED
                )
                if WINDOW > 0:
                    scores = tl.where(at[None, :] >= oldest[:, None], scores, _UNSEEN)
                if after > seen_by_all:
                    scores = tl.where(at[None, :] < limit[:, None], scores, _UNSEEN)
                top, mass, total = _step(scores, v, scale, top, mass, total)
                if masses is None and begins_chunk(after):
                    all_top, all_mass, all_total = merge(all_top, all_mass, all_total, top, mass, total)
                    top, mass, total = begin(None, head, PADDED_DIM)
            # A step that reaches into a branched tree is taken once for each row, along that row's path.
            lower = tl.maximum(lower, shared_end)
            for turn in tl.range(0, (tl.maximum(upper - lower, 0) + KEYS - 1) // KEYS * height, num_stages=1):
                base, owner = lower + turn // height * KEYS, first + turn % height
                at = base + offset
                filled, depth = at < tl.load(limits + owner), at - committed_len
                node = tl.load(tables + tl.load(paths + owner) + depth, filled & (depth >= 0), other=0)
                seen = (row == owner)[:, None] & filled[None, :]
                if WINDOW > 0:
                    filled &= at >= earliest
                    seen &= at[None, :] >= oldest[:, None]
                slot = tl.where(depth < 0, at, committed_len + node)
                page = _page_of(table, pages, slot, filled)
                scores, v = _scores(
                    q, rotated_q, own_keys, own_values, page, slot % _BLOCK, filled, KV_HEADS, DIM, ROTATED
                )
                top, mass, total = _step(tl.where(seen, scores, _UNSEEN), v, scale, top, mass, total)
                if masses is None and (owner == first + height - 1) & begins_chunk(base + KEYS):
                    all_top, all_mass, all_total = merge(all_top, all_mass, all_total, top, mass, total)
                    top, mass, total = begin(None, head, PADDED_DIM)
            if masses is None:
                all_top, all_mass, all_total = merge(all_top, all_mass, all_total, top, mass, total)
            else:
                part = query * CHUNKS + chunk
                tl.store(out + part[:, None] * DIM + col[None, :], total, real)
                tl.store(masses + 2 * part, top, live)
                tl.store(masses + 2 * part + 1, mass, live)
        if masses is None:
            result = finish(all_mass, all_total).to(out.dtype.element_ty)
            tl.store(out + query[:, None] * DIM + col[None, :], result, real)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=_METADATA)
def _join(
    parts: tl.tensor,
    masses: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    positions: tl.tensor,
    limits: tl.tensor,
    count: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    WINDOW: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Merges the chunks of some of `count` queries."""
    await_inputs(PDL)
    query, col = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES), tl.arange(0, PADDED_DIM)
    live, real = query < count, (col < DIM)[None, :]
    limit = tl.load(limits + query // HEADS, live, other=0)
    low, high = tl.full([QUERIES], 0, tl.int32), tl.where(limit > 0, chunk_of(limit - 1) + 1, 0)
    if WINDOW > 0:
        low = chunk_of(tl.maximum(0, tl.load(positions + query // HEADS, live, other=1 << 30) - WINDOW + 1))
    top, mass, total = begin(sinks, query % HEADS, PADDED_DIM)
    for first in range(tl.min(low, 0), tl.max(high, 0), _JOINED_AT_ONCE):
        for more in tl.static_range(_JOINED_AT_ONCE):
            part, written = query * CHUNKS + first + more, (first + more >= low) & (first + more < high)
            top, mass, total = merge(
                top, mass, total,
                tl.load(masses + 2 * part, written, other=NO_SCORE),
                tl.load(masses + 2 * part + 1, written, other=0.0),
                tl.load(parts + part[:, None] * DIM + col[None, :], written[:, None] & real, other=0.0),
            )  # fmt: skip
    result = finish(mass, total).to(out.dtype.element_ty)
    tl.store(out + query[:, None] * DIM + col[None, :], result, live[:, None] & real)


def attend(
    queries: torch.Tensor,
    layer: AttentionLayer,
    cache: KVCache,
    layout: BatchLayout,
    metadata: AttentionMetadata,
) -> torch.Tensor:
    """Takes and returns contiguous [rows, heads, dim]. The result for a padding row is undefined."""
    cached, spec = (cache.keys[layer.index], cache.values[layer.index], cache.pages[layer.index]), layer.spec
    return _launch(
        queries, None, cached, layer.sinks, layer.kv_heads, spec.scale, spec.window, layout, metadata
    )


def attend_latent(
    queries: torch.Tensor,
    rotated: torch.Tensor,
    cached: torch.Tensor,
    scale: float,
    layout: BatchLayout,
    metadata: AttentionMetadata,
) -> torch.Tensor:
    """As `attend`. The queries are in the latent space, and `rotated` is their part with positions."""
    groups = queries.shape[1] // _latent_group(queries.shape[1])
    return _launch(
        queries.contiguous(),
        rotated.contiguous(),
        (cached, cached, None),
        None,
        groups,
        scale,
        0,
        layout,
        metadata,
    )


def _launch(
    queries: torch.Tensor,
    rotated: torch.Tensor | None,
    cached: tuple[torch.Tensor, torch.Tensor, torch.Tensor | None],
    sinks: torch.Tensor | None,
    kv_heads: int,
    scale: float,
    window: int,
    layout: BatchLayout,
    metadata: AttentionMetadata,
) -> torch.Tensor:
    (rows, heads, dim), rotated_dim = queries.shape, 0 if rotated is None else rotated.shape[2]
    padded, split = max(16, triton.next_power_of_2(dim)), layout.rows <= SPLIT_ROWS.value
    head_bytes = padded * queries.element_size()
    step = max(16, min(32 if queries.dtype == torch.float32 else 64, _STEP_BYTES // head_bytes))
    stages = _STAGES if shared_memory_bytes() >= _ROOM_FOR_ALL_STAGES else _FEWER_STAGES
    parts = out = torch.empty_like(queries)
    masses, sharing = None, layout.tiles
    if split:
        parts = out.new_empty(rows, heads, CHUNKS.value, dim, dtype=torch.float32)
        masses = out.new_empty(rows, heads, CHUNKS.value, 2, dtype=torch.float32)
        sharing = max(layout.tiles, min(CHUNKS.value, _PROGRAMS // kv_heads))
    launch(
        _attend, (sharing + split * rows, kv_heads),
        queries, rotated, *cached, parts, masses, sinks,
        metadata.positions, metadata.limits, metadata.paths, metadata.tiles, metadata.tables,
        layout.tiles, sharing, scale * LOG2_E.value,
        kv_heads, heads // kv_heads, dim, padded, layout.tile_queries,
        step, window, rotated_dim, max(16, triton.next_power_of_2(rotated_dim)),
        num_warps=8 if layout.tile_queries >= 128 else 4, num_stages=stages if head_bytes <= 1024 else 1,
    )  # fmt: skip
    if split:
        together = max(1, 128 // padded)
        launch(
            _join, (triton.cdiv(rows * heads, together),),
            parts, masses, out, sinks, metadata.positions, metadata.limits, rows * heads,
            heads, dim, padded, together, window, num_warps=1,
        )  # fmt: skip
    return out


def _latent_group(heads: int) -> int:
    """The heads of latent attention that one program takes. Their sums must fit its registers."""
    return max(size for size in range(1, _LATENT_HEADS + 1) if heads % size == 0)


def layout_of(spec: ModelSpec, ranks: int, dtype: torch.dtype, rows: int) -> BatchLayout:
    shapes = [(1, 0)]  # each layer's query heads for one KV head, and the width of its values
    for kind in spec.kinds:
        if isinstance(kind, Attention):
            shapes.append((kind.heads // ranks // kind.own_kv_heads(ranks), kind.head_dim))
        elif isinstance(kind, LatentAttention):
            shapes.append((_latent_group(kind.heads // ranks), kind.rank))
    group, dim = map(max, zip(*shapes, strict=True))
    return BatchLayout(rows, group, dim * dtype.itemsize)
