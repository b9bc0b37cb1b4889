"""Sums the reports of all routers, in total and over recent time windows, for `/stats` and `/metrics`."""

from collections import deque
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from engine.messages import Occupancy
from engine.samples import LearningStatus
from engine.stats.counts import OTHER_TAGS, Acceptance, Counts, admit_tag
from engine.stats.kinds import KindLimit
from engine.stats.ledger import CountsLedger

WINDOWS = {"1m": 60.0, "10m": 600.0}
LIVE_SECONDS = 6.0  # A router that has been silent for longer is taken to have no requests.


@dataclass(frozen=True, slots=True)
class RouterReport:
    """One router's counts since it started."""

    router: str
    sequence: int
    replica: int
    counts: Counts
    occupancy: Occupancy = Occupancy()
    total_blocks: int = 0
    details: Mapping[str, Any] = field(default_factory=dict)  # settings and costs, as JSON


class ClusterStats:
    """The metrics actor's view of all replicas. No count is lost or doubled when a router is replaced."""

    def __init__(self, store: MutableMapping[str, bytes] | None = None) -> None:
        self.learning: dict[str, LearningStatus] = {}  # of the proposers that learn, by label
        self._giving_way: dict[str, float] = {}  # by label, since when a trainer has been paused for serving
        self._ledger = CountsLedger(Counts.sum, store)
        self._heard: dict[int, tuple[float, RouterReport]] = {}  # the last report of each replica
        self._history: deque[tuple[float, Counts]] = deque()
        # These two breakdowns have names that clients choose, so each counts a limited number of them.
        self._names = {each: set(self.total().by(each)) - {OTHER_TAGS} for each in ("tag", "adapter")}
        self._kinds = KindLimit()
        self.total().bound_kinds(self._kinds)  # This registers the stored kinds with the limit.

    def receive(self, report: RouterReport, now: float) -> None:
        self._bound_names(report.counts)
        report.counts.bound_kinds(self._kinds)
        known = self._ledger.latest(report.router)
        changed = known is None or _served(known) != _served(report.counts)
        if self._ledger.record(report.router, report.replica, report.sequence, report.counts, changed):
            others = {k: own for k, own in self._heard.items() if own[1].router != report.router}
            self._heard = others | {report.replica: (now, report)}

    def live(self, now: float) -> list[RouterReport]:
        """Returns each replica's latest report, if it is recent."""
        return [report for _, (at, report) in sorted(self._heard.items()) if now - at < LIVE_SECONDS]

    def by_replica(self) -> dict[int, Counts]:
        return self._ledger.by_position()

    def total(self) -> Counts:
        replicas = self.by_replica()
        total = Counts.sum(replicas.values())
        total.slices.update({("replica", str(index)): part.total for index, part in replicas.items()})
        return total

    def mark(self, now: float) -> Counts:
        """Takes a snapshot of the totals for `window`. Returns what was added since the last snapshot."""
        waiting = [label for label, each in self.learning.items() if each.state == "giving_way"]
        self._giving_way = {label: self._giving_way.get(label, now) for label in waiting}
        total = self.total()
        added = total.since(self._history[-1][1]) if self._history else Counts()
        self._history.append((now, total))
        while len(self._history) > 1 and now - self._history[1][0] >= max(WINDOWS.values()):
            self._history.popleft()
        return added

    def window(self, seconds: float, now: float) -> Counts:
        marks = [counts for at, counts in self._history if now - at >= seconds]
        start = marks[-1] if marks else self._history[0][1] if self._history else Counts()
        return self.total().since(start)

    def giving_way_seconds(self, label: str, now: float) -> float:
        return now - self._giving_way.get(label, now) if self.learning[label].state == "giving_way" else 0.0

    def _bound_names(self, counts: Counts) -> None:
        # Each router bounds its own names, but routers come and go.
        for dimension, name in [key for key in counts.slices if key[0] in self._names]:
            if name != OTHER_TAGS and admit_tag(self._names[dimension], name) == OTHER_TAGS:
                counts.slices[dimension, OTHER_TAGS].add(counts.slices.pop((dimension, name)))


def _served(counts: Counts) -> tuple[Acceptance, dict[tuple[str, str], float]]:
    """Returns the counts that change only with traffic. `statistics_seconds` grows even when idle."""
    return counts.total, {key: value for key, value in counts.sums.items() if key[0] != "statistics_seconds"}
