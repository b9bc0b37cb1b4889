"""HTTP requests, counted by each ingress and summed over all of them."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, MutableMapping
from dataclasses import dataclass, field
from typing import NamedTuple

from engine.stats.counts import LATENCY_BOUNDS
from engine.stats.ledger import CountsLedger


class HttpSeries(NamedTuple):
    handler: str  # the route's path template
    method: str
    status: int


@dataclass(slots=True)
class Durations:
    buckets: Counter[int] = field(default_factory=Counter)  # request counts, by index in LATENCY_BOUNDS
    seconds: float = 0.0


@dataclass(slots=True)
class HttpCounts:
    series: defaultdict[HttpSeries, Durations] = field(default_factory=lambda: defaultdict(Durations))
    requests: int = 0

    @classmethod
    def sum(cls, parts: Iterable["HttpCounts"]) -> "HttpCounts":
        result = cls()
        for part in parts:
            result.requests += part.requests
            for series, durations in part.series.items():
                result.series[series].buckets.update(durations.buckets)
                result.series[series].seconds += durations.seconds
        return result

    def observe(self, series: HttpSeries, seconds: float) -> None:
        durations = self.series[series]
        durations.buckets[bisect_left(LATENCY_BOUNDS, seconds)] += 1
        durations.seconds += seconds
        self.requests += 1


class IngressStats:
    """Sums the HTTP counts that the ingresses report, including those of ingresses that have died."""

    def __init__(self, store: MutableMapping[str, bytes] | None = None) -> None:
        self._ledger = CountsLedger(HttpCounts.sum, store)

    def receive(self, ingress: str, position: int, counts: HttpCounts) -> None:
        self._ledger.record(ingress, position, counts.requests, counts)

    def total(self) -> HttpCounts:
        return HttpCounts.sum(self._ledger.by_position().values())
