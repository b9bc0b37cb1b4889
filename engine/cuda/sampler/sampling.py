"""The sampler in Triton: three kernels adjust the logits, truncate them, and pick the best tokens.

Each kernel has a program for every chunk of every row, so that one row alone spreads over the GPU. What a
program computes depends on its own row only, and ties go to the lowest token id.
"""

import torch
import triton
import triton.language as tl

from engine.cuda.sampler.penalties import SLOT_WORDS, adjusted, count_tokens
from engine.cuda.sampler.truncation import (
    LIMIT,
    PICKING,
    SHARED_WORDS,
    SLOT,
    TEMPERATURE,
    distances_of,
    min_p_limit,
    truncate,
)
from engine.sampling import tables as layout
from engine.sampling.batch import POSITION, SamplingBatch
from engine.sampling.sampler import Best, Sampler
from engine.sampling.tables import SamplingTables

_CHUNK = 2048
_GROUPS = 16  # The highest logits of this many groups in each chunk tell roughly where `top_k` cuts.
_TILE = 4096  # Truncation bisects this many distances in registers.
_COUNTED = 128  # Each program of a commit counts this many tokens.

_POSITION, _KEYS, _RING = map(tl.constexpr, (POSITION, layout.BLOCK_WORDS, layout.RING))
_NO_TOKEN = tl.constexpr(-0x7FFFFFFF << 32)  # This ranking key is below that of a score of minus infinity.


# Triton compiles a kernel again for each new alignment of an argument, unless that argument is listed here.
@triton.jit(
    do_not_specialize=["records", "record_words", "masks", "mask_count", "guessed", "guess_count", "adjusts"]
)
def _adjust(
    logits: tl.tensor,
    stride: tl.tensor,
    output: tl.tensor,
    rules: tl.tensor,
    state: tl.tensor,
    records: tl.tensor,
    record_words: tl.tensor,
    masks: tl.tensor,
    mask_count: tl.tensor,
    guessed: tl.tensor,
    guess_count: tl.tensor,
    adjusts: tl.tensor,
    chunk_tops: tl.tensor,
    group_tops: tl.tensor,
    shared: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Writes `output` if it `adjusts`, finds the highest logits, and resets the words that a row shares."""
    chunk, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    record, token = records + row * record_words, chunk * CHUNK + tl.arange(0, CHUNK)
    rule = rules + tl.load(record + SLOT) * SLOT_WORDS
    x = tl.load(logits + row * stride + token, token < VOCAB, other=float("-inf"))
    if adjusts != 0:
        x = adjusted(x, token, rule, record, state, masks, mask_count, guessed, guess_count, VOCAB)
        tl.store(output + row * stride + token, x, token < VOCAB)
    # A maximum ignores NaN, so NaN counts as infinity, and a row is sound if its highest logit is finite.
    tops = tl.max(tl.reshape(tl.where(x != x, float("inf"), x), [GROUPS, CHUNK // GROUPS]), 1)
    place = row * tl.num_programs(0) + chunk
    tl.store(group_tops + place * GROUPS + tl.arange(0, GROUPS), tops)
    tl.store(chunk_tops + place, tl.max(tops))
    if chunk == 0:
        word = tl.arange(0, SHARED_WORDS)
        tl.store(
            shared + row * SHARED_WORDS + word, tl.where(word == LIMIT, min_p_limit(rule), 0).to(tl.int64)
        )


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x *= 0x21F0AAAD
    return (x ^ ((x >> 15) & 0x1FFFF)) * 0x735A2D97


@triton.jit
def _noise(token: tl.tensor, key: tl.tensor) -> tl.tensor:
    bits = _mix(token + 1)
    bits = _mix(bits ^ ((bits >> 16) & 0xFFFF) ^ tl.load(key))
    bits = _mix(bits ^ ((bits >> 16) & 0xFFFF) ^ tl.load(key + 1))
    u = tl.minimum((((bits >> 1) & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # For small u, -log(1 - u) comes from its series, because 1 - u would lose the low bits of u.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u / 6)))))
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(1 - u)))


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Turns a float's bits into an integer of the same order, and such an integer back into the bits."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit(do_not_specialize=["records", "record_words", "count"])
def _pick(
    logits: tl.tensor,
    stride: tl.tensor,
    rules: tl.tensor,
    records: tl.tensor,
    record_words: tl.tensor,
    chunk_tops: tl.tensor,
    shared: tl.tensor,
    finalists: tl.tensor,
    tokens: tl.tensor,
    scores: tl.tensor,
    count: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """Each program ranks its chunk's best in `finalists`, and the last of a row to finish merges them."""
    chunk, chunks, row = tl.program_id(0), tl.num_programs(0), tl.program_id(1).to(tl.int64)
    record, token = records + row * record_words, chunk * CHUNK + tl.arange(0, CHUNK)
    rule = rules + tl.load(record + SLOT) * SLOT_WORDS
    temperature = tl.load(rule + TEMPERATURE).to(tl.float32, bitcast=True)
    shared += row * SHARED_WORDS
    chunk_tops += row * chunks
    finalists += row * chunks * count
    each = tl.arange(0, CHUNKS)
    top = tl.max(tl.load(chunk_tops + each, each < chunks, other=float("-inf")))
    sound, limit = tl.abs(top) < float("inf"), tl.load(shared + LIMIT).to(tl.int32)

    score = tl.full([CHUNK], float("-inf"), tl.float32)
    if sound & (temperature == 0):
        score = tl.load(logits + row * stride + token, token < VOCAB, other=float("-inf"))
    elif sound & (distances_of(tl.load(chunk_tops + chunk), top, temperature) <= limit):
        x = tl.load(logits + row * stride + token, token < VOCAB, other=float("-inf"))
        distances = distances_of(x, top, temperature)
        noise = _noise(token, rule + _KEYS + 2 * (tl.load(record + _POSITION) & (_RING - 1)))
        noisy = (noise - distances.to(tl.float32, bitcast=True)) * temperature
        score = tl.where(distances <= limit, noisy, float("-inf"))

    # A ranking key has the score in its high word, with -0 as 0, and the token in its low word.
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))
    keys = (_ordered(bits).to(tl.int64) << 32) | (0x7FFFFFFF - token).to(tl.int64)
    keys = tl.where(token < VOCAB, keys, _NO_TOKEN)
    for rank in range(count):
        highest = tl.max(keys)
        tl.store(finalists + chunk * count + rank, highest)
        keys = tl.where(keys == highest, _NO_TOKEN, keys)

    tl.debug_barrier()
    if tl.atomic_add(shared + PICKING, 1, sem="acq_rel") == chunks - 1:
        heads = each * count
        for rank in range(count):
            offered = tl.load(finalists + heads, each < chunks, other=_NO_TOKEN, cache_modifier=".cg")
            winner = tl.max(offered)
            heads += (offered == winner).to(tl.int32)
            value = _ordered((winner >> 32).to(tl.int32)).to(tl.float32, bitcast=True)
            tl.store(tokens + row * count + rank, 0x7FFFFFFF - (winner & 0x7FFFFFFF))
            tl.store(scores + row * count + rank, tl.where(sound, value, float("nan")))


class TritonSampler(Sampler):
    """Samples with at most three launches, and commits with one."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # The kernels get these in place of a tensor that a batch lacks, and never read them.
        self._no_masks = torch.empty(0, dtype=torch.uint8, device=device)
        self._no_guesses = torch.empty(0, dtype=torch.long, device=device)

    def sample(self, logits: torch.Tensor, tables: SamplingTables, batch: SamplingBatch, count: int) -> Best:
        assert logits.dtype == torch.float32 and batch.records.is_contiguous()
        if logits.stride(1) != 1 or logits.stride(0) < logits.shape[1]:
            logits = logits.clone(memory_format=torch.contiguous_format)
        (rows, vocab), stride, empty = logits.shape, logits.stride(0), logits.new_empty
        tokens, scores = empty((rows, count), dtype=torch.long), empty((rows, count))
        if not rows:
            return tokens, scores
        chunks = -(-vocab // _CHUNK)
        grid, padded_chunks = (chunks, rows), 1 << (chunks - 1).bit_length()
        chunk_tops, group_tops = empty((rows, chunks)), empty((rows, chunks * _GROUPS))
        shared = empty((rows, SHARED_WORDS.value), dtype=torch.long)
        records = batch.records, batch.records.shape[1]
        masks = self._no_masks if batch.masks is None else batch.masks
        guessed = self._no_guesses if batch.guessed is None else batch.guessed
        adjusts = batch.masks is not None or bool(
            batch.needs & (layout.COUNTS | layout.BIAS) and len(tables.state)
        )
        output = empty((rows, stride)) if adjusts else logits
        # With fusion off, the copies of a kernel for different alignments round alike.
        _adjust[grid](
            logits, stride, output, tables.slots, tables.state, *records, masks, len(masks),
            guessed, len(guessed), int(adjusts), chunk_tops, group_tops, shared, vocab, _CHUNK, _GROUPS,
            enable_fp_fusion=False,
        )  # fmt: skip
        if batch.needs & layout.TRUNCATION:
            gathered = empty((rows, chunks * _CHUNK + _TILE), dtype=torch.int32)
            truncate[grid](
                output, stride, tables.slots, *records, chunk_tops, group_tops, shared, gathered,
                vocab, _CHUNK, padded_chunks, _GROUPS, _TILE, num_warps=8, enable_fp_fusion=False,
            )  # fmt: skip
        finalists = empty((rows, chunks, count), dtype=torch.long)
        _pick[grid](
            output, stride, tables.slots, *records, chunk_tops, shared, finalists, tokens, scores, count,
            vocab, _CHUNK, padded_chunks, enable_fp_fusion=False,
        )  # fmt: skip
        return tokens, scores

    def commit(
        self, tables: SamplingTables, slots: torch.Tensor, tokens: torch.Tensor, counts: torch.Tensor
    ) -> None:
        assert slots.is_contiguous() and tokens.is_contiguous() and counts.is_contiguous()
        if len(tables.state) and (size := tokens.numel()):
            count_tokens[(-(-size // _COUNTED),)](
                tables.slots,
                tables.state,
                slots,
                tokens,
                counts,
                tokens.shape[1],
                size,
                tables.vocab_size,
                _COUNTED,
            )
