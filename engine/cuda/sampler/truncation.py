"""Finds where `top_k` and `top_p` cut a row, with no sort.

A token's distance is (the row's highest logit - its own) / temperature. It is never negative, so distances
are ordered by their bits, and truncation keeps the tokens up to a limit. Many programs gather the distances
that could be within the limit, and the last of them to finish finds it by bisection. Probabilities are summed
as integers, so the order in which programs run changes nothing.
"""

import triton
import triton.language as tl

from engine.cuda.sampler.penalties import SLOT_WORDS
from engine.sampling import batch, tables

# A row's programs share these int64 words. GATHERING and PICKING count the programs that have finished.
SHARED_WORDS = tl.constexpr(8)
LIMIT, _SIZE, _MASS, _GATHERING, PICKING = map(tl.constexpr, range(5))

SLOT, TEMPERATURE, FLOOR = map(tl.constexpr, (batch.SLOT, tables.TEMPERATURE, tables.FLOOR))
_TOP_K, _TOP_P = tl.constexpr(tables.TOP_K), tl.constexpr(tables.TOP_P)
_INFINITE = tl.constexpr(0x7F800000)  # the bits of a forbidden token's distance
_UNIT_MASS = tl.constexpr(2.0**40)  # The highest logit has this mass, so 2**22 masses fit in an int64.
_WIDEST_GAP = tl.constexpr(64.0)


@triton.jit
def distances_of(x: tl.tensor, top: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.abs(tl.div_rn(top - x, temperature)).to(tl.int32, bitcast=True)


@triton.jit
def min_p_limit(rule: tl.tensor) -> tl.tensor:
    """The limit that `min_p` sets. It is finite, so forbidden tokens and padding are beyond it."""
    floor = tl.load(rule + FLOOR).to(tl.float32, bitcast=True)
    return tl.where(floor > 0, -1, tl.minimum(tl.abs(floor).to(tl.int32, bitcast=True), _INFINITE - 1))


@triton.jit
def _masses(distances: tl.tensor) -> tl.tensor:
    return (tl.exp(-distances.to(tl.float32, bitcast=True)) * _UNIT_MASS).to(tl.int64)


@triton.jit
def _tally(gathered: tl.tensor, size: tl.tensor, limit: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Returns the number and the mass of the distances up to `limit`."""
    counts, masses = tl.full([TILE], 0, tl.int32), tl.full([TILE], 0, tl.int64)
    for start in range(0, size, TILE):
        index = start + tl.arange(0, TILE)
        distances = tl.load(gathered + index, index < size, other=_INFINITE, cache_modifier=".cg")
        counts += (distances <= limit).to(tl.int32)
        masses += tl.where(distances <= limit, _masses(distances), 0)
    return tl.sum(counts), tl.sum(masses)


@triton.jit
def _nearest_limit(
    gathered: tl.tensor,
    size: tl.tensor,
    spare: tl.tensor,
    far: tl.tensor,
    needed: tl.tensor,
    BY_MASS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Returns the least limit that keeps `needed` tokens or mass, or `far` if none up to `far` does."""
    # The limit is between `near` and `far`. There are `ahead` distances before `near`, which weigh `before`.
    near, ahead, before = tl.full([], 0, tl.int32), tl.full([], 0, tl.int32), tl.full([], 0, tl.int64)
    within, steps = size, tl.full([], 0, tl.int32)
    while (within - ahead > TILE) & (near < far):
        # Halving the values narrows a usual row fastest, and halving the bits is sure to end.
        low = near.to(tl.float32, bitcast=True)
        halfway = low + tl.minimum((far.to(tl.float32, bitcast=True) - low) * 0.5, low + 8)
        middle = tl.where(steps < 8, halfway.to(tl.int32, bitcast=True), near + ((far - near) >> 1))
        middle = tl.minimum(middle, far - 1)
        count, weight = _tally(gathered, size, middle, TILE)
        if not BY_MASS:
            weight = count.to(tl.int64)
        if weight >= needed:
            far, within = middle, count
        else:
            near, ahead, before = middle + 1, count, weight
        steps += 1

    # The distances that are still in question now fit in registers, unless they are all the same.
    held = tl.full([], 0, tl.int32)
    tl.debug_barrier()
    for start in range(0, size, TILE):
        index = start + tl.arange(0, TILE)
        own = tl.load(gathered + index, index < size, other=_INFINITE, cache_modifier=".cg")
        undecided = (own >= near) & (own <= far)
        place = held + tl.cumsum(undecided.to(tl.int32), 0) - 1
        tl.store(spare + place, own, undecided & (place < TILE))
        held += tl.sum(undecided.to(tl.int32))
    tl.debug_barrier()
    lane = tl.arange(0, TILE)
    distances = tl.load(spare + lane, lane < held, other=_INFINITE, cache_modifier=".cg")
    weights = _masses(distances) if BY_MASS else tl.full([TILE], 1, tl.int32)
    while near < far:
        pivot = near + ((far - near) >> 1)
        enough = before + tl.sum(tl.where(distances <= pivot, weights, 0)) >= needed
        near, far = tl.where(enough, near, pivot + 1), tl.where(enough, pivot, far)
    return far


@triton.jit
def _top_k_bound(gaps: tl.tensor, top_k: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """A limit that keeps at least `top_k` tokens, since it keeps the highest token of that many groups."""
    low, high = tl.full([], 0, tl.float32), tl.full([], _WIDEST_GAP, tl.float32)
    for _ in range(8):
        middle = (low + high) * 0.5
        enough = tl.sum((gaps <= middle).to(tl.int32)) >= top_k
        low, high = tl.where(enough, low, middle), tl.where(enough, middle, high)
    return tl.where(high < _WIDEST_GAP, tl.div_rn(high, temperature).to(tl.int32, bitcast=True), _INFINITE)


@triton.jit(do_not_specialize=["records", "record_words"])
def truncate(
    logits: tl.tensor,
    stride: tl.tensor,
    rules: tl.tensor,
    records: tl.tensor,
    record_words: tl.tensor,
    chunk_tops: tl.tensor,
    group_tops: tl.tensor,
    shared: tl.tensor,
    gathered: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Narrows each row's LIMIT. `gathered` is scratch, [rows, chunks * CHUNK + TILE]."""
    chunk, chunks, row = tl.program_id(0), tl.num_programs(0), tl.program_id(1).to(tl.int64)
    rule = rules + tl.load(records + row * record_words + SLOT) * SLOT_WORDS
    amounts = rule.to(tl.pointer_type(tl.float32))
    temperature, top_p = tl.load(amounts + TEMPERATURE), tl.load(amounts + _TOP_P)
    top_k = tl.load(amounts + _TOP_K).to(tl.int32)
    each = tl.arange(0, CHUNKS)
    top = tl.max(tl.load(chunk_tops + row * chunks + each, each < chunks, other=float("-inf")))
    if ((top_k < VOCAB) | (top_p < 1)) & (tl.abs(top) < float("inf")):
        shared += row * SHARED_WORDS
        gathered += row * (chunks * CHUNK + TILE)
        token = chunk * CHUNK + tl.arange(0, CHUNK)
        x = tl.load(logits + row * stride + token, token < VOCAB, other=float("-inf"))
        distances, limit = distances_of(x, top, temperature), min_p_limit(rule)
        if top_k < VOCAB:
            group = tl.arange(0, CHUNKS * GROUPS)
            tops = tl.load(group_tops + row * chunks * GROUPS + group, group < chunks * GROUPS, float("-inf"))
            bound = _top_k_bound(top - tops, top_k, temperature)
        else:
            own_mass = tl.sum(tl.where(distances <= limit, _masses(distances), 0))
            tl.atomic_add(shared + _MASS, own_mass, sem="relaxed")
            # Even a whole vocabulary at this distance has less mass than `top_p` leaves out.
            bound = (tl.log(VOCAB / (1 - tl.maximum(top_p, 0.0))) + 0.125).to(tl.int32, bitcast=True)
        limit = tl.minimum(limit, bound)
        near = (distances <= limit).to(tl.int32)
        number = tl.sum(near)
        if number > 0:
            first = tl.atomic_add(shared + _SIZE, number.to(tl.int64), sem="relaxed")
            tl.store(gathered + first + tl.cumsum(near, 0) - 1, distances, near != 0)

        # One thread does the atomic addition, so the barrier puts the other threads' stores before it.
        tl.debug_barrier()
        if tl.atomic_add(shared + _GATHERING, 1, sem="acq_rel") == chunks - 1:
            size = tl.load(shared + _SIZE, cache_modifier=".cg").to(tl.int32)
            mass, spare = tl.load(shared + _MASS, cache_modifier=".cg"), gathered + chunks * CHUNK
            if top_k < VOCAB:
                limit = _nearest_limit(gathered, size, spare, limit, top_k, False, TILE)
                mass = _tally(gathered, size, limit, TILE)[1]
            if top_p < 1:
                needed = tl.ceil(mass.to(tl.float64) * tl.maximum(top_p, 0.0).to(tl.float64)).to(tl.int64)
                limit = _nearest_limit(gathered, size, spare, limit, needed, True, TILE)
            tl.store(shared + LIMIT, limit.to(tl.int64))
