"""Linear attention by the gated delta rule, for prompts, chains and trees, with one order for every sum.

Every token takes the same step from its parent's state, whether it is in a prompt, on a branch, or being
folded in after its acceptance. A program keeps some columns of one head's state in its registers. At a fork
it goes back to the committed state and replays the path, so no state is stored for any guess.
"""

import torch
import triton
import triton.language as tl

from engine.cache.block_table import BLOCK_TOKENS
from engine.cache.recurrent import RecurrentCache
from engine.cache.state_slots import RING_TOKENS
from engine.cuda.batch_layout import AttentionMetadata
from engine.cuda.cache_writes import store_rows
from engine.cuda.launch import await_inputs, launch
from engine.cuda.recurrent_inputs import NO_ROW, SPAN_FIELDS, RecurrentInputs
from engine.nn.layers.linear_attention import LinearAttentionLayer

_BLOCK, _RING = tl.constexpr(BLOCK_TOKENS), tl.constexpr(RING_TOKENS)
_MOST_HALVINGS = tl.constexpr(10)
_ROWS = 4  # of one program, in the kernels before and after the recurrence
_COLUMNS = 16  # of a state, for one program of one warp, whose sums then need no shared memory
_SPANS_AT_ONCE = 32  # A graph has room for many more requests than a pass of prompts has.


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["earlier"])
def _convolve(
    projected: tl.tensor,
    rings: tl.tensor,
    weights: tl.tensor,
    earlier: tl.tensor,
    out: tl.tensor,
    rows: int,
    STRIDE: tl.constexpr,
    ROW: tl.constexpr,
    HISTORY: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes one head of queries, keys or values, as projected and as convolved, in the layout of a ring."""
    await_inputs(PDL)
    channels: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    head, col = tl.program_id(1) - 2 * KEY_HEADS, tl.arange(0, PADDED_DIM)[None, :]
    dim = tl.where(head < 0, KEY_DIM, VALUE_DIM)
    channel, inside = 2 * KEY_HEADS * KEY_DIM + head * dim + col, col < dim
    real, total = (row < rows) & inside, tl.zeros([ROWS, PADDED_DIM], tl.float32)
    for tap in tl.static_range(HISTORY):
        source = tl.load(earlier + row * HISTORY + tap, row < rows, other=NO_ROW).to(tl.int64)
        new = tl.load(projected + source * STRIDE + channel, real & (source > NO_ROW), other=0.0)
        old = tl.load(rings + (NO_ROW - source) * ROW + channel, real & (source < NO_ROW), other=0.0)
        weight = tl.load(weights + tap * channels + channel, inside, other=0.0)
        total += tl.where(source < NO_ROW, old, new).to(tl.float32) * weight
    own = tl.load(projected + row * STRIDE + channel, real, other=0.0)
    total += own.to(tl.float32) * tl.load(weights + HISTORY * channels + channel, inside, other=0.0)
    total = total / (1 + tl.exp(-total))
    total = tl.where(head < 0, total * tl.rsqrt(tl.sum(total * total, 1) + 1e-6)[:, None], total)
    tl.store(out + row * ROW + channel, own, real)
    tl.store(out + row * ROW + (ROW - channels) + channel, total.to(out.dtype.element_ty), real)
    gate, is_gate = channels + col * HEADS + head, (row < rows) & (col < tl.where(head < 0, 0, 2))
    tl.store(out + row * ROW + gate, tl.load(projected + row * STRIDE + gate, is_gate), is_gate)


@triton.jit
def _row_at(
    new: tl.tensor, ring: tl.tensor, slot: tl.tensor, start: tl.tensor, ROW: tl.constexpr
) -> tl.tensor:
    row = slot - start
    return tl.where(row >= 0, new + row.to(tl.int64) * ROW, ring + (start + row) % _RING * ROW)


@triton.jit
def _slot_of(
    position: tl.tensor, nodes: tl.tensor, is_moved: tl.tensor, committed_len: tl.tensor
) -> tl.tensor:
    """The slot of the token at a position on a row's path. If the row `is_moved`, `nodes` has that path."""
    is_node = is_moved & (committed_len <= position)
    return tl.where(is_node, committed_len + tl.load(nodes + position, is_node, other=0), position)


@triton.jit
def _value_and_gates(
    row: tl.tensor, value: tl.tensor, is_value: tl.tensor, gate: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.load(row + value, is_value, other=0.0), tl.load(row + gate), tl.load(row + gate + HEADS)


@triton.jit
def _sum_over_keys(terms: tl.tensor) -> tl.tensor:
    """Adds [key_dim, columns] by halves, since the order of a longer `tl.sum` depends on the tensor's layout.

    The last eight keys lie in different threads, which exchange their sums. A gather also keeps the compiler
    from running the whole recurrence a second time, in the layout that suits the store of its results.
    """
    for _ in tl.static_range(_MOST_HALVINGS):
        if terms.shape[0] > 8:
            terms = tl.sum(tl.reshape(terms, [2, terms.shape[0] // 2, terms.shape[1]]), 0)
    key = tl.broadcast_to(tl.arange(0, terms.shape[0])[:, None], terms.shape)
    for level in tl.static_range(3):
        if 1 << level < terms.shape[0]:
            terms += tl.gather(terms, key ^ (1 << level), 0)
    return tl.gather(terms, tl.zeros([1, terms.shape[1]], tl.int32), 0)


@triton.jit
def _delta_step(
    state: tl.tensor, q: tl.tensor, k: tl.tensor, value_and_gates: tl.tensor, rate: tl.tensor, bias: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Adds one token to a [key_dim, columns] state. Returns that state, and the token's [1, columns]."""
    v, strength, x = [each.to(tl.float32) for each in value_and_gates]
    x += bias
    # The logarithm of a number so close to 1 would lose the small one's digits.
    softplus = tl.where(x > 20, x, tl.where(x < -7, tl.exp(x), tl.log(1 + tl.exp(x))))
    state *= tl.exp(rate * softplus)
    state = tl.fma(k, (v - _sum_over_keys(state * k)) * (1 / (1 + tl.exp(-strength))), state)
    return state, _sum_over_keys(state * q)


@triton.jit(
    do_not_specialize=["sequences"], do_not_specialize_on_alignment=["spans", "positions", "paths", "tables"]
)
def _delta_rule(
    new_rows: tl.tensor,
    rings: tl.tensor,
    states: tl.tensor,
    histories: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    positions: tl.tensor,
    paths: tl.tensor,
    tables: tl.tensor,
    snapshot_of: tl.tensor,
    sequences: int,
    ROW: tl.constexpr,
    HISTORY: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    COPIED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Folds the tokens before a span's last committed one, and gives each of the span's rows its result."""
    await_inputs(PDL)
    keys: tl.constexpr = KEY_HEADS * KEY_DIM
    channels: tl.constexpr = 2 * keys + HEADS * VALUE_DIM
    head, key = tl.program_id(1), tl.arange(0, PADDED_KEY_DIM)[:, None]
    col = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_key, is_value = key < KEY_DIM, col < VALUE_DIM
    query = ROW - channels + head // (HEADS // KEY_HEADS) * KEY_DIM + key
    value, gate = ROW - channels + 2 * keys + head * VALUE_DIM + col, channels + head
    rate, bias = tl.load(rates + head), tl.load(biases + head)
    own, real = states + (head * KEY_DIM + key) * VALUE_DIM + col, is_key & is_value
    copied = (head * tl.num_programs(0) + tl.program_id(0)) * COPIED + tl.arange(0, COPIED)
    for index in range(tl.program_id(2), tl.load(spans) + 1, tl.num_programs(2)):
        span = spans + 1 + index * SPAN_FIELDS
        sequence, first_row, table = tl.load(span).to(tl.int64), tl.load(span + 1), tables + tl.load(span + 2)
        folded, start, committed_len, end = (
            tl.load(span + 3), tl.load(span + 4), tl.load(span + 5), tl.load(span + 6),
        )  # fmt: skip
        new, ring = new_rows + first_row.to(tl.int64) * ROW, rings + (1 + sequence) * (_RING * ROW)
        results = out + ((first_row - start).to(tl.int64) * HEADS + head) * VALUE_DIM + col
        last = tl.minimum(end, committed_len) - 1
        is_stored = is_key & (col < tl.where(folded > 0, VALUE_DIM, 0))
        committed = own + sequence * (HEADS * KEY_DIM * VALUE_DIM)
        state = tl.load(committed, is_stored, other=0.0)
        # The first runs of steps each fold one block, and each later run ends in one row of the span.
        blocks, first_slot = (last + _BLOCK - 1) // _BLOCK, tl.maximum(start, last)
        previous = last - 1  # Once the blocks are folded, `state` is the state after this slot.
        for run in range(tl.minimum(folded // _BLOCK, blocks), blocks + end - first_slot):
            folds, border, slot = run < blocks, (run + 1) * _BLOCK, first_slot + tl.maximum(run - blocks, 0)
            position = tl.load(positions + first_row + slot - start)
            # If a row's slot is its position, then so are those of all its ancestors.
            is_moved = (position != slot) & (run >= blocks)
            nodes = tables + tl.load(paths + first_row + slot - start, is_moved, other=0) - committed_len
            lower, upper = tl.maximum(folded, run * _BLOCK), tl.minimum(last, border)
            if run == blocks:
                tl.store(committed, state, real)
                tl.debug_barrier()
            if run >= blocks:
                parent = position - 1
                if is_moved & (parent >= committed_len):
                    parent = committed_len + tl.load(nodes + parent)
                lower, upper = position, position + 1
                if parent != previous:
                    state, lower = tl.load(committed, real, other=0.0), last
                previous = slot
            # Triton fetches queries and keys ahead. The loop fetches the smaller inputs one step ahead.
            row = _row_at(new, ring, _slot_of(lower, nodes, is_moved, committed_len), start, ROW)
            inputs = _value_and_gates(row, value, is_value, gate, HEADS)
            for at in tl.range(lower, upper, num_stages=5):
                source = _slot_of(tl.minimum(at + 1, upper - 1), nodes, is_moved, committed_len)
                ahead = _value_and_gates(_row_at(new, ring, source, start, ROW), value, is_value, gate, HEADS)
                source = _slot_of(at, nodes, is_moved, committed_len)
                q = _row_at(new, ring, source, start, ROW) + query
                q, k = tl.load(q, is_key, other=0.0), tl.load(q + keys, is_key, other=0.0)
                state, result = _delta_step(state, q.to(tl.float32), k.to(tl.float32), inputs, rate, bias)
                inputs, result = ahead, (result * KEY_DIM**-0.5).to(out.dtype.element_ty)
                wanted = tl.where(tl.where(folds, at >= start, at == position), VALUE_DIM, 0)
                tl.store(results + source * (HEADS * VALUE_DIM), result, col < wanted)
            if folds & (border <= last):
                snapshot = tl.load(snapshot_of + tl.load(table + run + 1)).to(tl.int64)
                if snapshot >= 0:
                    tl.store(own + snapshot * (HEADS * KEY_DIM * VALUE_DIM), state, real)
                    for tap in tl.static_range(HISTORY):
                        older = _row_at(new, ring, border - HISTORY + tap, start, ROW) + copied
                        kept = histories + ((snapshot - sequences) * HISTORY + tap) * channels + copied
                        tl.store(kept, tl.load(older, copied < channels), copied < channels)


@triton.jit(do_not_specialize=["count"])
def _gated_norm(
    results: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    count: int,
    epsilon: float,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Normalises each of `count` heads in place, and multiplies it by the SiLU of its gate."""
    await_inputs(PDL)
    each, col = (
        tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None],
        tl.arange(0, PADDED_DIM)[None, :],
    )
    real = (each < count) & (col < DIM)
    x = tl.load(results + each * DIM + col, real, other=0.0).to(tl.float32)
    gate = tl.load(gates + each // HEADS * STRIDE + each % HEADS * DIM + col, real, other=0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / DIM + epsilon)[:, None] * tl.load(weight + col, col < DIM, other=0.0)
    tl.store(results + each * DIM + col, (x * gate / (1 + tl.exp(-gate))).to(results.dtype.element_ty), real)


def attend_linear(
    projected: torch.Tensor,
    layer: LinearAttentionLayer,
    cache: RecurrentCache,
    metadata: AttentionMetadata,
    inputs: RecurrentInputs,
) -> torch.Tensor:
    """As `layer.attend`. The result for a padding row is undefined."""
    spec, cached, place, heads = layer.spec, cache.spec, cache.layer_places[layer.index], layer.heads
    rows, key_heads, rings = len(projected), heads * spec.key_heads // spec.value_heads, cache.rows[place]
    shape = cached.row, cached.history, key_heads, heads, spec.key_dim, spec.value_dim
    padded_keys, padded_values = map(triton.next_power_of_2, (spec.key_dim, spec.value_dim))
    new, out = projected.new_empty(rows, cached.row), projected.new_empty(rows, heads * spec.value_dim)
    launch(
        _convolve, (triton.cdiv(rows, _ROWS), 2 * key_heads + heads),
        projected, rings, layer.conv, inputs.earlier, new, rows, projected.stride(0),
        *shape, max(padded_keys, padded_values), _ROWS, num_warps=2,
    )  # fmt: skip
    parts = triton.cdiv(spec.value_dim, _COLUMNS)
    launch(
        _delta_rule, (parts, heads, min(inputs.most_spans, _SPANS_AT_ONCE)),
        new, rings, cache.states[place], cache.histories[place], layer.rates, layer.decay_bias, out,
        inputs.spans, metadata.positions, metadata.paths, metadata.tables, cache.snapshot_of.on_device,
        cache.sequences, *shape, padded_keys, _COLUMNS,
        triton.next_power_of_2(triton.cdiv(cached.channels, parts * heads)), num_warps=1,
    )  # fmt: skip
    store_rows(new, rings, inputs.ring_rows)  # Only now, since new rows may replace those that were replayed.
    launch(
        _gated_norm, (triton.cdiv(rows * heads, _ROWS),),
        out, projected[:, -out.shape[1] :], layer.norm.weight, rows * heads, layer.norm.epsilon,
        projected.stride(0), heads, spec.value_dim, padded_values, _ROWS, num_warps=2,
    )  # fmt: skip
    return out
