"""Tracks which version of a drafter serves and which one should, and keeps the record on disk current."""

import threading
from typing import Any

from msgspec import UNSET, structs

from engine.logs import logger
from engine.samples import LearningTrial
from proposers.training.online.version_store import LearningRecord, VersionStore

_CURVE_POINTS = 64


class VersionManager:
    """Applies the learner's decisions to promote, defer, confirm or roll back a version.

    A decision goes into `record` at once, and into `settled` when the draft workers have swapped versions.
    `record` is what is saved, so a trainer that dies during a swap asks for the same version after a restart.
    """

    def __init__(self, versions: VersionStore) -> None:
        self._versions, self._lock = versions, threading.Lock()
        self.record = self.settled = versions.claim()
        self._saved: LearningRecord | None = None
        self._pruned: LearningRecord | None = None

    @property
    def swapping(self) -> bool:
        return self.record.best != self.settled.best

    @property
    def baselines(self) -> list[int]:
        """The versions that an unconfirmed one is checked against: its predecessor and the last confirmed."""
        record = self.settled
        if record.best == record.confirmed:
            return []
        return sorted({record.confirmed, record.kept[-2].number if len(record.kept) > 1 else 0})

    def promote(self, trial: LearningTrial) -> None:
        """Makes the staged weights the best version. If they cannot be saved, OSError changes nothing."""
        self._decide(trial, self.record.with_promoted(self._versions.keep(self.record.latest + 1)))

    def defer(self, trial: LearningTrial) -> None:
        """Saves the staged weights, to be promoted later unless newer ones win. It may raise OSError."""
        version = self._versions.keep(self.record.latest + 1)
        self._decide(trial, deferred=version)

    def promote_deferred(self) -> None:
        with self._lock:
            self.record = self.record.with_deferred_promoted()

    def decline(self, trial: LearningTrial) -> None:
        self._decide(trial)

    def confirm(self, trial: LearningTrial) -> None:
        self._decide(trial, confirmed=self.record.best)

    def roll_back(self, trial: LearningTrial, to: int) -> None:
        kept = tuple(each for each in self.record.kept if each.number <= to)
        self._decide(trial, kept=kept, confirmed=to, rollbacks=self.record.rollbacks + 1, deferred=UNSET)

    def repair(self) -> bool:
        """Forgets the versions that are missing or damaged. Returns True if the best version was one."""
        best, repaired = self.record.best, self._versions.repair(self.record)
        with self._lock:
            self.record = self.settled = repaired
        if not self._versions.holds(repaired):
            self._saved = None
        return repaired.best != best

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
            self._versions.prune(record)
            self._pruned = record

    def _decide(self, trial: LearningTrial, base: LearningRecord | None = None, **changes: Any) -> None:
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
