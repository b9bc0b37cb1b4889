"""Writes a pass's rows to the caches: keys and values after their norms and RoPE, and hidden states."""

import torch
import triton
import triton.language as tl

from engine.cache.block_table import BLOCK_TOKENS
from engine.cache.kv_cache import KVCache
from engine.cuda.launch import await_inputs, launch
from engine.model.kinds import Rotary
from engine.nn.forward_pass import frequencies
from engine.nn.layers.attention import AttentionLayer

_CHUNK = 1024  # the elements that one program handles
_BLOCK = tl.constexpr(BLOCK_TOKENS)


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["positions"])
def _rotations(
    positions: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    size: int,
    scale: float,
    PAIRS: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    each = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    row, pair, live = each // PAIRS, each % PAIRS, each < size
    angle = tl.load(positions + row, live, other=0).to(tl.float32) * tl.load(frequencies + pair)
    tl.store(out + 2 * row * PAIRS + pair, tl.cos(angle) * scale, live)
    tl.store(out + (2 * row + 1) * PAIRS + pair, tl.sin(angle) * scale, live)


def rotations(positions: torch.Tensor, rotary: Rotary) -> torch.Tensor:
    """Returns each row's cosines and sines, float32 [rows, 2, pairs], for all layers of a pass to share."""
    rows, pairs, chunk = len(positions), len(rotary.frequencies), 128
    out = positions.new_empty(rows, 2, pairs, dtype=torch.float32)
    launch(
        _rotations, (triton.cdiv(rows * pairs, chunk),),
        positions, frequencies(rotary, positions.device), out, rows * pairs, rotary.scale, pairs, chunk,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["slots"])
def _rotate_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    slots: tl.tensor,
    turns: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    rows: int,
    epsilon: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    STRIDE: tl.constexpr,
    TOGETHER: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program handles `TOGETHER` heads. A row has its query heads, key heads and value heads in turn."""
    await_inputs(PDL)
    each = tl.program_id(0) * TOGETHER + tl.arange(0, TOGETHER)[:, None]
    row, head = (each // (HEADS + 2 * KV_HEADS)).to(tl.int64), each % (HEADS + 2 * KV_HEADS)
    col, is_query, is_value = tl.arange(0, PADDED_DIM)[None, :], head < HEADS, head >= HEADS + KV_HEADS
    real, source = (row < rows) & (col < DIM), qkv + row * STRIDE + head * DIM
    x = tl.load(source + col, real, other=0.0).to(tl.float32)
    y = x
    if query_norm is not None or VALUE_NORM:
        inverse = tl.rsqrt(tl.sum(x * x, 1) / DIM + epsilon)[:, None]
    if query_norm is not None:
        own = tl.load(query_norm + col, col < DIM, other=0.0), tl.load(key_norm + col, col < DIM, other=0.0)
        y = x * inverse * tl.where(is_query, own[0], own[1])
    if PAIRS > 0:
        partner, turned = (col + PAIRS) % (2 * PAIRS), real & (col < 2 * PAIRS)
        mate = tl.load(source + partner, turned, other=0.0).to(tl.float32)
        if query_norm is not None:
            mate = (
                mate
                * inverse
                * tl.where(is_query, tl.load(query_norm + partner), tl.load(key_norm + partner))
            )
        turn = turns + row * (2 * PAIRS) + col % PAIRS
        cos, sin = tl.load(turn, turned, other=1.0), tl.load(turn + PAIRS, turned, other=0.0)
        y = y * cos + tl.where(col < PAIRS, -mate, mate) * sin
    tl.store(queries + (row * HEADS + head) * DIM + col, y.to(queries.dtype.element_ty), real & is_query)
    if KV_HEADS > 0:
        slot = tl.load(slots + row, row < rows, other=-1).to(tl.int64)
        page = slot // _BLOCK
        if pages is not None:
            page = tl.load(pages + page, slot >= 0, other=0).to(tl.int64)
        where = ((page * KV_HEADS + (head - HEADS) % KV_HEADS) * _BLOCK + slot % _BLOCK) * DIM + col
        kept = real & (slot >= 0) & (head >= HEADS)
        if VALUE_NORM:
            x *= inverse
        tl.store(keys + where, y.to(keys.dtype.element_ty), kept & (head < HEADS + KV_HEADS))
        tl.store(values + where, x.to(values.dtype.element_ty), kept & is_value)


def rotate_and_store(
    qkv: torch.Tensor,
    layer: AttentionLayer,
    cache: KVCache,
    epsilon: float,
    slots: torch.Tensor,
    turns: torch.Tensor | None,
) -> torch.Tensor:
    """Writes the keys and values of all but padding rows. Returns the queries: [rows, heads, dim]."""
    dim, kv_heads = layer.spec.head_dim, layer.stores * layer.kv_heads
    queries, padded = qkv.new_empty(len(qkv), layer.heads, dim), triton.next_power_of_2(dim)
    query_norm, together = layer.query_norm.weight if layer.query_norm else None, max(1, _CHUNK // padded)
    launch(
        _rotate_and_store, (triton.cdiv(len(qkv) * (layer.heads + 2 * kv_heads), together),),
        qkv, queries, cache.keys[layer.index], cache.values[layer.index], cache.pages[layer.index],
        slots, turns, query_norm, layer.key_norm.weight if layer.key_norm else query_norm,
        len(qkv), epsilon, layer.heads, kv_heads, dim, padded, 0 if turns is None else turns.shape[2],
        layer.spec.value_norm, qkv.stride(0), together,
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["slots"])
def _store_rows(
    rows: tl.tensor,
    cached: tl.tensor,
    slots: tl.tensor,
    size: int,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    each = tl.program_id(0).to(tl.int64) * CHUNK + tl.arange(0, CHUNK)
    slot = tl.load(slots + each // WIDTH, each // WIDTH < size, other=-1).to(tl.int64)
    row = tl.load(rows + each, slot >= 0)
    tl.store(cached + slot * STRIDE + each % WIDTH, row.to(cached.dtype.element_ty), slot >= 0)


def store_rows(rows: torch.Tensor, cached: torch.Tensor, slots: torch.Tensor) -> None:
    """Does `cached[slots] = rows` for all but padding rows."""
    launch(
        _store_rows, (triton.cdiv(rows.numel(), _CHUNK),),
        rows.contiguous(), cached, slots, len(rows), rows.shape[1], cached.stride(0), _CHUNK,
    )  # fmt: skip
