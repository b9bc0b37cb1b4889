"""The counts of every router, kept so that nothing is lost or counted twice."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from engine.messages import Occupancy
from engine.stats.counts import MAX_TAGS, OTHER_TAGS, Acceptance, Counts

WINDOWS = {"1m": 60.0, "10m": 600.0}
LIVE_SECONDS = 6.0  # a router that has been silent for longer has no requests


@dataclass(frozen=True, slots=True)
class Report:
    """One router's counts since it started. A repeated or lost report therefore does no harm."""

    router: str
    sequence: int
    replica: int
    counts: Counts
    occupancy: Occupancy = Occupancy()
    total_blocks: int = 0
    details: Mapping[str, Any] = field(default_factory=dict)  # settings and costs, as JSON


class Cluster:
    def __init__(self) -> None:
        self.reports: dict[str, Report] = {}
        self._heard: dict[str, float] = {}
        self._history: deque[tuple[float, Counts]] = deque()
        self._tags: set[str] = set()

    def receive(self, report: Report, now: float | None) -> bool:
        """`now` is None for a report that was stored. Returns whether its counts are news."""
        known = self.reports.get(report.router)
        if known and known.sequence > report.sequence:
            return False
        self._bound_tags(report.counts)
        self.reports[report.router] = report
        if now is not None:
            self._heard[report.router] = now
        return known is None or _served(known.counts) != _served(report.counts)

    def live(self, now: float) -> list[Report]:
        """For each replica the router that was heard last, if that was lately."""
        heard = sorted((at, router) for router, at in self._heard.items() if now - at < LIVE_SECONDS)
        return list({self.reports[router].replica: self.reports[router] for _, router in heard}.values())

    def by_replica(self) -> dict[int, Counts]:
        result: dict[int, Counts] = {}
        for report in self.reports.values():
            result.setdefault(report.replica, Counts()).add(report.counts)
        return dict(sorted(result.items()))

    def total(self) -> Counts:
        replicas = self.by_replica()
        total = Counts.sum(replicas.values())
        total.slices.update({("replica", str(index)): part.total for index, part in replicas.items()})
        return total

    def mark(self, now: float) -> Counts:
        """Remembers the present for later windows. Returns what was added since the last mark."""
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

    def _bound_tags(self, counts: Counts) -> None:
        # Each router bounds its own tags, but routers come and go.
        for tag in [
            value for dimension, value in counts.slices if dimension == "tag" and value != OTHER_TAGS
        ]:
            if len(self._tags) < MAX_TAGS:
                self._tags.add(tag)
            if tag not in self._tags:
                counts.slices["tag", OTHER_TAGS].add(counts.slices.pop(("tag", tag), Acceptance()))


def _served(counts: Counts) -> tuple[Acceptance, dict[tuple[str, str], float]]:
    """What changes only with traffic. Reporting takes time even when there is none."""
    return counts.total, {key: value for key, value in counts.sums.items() if key[0] != "statistics_seconds"}
