"""Attention over the paged cache with a tree mask, for a whole batch in one Triton kernel."""

import torch
import triton
import triton.language as tl

from engine.cache.block_pool import BLOCK_TOKENS
from engine.cache.kv_cache import KVCache
from engine.cuda.batch_layout import TILE_FIELDS, AttentionMetadata, BatchLayout
from engine.model.kinds import Attention
from engine.model.spec import ModelSpec
from engine.nn.layers.attention import AttentionLayer


@triton.jit
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    masses: tl.tensor,
    positions: tl.tensor,
    limits: tl.tensor,
    tiles: tl.tensor,
    ancestors: tl.tensor,
    tables: tl.tensor,
    sinks: tl.tensor,
    scale: float,
    FIELDS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    BLOCK: tl.constexpr,
    WORDS: tl.constexpr,
    WINDOW: tl.constexpr,
    SPLITS: tl.constexpr,
    SINKS: tl.constexpr,
) -> None:
    """Attends from one tile of queries to one split of the keys. `masses` gets that split's log-sum-exp."""
    tile, kv_head, split = tiles + tl.program_id(0) * FIELDS, tl.program_id(1), tl.program_id(2)
    height = tl.load(tile + 1)
    if height > 0:
        table, committed_len, end = tables + tl.load(tile + 2), tl.load(tile + 3), tl.load(tile + 4)
        own, col, offset = tl.arange(0, QUERIES), tl.arange(0, PADDED_DIM), tl.arange(0, BLOCK)
        live, real = own // GROUP < height, col < DIM
        row = tl.load(tile) + own // GROUP
        query = (row * KV_HEADS + kv_head) * GROUP + own % GROUP
        q = tl.load(queries + query[:, None] * DIM + col[None, :], live[:, None] & real[None, :], other=0.0)
        limit = tl.load(limits + row, live, other=0)
        oldest = tl.zeros([QUERIES], tl.int32)
        if WINDOW > 0:
            oldest = tl.maximum(0, tl.load(positions + row, live, other=1 << 30) - WINDOW + 1)
        first = tl.min(oldest, 0) // BLOCK
        blocks = tl.cdiv(end, BLOCK)
        share = tl.cdiv(blocks - first, SPLITS)

        top = tl.full([QUERIES], -1e30, tl.float32)
        mass = tl.zeros([QUERIES], tl.float32)
        if SINKS:  # Attention sinks count in the first split only.
            counted = own // GROUP < tl.where(split == 0, height, 0)
            top = tl.load(sinks + kv_head * GROUP + own % GROUP, counted, other=-1e30)
            mass = counted.to(tl.float32)
        total = tl.zeros([QUERIES, PADDED_DIM], tl.float32)
        for index in range(first + split * share, tl.minimum(blocks, first + (split + 1) * share)):
            slot = index * BLOCK + offset
            start = (tl.load(table + index).to(tl.int64) * KV_HEADS + kv_head) * (BLOCK * DIM)
            where = start + offset[:, None] * DIM + col[None, :]
            filled = (slot < end)[:, None] & real[None, :]
            k, v = tl.load(keys + where, filled, other=0.0), tl.load(values + where, filled, other=0.0)
            node = tl.maximum(slot - committed_len, 0)
            in_tree = live[:, None] & ((slot >= committed_len) & (slot < end))[None, :]
            word = tl.load(ancestors + row[:, None] * WORDS + (node // 32)[None, :], in_tree, other=0)
            in_trunk = (slot[None, :] < limit[:, None]) & (slot[None, :] >= oldest[:, None])
            seen = in_trunk | (((word >> (node % 32)[None, :]) & 1) != 0)
            scores = tl.where(seen, tl.dot(q, tl.trans(k), input_precision="ieee") * scale, float("-inf"))
            higher = tl.maximum(top, tl.max(scores, 1))
            weights, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
            total = total * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
            mass = mass * fade + tl.sum(weights, 1)
            top = higher
        mass = tl.maximum(mass, 1e-30)
        part = query * SPLITS + split
        result = (total / mass[:, None]).to(out.dtype.element_ty)
        tl.store(out + part[:, None] * DIM + col[None, :], result, live[:, None] & real[None, :])
        tl.store(masses + part, top + tl.log(mass), live)


@triton.jit
def _join(
    parts: tl.tensor,
    masses: tl.tensor,
    out: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Merges the results of a query's splits, weighted by their log-sum-exps."""
    query, col = tl.program_id(0), tl.arange(0, PADDED_DIM)
    part = query * SPLITS + tl.arange(0, SPLITS)
    mass = tl.load(masses + part)
    weights = tl.exp(mass - tl.max(mass, 0))
    shares = tl.load(parts + part[:, None] * DIM + col[None, :], (col < DIM)[None, :], other=0.0)
    joined = tl.sum(shares * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + query * DIM + col, joined.to(out.dtype.element_ty), col < DIM)


def attend(
    queries: torch.Tensor,
    layer: AttentionLayer,
    cache: KVCache,
    layout: BatchLayout,
    indices: AttentionMetadata,
) -> torch.Tensor:
    """Takes and returns [rows, heads, dim]. The result for a padding row is undefined."""
    (rows, heads, dim), window, group = queries.shape, layer.spec.window, layer.heads // layer.kv_heads
    padded, splits = max(16, triton.next_power_of_2(dim)), layout.splits
    tile = max(16, triton.next_power_of_2(layout.tile_queries // layout.group * group))
    out = torch.empty_like(queries, memory_format=torch.contiguous_format)
    parts = out if splits == 1 else out.new_empty(rows, heads, splits, dim, dtype=torch.float32)
    masses = out.new_empty(rows, heads, splits, dtype=torch.float32)
    _attend[rows, layer.kv_heads, splits](
        queries.contiguous(), cache.keys[layer.index], cache.values[layer.index], parts, masses,
        indices.positions, indices.limits, indices.tiles, indices.ancestors[window], indices.tables,
        masses if layer.sinks is None else layer.sinks, layer.spec.scale,
        TILE_FIELDS, layer.kv_heads, group, dim, padded,
        tile, BLOCK_TOKENS, layout.words, window, splits, layer.sinks is not None,
        num_stages=3 if padded <= 256 else 1,  # Each stage holds a block of keys and values in shared memory.
    )  # fmt: skip
    if splits > 1:
        _join[(rows * heads,)](parts, masses, out, dim, padded, splits)
    return out


def layout_of(spec: ModelSpec, ranks: int, rows: int, nodes: int) -> BatchLayout:
    kinds = [kind for kind in spec.kinds if isinstance(kind, Attention)]
    group = max((kind.heads // ranks // kind.own_kv_heads(ranks) for kind in kinds), default=1)
    windows = tuple(sorted({kind.window for kind in kinds}))
    return BatchLayout(rows, nodes, group, windows, max((kind.head_dim for kind in kinds), default=0))
