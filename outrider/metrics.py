"""Parses the server's Prometheus metrics into the classes that vLLM's `LLM.get_metrics` returns."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.metrics_core import Metric as Family
from prometheus_client.parser import text_string_to_metric_families


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Vector(Metric):
    values: list[int]  # A count for each position of a draft.


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]  # Cumulative counts, by each bucket's upper limit.


def parse_metrics(text: str) -> list[Metric]:
    """Returns only the series that vLLM has too, whose names begin with `vllm:`."""
    families = (family for family in text_string_to_metric_families(text) if family.name.startswith("vllm:"))
    return [metric for family in families for metric in _metrics(family)]


def _metrics(family: Family) -> Iterator[Metric]:
    # The samples of one histogram or vector differ only in their name's ending, and in `le` or `position`.
    series: defaultdict[tuple[tuple[str, str], ...], dict[str, float]] = defaultdict(dict)
    for sample in family.samples:
        labels = dict(sample.labels)
        part = labels.pop("le", None) or labels.pop("position", None) or sample.name.removeprefix(family.name)
        series[tuple(labels.items())][part] = sample.value
    for pairs, values in series.items():
        name, labels = family.name, dict(pairs)
        if family.type == "gauge":
            yield Gauge(name, labels, values[""])
        elif family.type == "histogram":
            count, total = int(values.pop("_count")), values.pop("_sum")
            yield Histogram(name, labels, count, total, {limit: int(n) for limit, n in values.items()})
        elif "_total" in values:
            yield Counter(name, labels, int(values["_total"]))
        else:
            yield Vector(name, labels, [int(values[position]) for position in sorted(values, key=int)])
