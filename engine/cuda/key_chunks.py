"""Cuts a text's keys into chunks at fixed positions, and merges the chunks' softmaxes in their order.

It makes no difference to the bits whether one program takes all of a query's chunks, or each takes one.
A softmax in progress is its `top` score, its `mass` and its `total` of weighted values, all in base 2.
"""

import math

import triton
import triton.language as tl

# There are 16 chunks of 256 keys, 28 of 1,024, and then chunks of 4,096. The last chunk has no end.
CHUNKS = tl.constexpr(100)
NO_SCORE = tl.constexpr(-1e30)  # It is finite, so that the difference of two is 0.
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def chunk_of(position: tl.tensor) -> tl.tensor:
    far = tl.where(position < 32768, 12 + position // 1024, 36 + position // 4096)
    return tl.minimum(tl.where(position < 4096, position // 256, far), CHUNKS - 1)


@triton.jit
def chunk_start(chunk: tl.tensor) -> tl.tensor:
    far = tl.where(chunk < 44, (chunk - 12) * 1024, tl.where(chunk < CHUNKS, (chunk - 36) * 4096, 1 << 30))
    return tl.where(chunk < 16, chunk * 256, far)


@triton.jit
def begins_chunk(position: tl.tensor) -> tl.tensor:
    return chunk_start(chunk_of(position)) == position


@triton.jit
def begin(sinks: tl.tensor, head: tl.tensor, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The softmax of some heads' queries before any key. A sink is a key whose value is 0."""
    if sinks is None:
        top, mass = tl.full(head.shape, NO_SCORE, tl.float32), tl.full(head.shape, 0, tl.float32)
    else:
        top, mass = tl.load(sinks + head) * LOG2_E, tl.full(head.shape, 1, tl.float32)
    return top, mass, tl.full([head.shape[0], DIM], 0, tl.float32)


@triton.jit
def merge(
    top: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
    next_top: tl.tensor,
    next_mass: tl.tensor,
    next_total: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds the next chunk. A chunk in which a query sees no key changes none of that query's bits."""
    higher = tl.maximum(top, next_top)
    old, new = tl.exp2(top - higher), tl.exp2(next_top - higher)
    return higher, mass * old + next_mass * new, total * old[:, None] + next_total * new[:, None]


@triton.jit
def finish(mass: tl.tensor, total: tl.tensor) -> tl.tensor:
    return total * (1 / tl.maximum(mass, 1e-30))[:, None]
