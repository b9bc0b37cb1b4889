"""The small steps between a layer's matrix products, each fused into one Triton kernel."""

import torch
import triton
import triton.language as tl

from engine.cuda.layout import Indices
from engine.model.blocks import BLOCK_TOKENS
from engine.model.cache import KVCache
from engine.model.spec import ModelSpec
from engine.model.weights import Layer

_CHUNK = 1024


@triton.jit
def _add_and_norm(
    stream: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    epsilon: float,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    lane = tl.arange(0, LANES)
    real, where = lane < WIDTH, tl.program_id(0) * WIDTH + lane
    x = tl.load(stream + where, real, other=0.0).to(tl.float32)
    if ADD:
        x += tl.load(delta + where, real, other=0.0).to(tl.float32)
    tl.store(total + where, x.to(total.dtype.element_ty), real)
    y = x * tl.rsqrt(tl.sum(x * x, 0) / WIDTH + epsilon) * tl.load(weight + lane, real, other=0.0)
    tl.store(normed + where, y.to(normed.dtype.element_ty), real)


def add_and_norm(
    stream: torch.Tensor, delta: torch.Tensor | None, weight: torch.Tensor, epsilon: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """`stream + delta`, and its norm."""
    total, normed, width = torch.empty_like(stream), torch.empty_like(stream), stream.shape[1]
    _add_and_norm[(len(stream),)](
        stream, stream if delta is None else delta, weight, total, normed, epsilon,
        width, triton.next_power_of_2(width), delta is not None,
    )  # fmt: skip
    return total, normed


@triton.jit
def _gate(both: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr) -> None:
    row, lane = tl.program_id(0), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    real = lane < WIDTH
    x = tl.load(both + row * 2 * WIDTH + lane, real, other=0.0).to(tl.float32)
    up = tl.load(both + (row * 2 + 1) * WIDTH + lane, real, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + lane, (x / (1 + tl.exp(-x)) * up).to(out.dtype.element_ty), real)


def gate(both: torch.Tensor) -> torch.Tensor:
    """silu of a row's first half, times its second."""
    out = both.new_empty(len(both), both.shape[1] // 2)
    _gate[len(out), triton.cdiv(out.shape[1], _CHUNK)](both, out, out.shape[1], _CHUNK)
    return out


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    frequencies: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    epsilon: float,
    scale: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    """One query head, or one key head with its values."""
    row, head, lane = tl.program_id(0), tl.program_id(1), tl.arange(0, LANES)
    real, turned = lane < DIM, lane < 2 * PAIRS
    partner = tl.where(lane < PAIRS, lane + PAIRS, lane - PAIRS)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM
    x = tl.load(source + lane, real, other=0.0).to(tl.float32)
    mate = tl.load(source + partner, turned, other=0.0).to(tl.float32)
    if NORM:
        inverse = tl.rsqrt(tl.sum(x * x, 0) / DIM + epsilon)
        is_query = head + 0 * lane < HEADS
        x *= inverse * tl.where(
            is_query,
            tl.load(query_norm + lane, real, other=0.0),
            tl.load(key_norm + lane, real, other=0.0),
        )
        mate *= inverse * tl.where(
            is_query,
            tl.load(query_norm + partner, turned, other=0.0),
            tl.load(key_norm + partner, turned, other=0.0),
        )
    angle = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + lane % PAIRS)
    rotated = (x * tl.cos(angle) + tl.where(lane < PAIRS, -mate, mate) * tl.sin(angle)) * scale
    y = tl.where(turned, rotated, x).to(queries.dtype.element_ty)
    tl.store(queries + (row * HEADS + head) * DIM + lane, y, lane < tl.where(head < HEADS, DIM, 0))
    slot = tl.load(slots + row).to(tl.int64)
    kept = lane < tl.where(tl.minimum(head - HEADS, slot) >= 0, DIM, 0)
    where = ((slot // BLOCK * KV_HEADS + head - HEADS) * BLOCK + slot % BLOCK) * DIM + lane
    tl.store(keys + where, y, kept)
    tl.store(values + where, tl.load(source + KV_HEADS * DIM + lane, kept, other=0.0), kept)


def rotate_and_store(
    qkv: torch.Tensor,
    spec: ModelSpec,
    layer: Layer,
    index: int,
    cache: KVCache,
    frequencies: torch.Tensor,
    indices: Indices,
) -> torch.Tensor:
    """Writes the keys and values of all but padding rows. Returns the queries: [rows, heads, dim]."""
    dim, kv_heads = spec.head_dim, cache.keys.shape[2]
    heads = qkv.shape[1] // dim - 2 * kv_heads
    queries = qkv.new_empty(len(qkv), heads, dim)
    norms = (layer.query_norm, layer.key_norm) if spec.query_key_norm else (frequencies, frequencies)
    _rotate_and_store[len(qkv), heads + kv_heads](
        qkv, queries, cache.keys[index], cache.values[index], indices.positions, indices.slots,
        frequencies, *norms, spec.epsilon, spec.rotary_scale,
        heads, kv_heads, dim, triton.next_power_of_2(dim), len(frequencies),
        BLOCK_TOKENS, spec.query_key_norm,
    )  # fmt: skip
    return queries
