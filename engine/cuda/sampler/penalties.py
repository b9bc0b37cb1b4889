"""Applies grammar masks, biases and penalties from a request's state in Triton, and updates that state."""

import triton
import triton.language as tl

from engine.sampling import batch, tables

# A kernel can read a global only if that is a constexpr.
SLOT_WORDS = tl.constexpr(tables.SLOT_WORDS)
_REPETITION, _PRESENCE, _FREQUENCY = map(tl.constexpr, (tables.REPETITION, tables.PRESENCE, tables.FREQUENCY))
_MIN_LENGTH, _COUNTS_ROW, _BIAS_ROW = map(
    tl.constexpr, (tables.MIN_LENGTH, tables.COUNTS_ROW, tables.BIAS_ROW)
)
_IN_PROMPT, _IS_STOP, _COUNT_BITS = map(tl.constexpr, (tables.IN_PROMPT, tables.IS_STOP, tables.COUNT_BITS))
_POSITION, _MASK, _DEPTH, _PATH = map(tl.constexpr, (batch.POSITION, batch.MASK, batch.DEPTH, batch.PATH))


@triton.jit
def adjusted(
    x: tl.tensor,
    token: tl.tensor,
    rule: tl.tensor,
    record: tl.tensor,
    state: tl.tensor,
    masks: tl.tensor,
    mask_count: tl.tensor,
    guessed: tl.tensor,
    guess_count: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """Returns the logits `x` of the tokens `token` as `adjust_logits` leaves them."""
    known, amounts = token < VOCAB, rule.to(tl.pointer_type(tl.float32))
    mask_row = tl.load(record + _MASK).to(tl.int64)
    bias_row, counts_row = tl.load(rule + _BIAS_ROW).to(tl.int64), tl.load(rule + _COUNTS_ROW).to(tl.int64)
    if (mask_row >= 0) & (mask_row < mask_count):
        allowed = tl.load(masks + mask_row * ((VOCAB + 7) // 8) + (token >> 3), known, other=0).to(tl.int32)
        x = tl.where(((allowed >> (token & 7)) & 1) != 0, x, float("-inf"))
    if bias_row >= 0:
        x += tl.load(state + bias_row * VOCAB + token, known, other=0).to(tl.float32, bitcast=True)
    if counts_row >= 0:
        words = tl.load(state + counts_row * VOCAB + token, known, other=0)
        for step in range(tl.load(record + _DEPTH)):
            above = tl.load(record + _PATH + step)
            if (above < 0) & (-1 - above < guess_count):
                above = tl.load(guessed + (-1 - above)).to(tl.int32)
            words += (token == above).to(tl.int32)
        early = tl.load(record + _POSITION) < tl.load(rule + _MIN_LENGTH)
        x = tl.where(early & ((words & _IS_STOP) != 0), x + float("-inf"), x)
        counts, repetition = words & _COUNT_BITS, tl.load(amounts + _REPETITION)
        repeated = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition)
        x = tl.where((words & (_IN_PROMPT + _COUNT_BITS)) != 0, repeated, x)
        x = tl.where(counts > 0, x - tl.load(amounts + _PRESENCE), x)
        x -= counts.to(tl.float32) * tl.load(amounts + _FREQUENCY)
    return x


@triton.jit(do_not_specialize=["slots", "tokens", "counts", "depth", "size"])
def count_tokens(
    rules: tl.tensor,
    state: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    counts: tl.tensor,
    depth: tl.tensor,
    size: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    request = index // depth
    real = index % depth < tl.load(counts + request, index < size, other=0)
    slot = tl.load(slots + request, real, other=0)
    row = tl.load(rules + slot * SLOT_WORDS + _COUNTS_ROW, real, other=-1).to(tl.int64)
    token = tl.load(tokens + index, real, other=-1)
    tl.atomic_add(state + row * VOCAB + token, 1, (row >= 0) & (token >= 0) & (token < VOCAB), sem="relaxed")
