"""The cache of recurrent layers (linear attention), and the plan of a forward pass through them.

A recurrent state cannot be rolled back, so draft tokens never enter it. A sequence keeps the state at the
start of its last committed token's block, and a row of inputs for each later slot. Every pass replays the
rows, which move like keys and values. A block is folded into the state once a later token is committed.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from engine.cache.batch import Span, cache_slot
from engine.cache.block_pool import BLOCK_TOKENS
from engine.device.memory import to_device, zeros
from engine.model.kinds import RecurrentSpec

# By layer: the recurrent state and the convolution's history. It is empty at the start of a text.
InitialState = dict[int, tuple[torch.Tensor, torch.Tensor]]

_FOLD_SLOTS = 2 * BLOCK_TOKENS  # slots folded into the state at a time, at a quadratic cost
_MAX_CHUNK_SEQUENCES = 64  # in one chunk, which bounds the chunk's memory


def sequence_bytes(layers: Mapping[int, RecurrentSpec], dtype: torch.dtype) -> int:
    """A sequence needs a state, the state that replaces it, a snapshot, and two blocks of rows."""
    return sum(3 * 4 * each.state + 2 * BLOCK_TOKENS * each.row * dtype.itemsize for each in layers.values())


class RecurrentCache:
    """Holds each sequence's recurrent state, and the rows of its tokens that are not yet in the state."""

    def __init__(
        self, layers: Mapping[int, RecurrentSpec], sequences: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        (shape,) = set(layers.values())
        self.history, self.sequences = shape.history, sequences
        self.initial_states: dict[int, InitialState] = {}
        # The state at the start of a prompt's last block but one, kept for a snapshot until the next pass.
        self.passed: dict[int, InitialState] = {}
        self.layer_places = {layer: place for place, layer in enumerate(layers)}
        self.rows = zeros((len(layers), 2 * sequences * BLOCK_TOKENS, shape.row), dtype, device)
        self._pages: dict[int, int] = {}  # each block's page in `rows`
        self._free = list(reversed(range(2 * sequences)))
        self._forgotten: list[int] = []

    def state_entering(self, block: int) -> InitialState | None:
        return self.initial_states.get(block, self.passed.get(block))

    def forget(self, block: int) -> None:
        """Drops a block's state. Its rows stay until the next pass, as accepted rows may yet be moved out."""
        self.initial_states.pop(block, None)
        self.passed.pop(block, None)
        if block in self._pages:
            self._forgotten.append(block)

    def sweep(self) -> None:
        self._free += [self._pages.pop(block) for block in dict.fromkeys(self._forgotten)]
        self._forgotten.clear()

    def place(self, slot: int) -> int:
        """The index in `rows` of a slot of the whole KV cache. A page is allocated if need be."""
        block, offset = divmod(slot, BLOCK_TOKENS)
        if block not in self._pages:
            if not self._free:  # Large trees can need more than two pages for a sequence.
                pages, more = self.rows.shape[1] // BLOCK_TOKENS, 16
                self.rows = torch.nn.functional.pad(self.rows, (0, 0, 0, more * BLOCK_TOKENS))
                self._free += range(pages, pages + more)
            self._pages[block] = self._free.pop()
        return self._pages[block] * BLOCK_TOKENS + offset

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        places = to_device([list(map(self.place, move)) for move in moves], self.rows.device).T
        self.rows[:, places[1]] = self.rows[:, places[0]]


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive slots of some sequences, padded to one length, with each sequence's initial state."""

    initial_states: Sequence[InitialState]
    rows: torch.Tensor  # [sequences, slots]: indices into what `RecurrentPlan.exchange` returns
    sees: torch.Tensor  # [sequences, slots, slots]: True for a slot itself and its ancestors
    # [history, sequences, slots]: each slot's nearest ancestors, farthest first, for the convolution.
    # The indices count `history` extra rows before each sequence's slots.
    earlier: torch.Tensor
    new: torch.Tensor  # [2, rows]: the sequence and slot of each of the pass's own rows
    destinations: torch.Tensor  # [rows]: the index of each of those rows in the pass
    closing: InitialState | None  # If set, it receives the state after the last slot of the only sequence.


@dataclass(frozen=True, slots=True)
class _SequenceRows:
    initial: InitialState
    rows: list[int]  # a row of the pass, or `~i` for the cached row `RecurrentPlan._old[i]`
    committed_len: int
    parents: tuple[int, ...] = ()


class RecurrentPlan:
    """The chunks that every recurrent layer computes in one pass. Creating a plan advances the cache."""

    def __init__(self, spans: Sequence[Span], cache: RecurrentCache) -> None:
        self._cache, self._device = cache, cache.rows.device
        self._count = sum(len(span.tokens) for span in spans)
        self._old: list[int] = []
        self.chunks: list[Chunk] = []
        cache.sweep()
        cache.passed.clear()
        by_length: defaultdict[int, list[_SequenceRows]] = defaultdict(list)
        kept: list[tuple[int, int]] = []
        first_row = 0
        for span in spans:
            start = (min(span.end, span.committed_len) - 1) // BLOCK_TOKENS * BLOCK_TOKENS
            initial = self._fold_blocks(span, first_row, start)
            rows = self._rows(span, first_row, start, span.end)
            parents = tuple(span.parents[: max(0, span.end - span.committed_len)])
            by_length[len(rows) // BLOCK_TOKENS].append(
                _SequenceRows(initial, rows, len(rows) - len(parents), parents)
            )
            kept += [(row, cache_slot(span.blocks, slot)) for slot, row in enumerate(rows, start) if row >= 0]
            first_row += len(span.tokens)
        for runs in by_length.values():
            for first in range(0, len(runs), _MAX_CHUNK_SEQUENCES):
                self._add(runs[first : first + _MAX_CHUNK_SEQUENCES])
        cache.sweep()
        self._read = to_device(self._old, self._device)
        self._written = to_device([(row, cache.place(slot)) for row, slot in kept], self._device).T

    def exchange(self, layer: int, new: torch.Tensor) -> torch.Tensor:
        """Caches a layer's new rows. Returns the new rows, followed by the cached rows that they need."""
        stored = self._cache.rows[self._cache.layer_places[layer]]
        rows = torch.cat([new.to(stored.dtype), stored[self._read]])
        stored[self._written[1]] = rows[self._written[0]]
        return rows

    def _fold_blocks(self, span: Span, first_row: int, end: int) -> InitialState:
        """Plans folding the sequence's slots before `end` into its state, and returns that state."""
        cache, place = self._cache, min(span.start, end) // BLOCK_TOKENS
        while place and span.blocks[place] not in cache.initial_states:
            place -= 1
        initial = cache.initial_states[span.blocks[place]] if place else {}
        for block in span.blocks[place : end // BLOCK_TOKENS]:
            cache.forget(block)
        start, before_last = place * BLOCK_TOKENS, end - BLOCK_TOKENS
        if start < before_last and span.committed_len <= end + BLOCK_TOKENS:
            initial = self._fold_slots(span, first_row, initial, start, before_last)
            cache.passed[span.blocks[before_last // BLOCK_TOKENS]], start = initial, before_last
        initial = self._fold_slots(span, first_row, initial, start, end)
        cache.initial_states[span.blocks[end // BLOCK_TOKENS]] = initial
        return initial

    def _fold_slots(
        self, span: Span, first_row: int, initial: InitialState, start: int, end: int
    ) -> InitialState:
        """Returns the state at the slot `end` as an empty dict, which each layer fills during the pass."""
        for first in range(start, end, _FOLD_SLOTS):
            rows, closing = self._rows(span, first_row, first, min(end, first + _FOLD_SLOTS)), InitialState()
            self._add([_SequenceRows(initial, rows, len(rows))], closing)
            initial = closing
        return initial

    def _rows(self, span: Span, first_row: int, start: int, end: int) -> list[int]:
        old = [
            self._cache.place(cache_slot(span.blocks, slot)) for slot in range(start, min(end, span.start))
        ]
        rows = [~place for place in range(len(self._old), len(self._old) + len(old))]
        self._old += old
        return rows + [first_row + slot - span.start for slot in range(max(start, span.start), end)]

    def _add(self, runs: Sequence[_SequenceRows], closing: InitialState | None = None) -> None:
        device, history, length = self._device, self._cache.history, max(len(run.rows) for run in runs)
        # Padding repeats a sequence's own row, so that one sequence's NaN cannot reach another.
        rows = np.array([run.rows + run.rows[:1] * (length - len(run.rows)) for run in runs])
        real = np.arange(length) < np.array([len(run.rows) for run in runs])[:, None]
        new = np.stack((real & (rows >= 0)).nonzero())
        sees, earlier = zip(
            *(_ancestry(run.committed_len, run.parents, length, history) for run in runs), strict=True
        )
        starts = np.arange(len(runs))[:, None] * (history + length)
        self.chunks.append(
            Chunk(
                [run.initial for run in runs],
                to_device(np.where(rows < 0, self._count + ~rows, rows), device),
                to_device(np.stack(sees), device, torch.bool),
                to_device(np.stack(earlier, 1) + starts, device),
                to_device(new, device),
                to_device(rows[new[0], new[1]], device),
                closing,
            )
        )


@functools.lru_cache(1024)
def _ancestry(
    committed_len: int, parents: tuple[int, ...], length: int, history: int
) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
    """One sequence's `Chunk.sees` and `Chunk.earlier`."""
    sees, above = np.tri(length, dtype=bool), np.arange(-1, history + length - 1)
    for slot, parent in enumerate(parents, committed_len):
        sees[slot], above[history + slot] = sees[committed_len + parent], history + committed_len + parent
        sees[slot, slot] = True
    earlier, rows = np.empty((history, length), np.int64), np.arange(history, history + length)
    for distance in reversed(range(history)):
        earlier[distance] = rows = above[rows]
    return sees, earlier
