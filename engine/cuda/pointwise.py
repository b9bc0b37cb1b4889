"""Fused Triton kernels between the matmuls: add and RMSNorm, gated activation, and RoPE with the KV write."""

import torch
import triton
import triton.language as tl

from engine.cache.block_pool import BLOCK_TOKENS
from engine.cache.kv_cache import KVCache
from engine.cuda.batch_layout import AttentionMetadata
from engine.nn.forward_pass import frequencies
from engine.nn.layers.attention import AttentionLayer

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
    PADDED_DIM: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    col = tl.arange(0, PADDED_DIM)
    real, where = col < WIDTH, tl.program_id(0) * WIDTH + col
    x = tl.load(stream + where, real, other=0.0).to(tl.float32)
    if ADD:
        x += tl.load(delta + where, real, other=0.0).to(tl.float32)
    tl.store(total + where, x.to(total.dtype.element_ty), real)
    y = x * tl.rsqrt(tl.sum(x * x, 0) / WIDTH + epsilon) * tl.load(weight + col, real, other=0.0)
    tl.store(normed + where, y.to(normed.dtype.element_ty), real)


def add_and_norm(
    stream: torch.Tensor, delta: torch.Tensor | None, weight: torch.Tensor, epsilon: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the new residual, which is the old one plus `delta`, and its RMSNorm."""
    total, normed, width = torch.empty_like(stream), torch.empty_like(stream), stream.shape[1]
    _add_and_norm[(len(stream),)](
        stream, stream if delta is None else delta, weight, total, normed, epsilon,
        width, triton.next_power_of_2(width), delta is not None,
    )  # fmt: skip
    return total, normed


@triton.jit
def _gate(
    both: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr, GELU: tl.constexpr
) -> None:
    row, col = tl.program_id(0), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    real = col < WIDTH
    x = tl.load(both + row * 2 * WIDTH + col, real, other=0.0).to(tl.float32)
    up = tl.load(both + (row * 2 + 1) * WIDTH + col, real, other=0.0).to(tl.float32)
    logit = x
    if GELU:
        logit = 1.59576912 * (x + 0.044715 * x * x * x)
    tl.store(out + row * WIDTH + col, (x / (1 + tl.exp(-logit)) * up).to(out.dtype.element_ty), real)


def gate(both: torch.Tensor, gelu: bool) -> torch.Tensor:
    """Returns the SiLU or GELU of each row's first half, times the row's second half."""
    out = both.new_empty(len(both), both.shape[1] // 2)
    _gate[len(out), triton.cdiv(out.shape[1], _CHUNK)](both, out, out.shape[1], _CHUNK, gelu)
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
    PADDED_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    NORM: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    """Each program handles one row's query head, or one row's key head and value head."""
    row, head, col = tl.program_id(0), tl.program_id(1), tl.arange(0, PADDED_DIM)
    real, turned = col < DIM, col < 2 * PAIRS
    partner = tl.where(col < PAIRS, col + PAIRS, col - PAIRS)
    source = qkv + row * STRIDE + head * DIM
    x = tl.load(source + col, real, other=0.0).to(tl.float32)
    mate = tl.load(source + partner, turned, other=0.0).to(tl.float32)
    if NORM:
        inverse = tl.rsqrt(tl.sum(x * x, 0) / DIM + epsilon)
        is_query = head + 0 * col < HEADS
        x *= inverse * tl.where(
            is_query,
            tl.load(query_norm + col, real, other=0.0),
            tl.load(key_norm + col, real, other=0.0),
        )
        mate *= inverse * tl.where(
            is_query,
            tl.load(query_norm + partner, turned, other=0.0),
            tl.load(key_norm + partner, turned, other=0.0),
        )
    if PAIRS > 0:
        angle = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + col % PAIRS)
        rotated = (x * tl.cos(angle) + tl.where(col < PAIRS, -mate, mate) * tl.sin(angle)) * scale
        x = tl.where(turned, rotated, x)
    y = x.to(queries.dtype.element_ty)
    tl.store(queries + (row * HEADS + head) * DIM + col, y, col < tl.where(head < HEADS, DIM, 0))
    slot = tl.load(slots + row).to(tl.int64)
    kept = col < tl.where(tl.minimum(head - HEADS, slot) >= 0, DIM, 0)
    where = ((slot // BLOCK * KV_HEADS + head - HEADS) * BLOCK + slot % BLOCK) * DIM + col
    tl.store(keys + where, y, kept)
    value = tl.load(source + KV_HEADS * DIM + col, kept, other=0.0).to(tl.float32)
    if VALUE_NORM:
        value *= tl.rsqrt(tl.sum(value * value, 0) / DIM + epsilon)
    tl.store(values + where, value.to(values.dtype.element_ty), kept)


def rotate_and_store(
    qkv: torch.Tensor, layer: AttentionLayer, cache: KVCache, epsilon: float, indices: AttentionMetadata
) -> torch.Tensor:
    """Writes the keys and values of all but padding rows. Returns the queries: [rows, heads, dim]."""
    spec, dim, rotary = layer.spec, layer.spec.head_dim, layer.spec.rotary
    queries = qkv.new_empty(len(qkv), layer.heads, dim)
    query_norm = layer.query_norm.weight if layer.query_norm else qkv  # Without a norm, any pointer will do.
    _rotate_and_store[len(qkv), layer.heads + layer.stores * layer.kv_heads](
        qkv, queries, cache.keys[layer.index], cache.values[layer.index], indices.positions, indices.slots,
        frequencies(rotary, qkv.device) if rotary else qkv,
        query_norm, layer.key_norm.weight if layer.key_norm else query_norm,
        epsilon, rotary.scale if rotary else 1.0,
        layer.heads, layer.kv_heads, dim, triton.next_power_of_2(dim),
        len(rotary.frequencies) if rotary else 0, BLOCK_TOKENS, spec.query_key_norm, spec.value_norm,
        qkv.stride(0),
    )  # fmt: skip
    return queries
