"""Plans a forward pass through recurrent layers on the host, for torch and for the CPU kernels.

Folding takes a chunk for each sequence, so it waits for the end of a block if the ring has room.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from engine.cache.batch import Span
from engine.cache.block_table import BLOCK_TOKENS
from engine.cache.recurrent import RecurrentCache
from engine.cache.state_slots import NO_SNAPSHOT, RING_PAGES, RING_TOKENS
from engine.device.memory import to_device

_FOLD_SLOTS = 2 * BLOCK_TOKENS  # slots folded into the state at a time, at a quadratic cost
_MAX_CHUNK_SEQUENCES = 64  # in one chunk, which bounds the chunk's memory


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive slots of some sequences, padded to one length, which follow the sequences' states."""

    sequences: torch.Tensor  # the indices of their states
    rows: torch.Tensor  # [sequences, history + slots]: indices into what `RecurrentPlan.exchange` returns
    sees: torch.Tensor  # [sequences, slots, slots]: True for a slot itself and its ancestors
    # [history, sequences, slots]: each slot's nearest ancestors, farthest first, in the flattened `rows`
    earlier: torch.Tensor
    new: torch.Tensor  # [2, rows]: the sequence and slot of each of the pass's own rows
    destinations: torch.Tensor  # [rows]: the index of each of those rows in the pass
    folds: bool  # whether the only sequence's state is replaced by the state after the last slot
    snapshot: int  # another state that receives it, or NO_SNAPSHOT


@dataclass(frozen=True, slots=True)
class _SequenceRows:
    sequence: int
    rows: list[int]  # with the history: a row of the pass, or a later index for a cached row
    parents: tuple[int, ...] = ()


class RecurrentPlan:
    """The chunks that every recurrent layer computes in one pass. Creating a plan advances the cache."""

    def __init__(self, spans: Sequence[Span], cache: RecurrentCache) -> None:
        self.cache, self._device, self._history = cache, cache.rows.device, cache.spec.history
        self._count = sum(len(span.tokens) for span in spans)
        self._old = [0]  # The first cached row that is read stands for every slot before a text's start.
        self.chunks: list[Chunk] = []
        by_length: defaultdict[int, list[_SequenceRows]] = defaultdict(list)
        kept: list[tuple[int, int]] = []
        folded, first_row = cache.folded.tolist(), 0
        for span in spans:
            sequence = cache.page_of[span.blocks[span.start // BLOCK_TOKENS]] // RING_PAGES - 1
            if not span.start:
                cache.states[:, sequence], folded[sequence] = 0, 0
            start = folded[sequence] = self._fold(span, sequence, first_row, folded[sequence])
            rows = self._rows(span, sequence, first_row, start, span.end)
            parents = tuple(span.parents[: max(0, span.end - span.committed_len)])
            by_length[(span.end - start) // BLOCK_TOKENS].append(_SequenceRows(sequence, rows, parents))
            slots = enumerate(rows, start - self._history)
            kept += [(row, _ring_row(sequence, slot)) for slot, row in slots if row < self._count]
            first_row += len(span.tokens)
        for runs in by_length.values():
            for first in range(0, len(runs), _MAX_CHUNK_SEQUENCES):
                self._add(runs[first : first + _MAX_CHUNK_SEQUENCES])
        cache.folded[:] = to_device(folded, self._device, torch.int32)
        self._read, self._written = to_device(self._old, self._device), to_device(kept, self._device).T

    def exchange(self, layer: int, new: torch.Tensor) -> torch.Tensor:
        """Caches a layer's new rows. Returns the new rows, followed by the cached rows that they need."""
        stored = self.cache.rows[self.cache.layer_places[layer], :, : new.shape[1]]
        rows = torch.cat([new.to(stored.dtype), stored[self._read]])
        rows[self._count] = 0
        stored[self._written[1]] = rows[self._written[0]]
        return rows

    def _fold(self, span: Span, sequence: int, first_row: int, start: int) -> int:
        """Plans folding slots into a state that holds `start` tokens. Returns how many it will then hold."""
        last = min(span.end, span.committed_len) - 1
        end = max(start, last // BLOCK_TOKENS * BLOCK_TOKENS)
        end = end if span.end - end + self._history <= RING_TOKENS else last
        assert start <= min(span.start, last) and span.end - end + self._history <= RING_TOKENS
        borders = range((start // BLOCK_TOKENS + 1) * BLOCK_TOKENS, end + 1, BLOCK_TOKENS)
        snapshots = {slot: self.cache.snapshot_of[span.blocks[slot // BLOCK_TOKENS]] for slot in borders}
        cuts = {slot for slot in borders if slot % _FOLD_SLOTS == 0 or snapshots[slot] != NO_SNAPSHOT}
        for first, stop in pairwise(sorted({start, *cuts, end})):
            rows = self._rows(span, sequence, first_row, first, stop)
            self._add([_SequenceRows(sequence, rows)], True, snapshots.get(stop, NO_SNAPSHOT))
        return end

    def _rows(self, span: Span, sequence: int, first_row: int, start: int, end: int) -> list[int]:
        """The rows of these slots and of the history before them."""
        start -= self._history
        old, first_old = range(max(0, start), min(end, span.start)), self._count + len(self._old)
        self._old += [_ring_row(sequence, slot) for slot in old]
        new = range(first_row + max(0, start - span.start), first_row + end - span.start)
        return [*[self._count] * -start, *range(first_old, first_old + len(old)), *new]

    def _add(self, runs: Sequence[_SequenceRows], folds: bool = False, snapshot: int = NO_SNAPSHOT) -> None:
        device, history, width = self._device, self._history, max(len(run.rows) for run in runs)
        # Padding is the row of zeros, so that one sequence's NaN cannot reach another.
        rows = np.array([run.rows + [self._count] * (width - len(run.rows)) for run in runs])
        new = np.stack((rows[:, history:] < self._count).nonzero())
        texts = [len(run.rows) - history - len(run.parents) for run in runs]
        sees, earlier = zip(
            *(
                _ancestry(text, run.parents, width - history, history)
                for text, run in zip(texts, runs, strict=True)
            ),
            strict=True,
        )
        self.chunks.append(
            Chunk(
                to_device([run.sequence for run in runs], device),
                to_device(rows, device),
                to_device(np.stack(sees), device, torch.bool),
                to_device(np.stack(earlier, 1) + np.arange(len(runs))[:, None] * width, device),
                to_device(new, device),
                to_device(rows[new[0], history + new[1]], device),
                folds,
                snapshot,
            )
        )


def _ring_row(sequence: int, slot: int) -> int:
    return (1 + sequence) * RING_TOKENS + slot % RING_TOKENS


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
