"""Sums the cumulative counts of processes that come and go, in bounded memory."""

import pickle
from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import dataclass
from typing import Generic, TypeVar

C = TypeVar("C")

_KEPT_APART = 4  # unmerged sources per position; only the last is alive, but a dead one's report can be late


@dataclass(frozen=True, slots=True)
class _LedgerEntry(Generic[C]):
    position: int
    sequence: int
    counts: C
    turn: int  # increases with each report, to find the oldest source
    absorbed: str | None = None  # in a position's merged entry, the source that was merged last


class CountsLedger(Generic[C]):
    """Keeps each source's latest cumulative counts, so a repeated, late or lost report does no harm.

    A source is a process. A position, such as a replica's number, has one live source at a time, and its
    oldest sources are merged into one entry.
    """

    def __init__(
        self, total: Callable[[Iterable[C]], C], store: MutableMapping[str, bytes] | None = None
    ) -> None:
        """`store` outlives this object, so that a restarted metrics actor continues from the same counts."""
        self._total, self._store = total, {} if store is None else store
        self._entries: dict[str, _LedgerEntry[C]] = {
            key: pickle.loads(own) for key, own in self._store.items()
        }
        self._turn = max((entry.turn for entry in self._entries.values()), default=0)
        for source in [entry.absorbed for entry in self._entries.values() if entry.absorbed]:
            self._forget(source)  # The last writer may have died halfway through a merge.

    def latest(self, source: str) -> C | None:
        return self._entries[source].counts if source in self._entries else None

    def record(self, source: str, position: int, sequence: int, counts: C, keep: bool = True) -> bool:
        """Returns False if a later report is known. With `keep` False, unchanged counts skip the store."""
        known = self._entries.get(source)
        if known and known.sequence > sequence:
            return False
        self._turn += 1
        self._entries[source] = entry = _LedgerEntry(position, sequence, counts, self._turn)
        if known is None or known.position != position or keep:
            self._store[source] = pickle.dumps(entry)
        self._merge(position)
        return True

    def by_position(self) -> dict[int, C]:
        entries = self._entries.values()
        return {
            position: self._total(entry.counts for entry in entries if entry.position == position)
            for position in sorted({entry.position for entry in entries})
        }

    def _merge(self, position: int) -> None:
        entries, merged = self._entries, f"merged-{position}"
        apart = [source for source, own in entries.items() if own.position == position and source != merged]
        if len(apart) > _KEPT_APART:
            oldest = min(apart, key=lambda source: entries[source].turn)
            counts = self._total(entries[source].counts for source in (merged, oldest) if source in entries)
            entries[merged] = _LedgerEntry(position, 0, counts, 0, oldest)
            self._store[merged] = pickle.dumps(entries[merged])
            self._forget(oldest)

    def _forget(self, source: str) -> None:
        if self._entries.pop(source, None):
            del self._store[source]
