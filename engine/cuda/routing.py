"""Routes a mixture on the device: chooses each row's experts, groups the rows, and combines the results."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from engine.cuda.launch import await_inputs, launch
from engine.nn.layers.experts import ExpertRouter

_CHUNK = 1024  # the elements that one program handles at a time
FEW_PAIRS = tl.constexpr(128)  # Up to this many, the experts' kernel finds its own pairs.
_NEVER = tl.constexpr(float("-inf"))


@triton.jit
def _first_best(scores: tl.tensor, expert: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """[rows, 1]: the first expert with the highest score. It is a valid id even if the scores are NaN."""
    return tl.min(tl.where(scores == tl.max(scores, 1)[:, None], expert, COUNT - 1), 1)[:, None]


@triton.jit
def _in_best_groups(
    ranked: tl.tensor, expert: tl.tensor, COUNT: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr
) -> tl.tensor:
    """Keeps the experts of the groups whose two best scores have the highest sums."""
    group, sums = expert // (COUNT // GROUPS), tl.full(ranked.shape, _NEVER, tl.float32)
    for index in range(GROUPS):
        own = tl.where(group == index, ranked, _NEVER)
        rest = tl.where(expert == _first_best(own, expert, COUNT), _NEVER, own)
        sums = tl.where(group == index, (tl.max(own, 1) + tl.max(rest, 1))[:, None], sums)
    kept = tl.full(ranked.shape, _NEVER, tl.float32)
    for _ in range(KEPT):
        best = group == _first_best(sums, expert, COUNT) // (COUNT // GROUPS)
        kept, sums = tl.where(best, ranked, kept), tl.where(best, _NEVER, sums)
    return kept


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["slots"])
def _route(
    logits: tl.tensor,
    sway: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    shares: tl.tensor,
    chosen: tl.tensor,
    rows: int,
    scale: float,
    COUNT: tl.constexpr,
    PADDED_COUNT: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    PADDED_PER_TOKEN: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    NORMALISE: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert, place = tl.arange(0, PADDED_COUNT)[None, :], tl.arange(0, PADDED_PER_TOKEN)[None, :]
    ranked = tl.load(logits + tl.minimum(row, rows - 1) * COUNT + expert, expert < COUNT, other=_NEVER)
    if sway is None:
        scores = tl.exp(ranked - tl.max(ranked, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    else:
        scores = 1 / (1 + tl.exp(-ranked))
        ranked = scores + tl.load(sway + expert, expert < COUNT, other=_NEVER)
        ranked = _in_best_groups(ranked, expert, COUNT, GROUPS, KEPT)
    ids = tl.full([ROWS, PADDED_PER_TOKEN], 0, tl.int32)
    weights = tl.full([ROWS, PADDED_PER_TOKEN], 0, tl.float32)
    for index in range(PER_TOKEN):
        best = _first_best(ranked, expert, COUNT)
        score = tl.sum(tl.where(expert == best, scores, 0.0), 1)[:, None]
        ids, weights = tl.where(place == index, best, ids), tl.where(place == index, score, weights)
        ranked = tl.where(expert == best, _NEVER, ranked)
    if NORMALISE:
        weights /= tl.sum(weights, 1)[:, None] + 1e-20
    if scales is None:
        weights *= scale
    else:
        weights *= tl.load(scales + ids)
    real, where = (row < rows) & (place < PER_TOKEN), row * PER_TOKEN + place
    tl.store(shares + where, weights.to(shares.dtype.element_ty), real)
    tl.store(chosen + where, tl.where(tl.load(slots + row, row < rows, other=-1) >= 0, ids, COUNT), real)


def route(
    router: ExpertRouter, logits: torch.Tensor, slots: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `router.route`. A padding row gets the id after the last expert's, so no weights are read for it."""
    spec, rows, padded = router.spec, len(logits), triton.next_power_of_2(router.spec.count)
    shares, chosen = (logits.new_empty(rows, spec.per_token, dtype=each) for each in (dtype, torch.int32))
    together = max(1, 128 // padded)
    launch(
        _route, (triton.cdiv(rows, together),),
        logits, router.sway, router.scales, slots, shares, chosen, rows, float(spec.scale),
        spec.count, padded, spec.per_token, triton.next_power_of_2(spec.per_token),
        spec.groups, spec.kept_groups, spec.normalise, together, num_warps=1,
    )  # fmt: skip
    return shares, chosen


@triton.jit(do_not_specialize=["pairs"])
def _group_pairs(
    chosen: tl.tensor, order: tl.tensor, starts: tl.tensor, pairs: int, CHUNK: tl.constexpr, PDL: tl.constexpr
) -> None:
    """Each program counts the pairs of earlier experts, and lists its own expert's pairs after those."""
    await_inputs(PDL)
    expert, offset, start = tl.program_id(0), tl.arange(0, CHUNK), 0
    for first in range(0, pairs, CHUNK):
        ids = tl.load(chosen + first + offset, first + offset < pairs, other=1 << 30)
        start += tl.sum((ids < expert).to(tl.int32), 0)
    tl.store(starts + expert, start)
    for first in range(0, pairs, CHUNK):
        own = (tl.load(chosen + first + offset, first + offset < pairs, other=-1) == expert).to(tl.int32)
        tl.store(order + start + tl.cumsum(own, 0) - 1, first + offset, own != 0)
        start += tl.sum(own, 0)


class ExpertPairs(NamedTuple):
    """The (row, expert) pairs that the routing chose. Many pairs are also sorted by expert."""

    chosen: torch.Tensor  # [pairs]: each pair's expert
    order: torch.Tensor | None = None  # [pairs]: indices into `chosen`
    starts: torch.Tensor | None = None  # [experts + 1]: where each expert's pairs begin in `order`

    @classmethod
    def of(cls, chosen: torch.Tensor, count: int) -> "ExpertPairs":
        if len(chosen := chosen.flatten()) <= FEW_PAIRS.value:
            return cls(chosen)
        order, starts = (chosen.new_empty(size, dtype=torch.int32) for size in (chosen.numel(), count + 1))
        launch(_group_pairs, (count + 1,), chosen, order, starts, len(order), _CHUNK)
        return cls(chosen, order, starts)


@triton.jit(do_not_specialize=["rows"])
def _combine(
    results: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real, total = (row < rows) & (col < WIDTH), tl.full([ROWS, COLUMNS], 0, tl.float32)
    for place in tl.static_range(PER_TOKEN):
        pair = row * PER_TOKEN + place
        result = tl.load(results + pair * WIDTH + col, real, other=0.0).to(tl.float32)
        total += result * tl.load(shares + pair, row < rows, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + col, total.to(out.dtype.element_ty), real)


def combine(results: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    """Adds each row's results, [pairs, width], weighted by their shares and in the order of its choices."""
    (rows, per_token), width = shares.shape, results.shape[1]
    out, columns = results.new_empty(rows, width), min(_CHUNK, triton.next_power_of_2(width))
    launch(
        _combine, (triton.cdiv(rows, _CHUNK // columns), triton.cdiv(width, columns)),
        results, shares, out, rows, width, per_token, _CHUNK // columns, columns,
    )  # fmt: skip
    return out
