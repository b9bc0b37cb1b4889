"""Tracks which version of a drafter serves and which one should, and keeps the record on disk current."""

import threading
from typing import Any

from msgspec import UNSET, structs

from engine.lessons import Trial
from engine.logs import logger
from proposers.learning.versions import Record, Versions

_CURVE_POINTS = 64


class Succession:
    """Applies the learner's decisions to promote, defer, confirm or roll back a version.

    A decision goes into `record` at once, and into `settled` when the draft workers have swapped versions.
    `record` is what is saved, so a trainer that dies during a swap asks for the same version after a restart.
    """

    def __init__(self, versions: Versions) -> None:
        self._versions, self._lock = versions, threading.Lock()
        self.record = self.settled = versions.claim()
        self._saved: Record | None = None
        self._pruned: Record | None = None

    @property
    def swapping(self) -> bool:
        return self.record.best != self.settled.best

    @property
    def rivals(self) -> list[int]:
        """The versions that an unconfirmed one is checked against: its predecessor and the last confirmed."""
        record = self.settled
        if record.best == record.confirmed:
            return []
        return sorted({record.confirmed, record.kept[-2].number if len(record.kept) > 1 else 0})

    def promote(self, trial: Trial) -> None:
        """Makes the staged weights the best version. If they cannot be saved, OSError changes nothing."""
        self._decide(trial, self.record.with_promoted(self._versions.keep(self.record.latest + 1)))

    def defer(self, trial: Trial) -> None:
        """Saves the staged weights, to be promoted later unless newer ones win. It may raise OSError."""
        version = self._versions.keep(self.record.latest + 1)
        self._decide(trial, deferred=version, tries=self.record.tries + 1)

    def promote_deferred(self) -> None:
        with self._lock:
            self.record = self.record.with_deferred_promoted()

    def decline(self, trial: Trial) -> None:
        self._decide(trial, tries=self.record.tries + 1)

    def confirm(self, trial: Trial) -> None:
        self._decide(trial, confirmed=self.record.best)

    def roll_back(self, trial: Trial, to: int) -> None:
        kept = tuple(each for each in self.record.kept if each.number <= to)
        self._decide(trial, kept=kept, confirmed=to, rollbacks=self.record.rollbacks + 1, deferred=UNSET)

    def mend(self) -> bool:
        """Forgets the versions that are missing or damaged. Returns True if the best version was one."""
        best, mended = self.record.best, self._versions.mend(self.record)
        with self._lock:
            self.record = self.settled = mended
        if not self._versions.holds(mended):
            self._saved = None
        return mended.best != best

    def end_swap(self, version: str | None, succeeded: bool) -> None:
        with self._lock:
            if not self.swapping or version != self._versions.path(self.record.best):
                return
            if not succeeded:
                self.record = structs.replace(self.settled, latest=self.record.latest, deferred=UNSET)
            self.settled = self.record

    def save(self) -> None:
        """Writes the record if it has changed. Old versions are deleted only when no swap is under way."""
        with self._lock:
            record, swapping = self.record, self.swapping
        if self._saved is not record:
            self._versions.save(record)
            self._saved = record
        if self._pruned is not record and not swapping:
            self._versions.tidy(record)
            self._pruned = record

    def _decide(self, trial: Trial, base: Record | None = None, **changes: Any) -> None:
        logger.info(
            "Learning: %s, with %.2f tokens a round against %.2f for version %d, on %d requests.",
            *(trial.outcome.replace("_", " "), trial.candidate, trial.serving, self.record.best),
            trial.scored_on,
        )
        with self._lock:
            curve = (*self.record.curve, trial)[-_CURVE_POINTS:]
            record = structs.replace(base or self.record, curve=curve, **changes)
            if record.best == self.settled.best:
                self.settled = record
            self.record = record
