"""Counts that can be summed over replicas and subtracted over time. Ratios come only at the end."""

import functools
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, fields

from engine.stats.kinds import KindLimit, TrafficKind

LATENCY_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
BUCKETS = (*map(str, LATENCY_BOUNDS), "+Inf")
CONTEXT_BOUNDS = (128, 512, 2048, 8192, 32768)
TEMPERATURE_BOUNDS = (0, 0.5, 1, 1.5)
PHASES = ("draft", "verify", "transport", "scheduling", "detokenising")
BETWEEN_PASSES = ("transport", "scheduling")  # Detokenising overlaps the next pass.
MAX_TAGS = 32
OTHER_TAGS = "other"


def band(value: float, bounds: tuple[float, ...]) -> str:
    """Returns the label of the bucket that holds `value`, such as `<=512`."""
    return _labels(bounds)[bisect_left(bounds, value)]


@functools.cache
def _labels(bounds: tuple[float, ...]) -> list[str]:
    return [*(f"<={bound}" for bound in bounds), f">{bounds[-1]}"]


def admit_tag(known: set[str], tag: str) -> str:
    """Returns the tag to count under, and adds a new tag to `known` while that has room."""
    if len(known) < MAX_TAGS:
        known.add(tag)
    return tag if tag in known else OTHER_TAGS


def ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator > 0 else None


@dataclass(slots=True)
class Acceptance:
    """Speculative decoding counters. A decode round counts once for each request that took part in it."""

    rounds: int = 0
    tokens: int = 0
    drafts: int = 0  # rounds that proposed at least one token
    draft_tokens: int = 0
    guesses: int = 0  # top guesses that could be checked against the output, whether verified or not
    right_guesses: int = 0
    # The time of decode rounds with speculation on, and what plain decoding would take for their tokens.
    seconds: float = 0.0
    plain_seconds: float = 0.0
    draft_prefill_seconds: float = 0.0  # the part of `seconds` in which a draft read a prompt
    proposed: Counter[int] = field(default_factory=Counter)  # drafts, by the depth of their tree
    accepted: Counter[int] = field(default_factory=Counter)  # drafts, by their accepted tokens
    batch_sizes: int = 0  # the sum of the rounds' batch sizes

    def record(self, nodes: int, depth: int, accepted: int, emitted: int, times: int = 1) -> None:
        self.rounds += times
        self.tokens += times * emitted
        if nodes:
            self.drafts += times
            self.draft_tokens += times * nodes
            self.proposed[depth] += times
            self.accepted[accepted] += times

    def record_draft_prefill(self, seconds: float) -> None:
        self.seconds += seconds
        self.draft_prefill_seconds += seconds

    def add(self, other: "Acceptance", sign: int = 1) -> None:
        for name in (f.name for f in fields(self)):
            ours, theirs = getattr(self, name), getattr(other, name)
            if isinstance(ours, Counter):
                ours.update({key: sign * count for key, count in theirs.items()})
            else:
                setattr(self, name, ours + sign * theirs)

    @property
    def depth(self) -> int:
        return max(+self.proposed, default=0)

    @property
    def accepted_tokens(self) -> int:
        return sum(length * count for length, count in self.accepted.items())

    @property
    def accepted_per_position(self) -> list[int]:
        return self._at_least(self.accepted)

    @property
    def proposed_per_position(self) -> list[int]:
        return self._at_least(self.proposed)

    @property
    def mean_acceptance_length(self) -> float | None:
        return ratio(self.drafts + self.accepted_tokens, self.drafts)

    @property
    def draft_acceptance_rate(self) -> float | None:
        return ratio(self.accepted_tokens, self.draft_tokens)

    @property
    def system_efficiency(self) -> float | None:
        """Tokens emitted over the most that the proposed depths could have given."""
        return ratio(self.drafts + self.accepted_tokens, self.drafts + sum(self.proposed_per_position))

    @property
    def speedup(self) -> float | None:
        return ratio(self.plain_seconds, self.seconds) if self.drafts and self.seconds > 1e-9 else None

    def _at_least(self, lengths: Counter[int]) -> list[int]:
        return [sum(n for length, n in lengths.items() if length > i) for i in range(self.depth)]


@dataclass(slots=True)
class Counts:
    """All of a router's statistics: acceptance in total and by breakdown, named sums and histograms."""

    total: Acceptance = field(default_factory=Acceptance)
    # Keyed by dimension and value, such as ("context_length", "<=512").
    slices: defaultdict[tuple[str, str], Acceptance] = field(default_factory=lambda: defaultdict(Acceptance))
    # Keyed by name and label; the label is empty where a name has none.
    sums: defaultdict[tuple[str, str], float] = field(default_factory=lambda: defaultdict(int))
    # Keyed by traffic kind. Only requests with speculation on are counted here.
    kinds: defaultdict[TrafficKind, Acceptance] = field(default_factory=lambda: defaultdict(Acceptance))

    @classmethod
    def sum(cls, parts: Iterable["Counts"]) -> "Counts":
        result = cls()
        for part in parts:
            result.add(part)
        return result

    def since(self, earlier: "Counts") -> "Counts":
        result = Counts.sum([self])
        result.add(earlier, -1)
        return result

    def add(self, other: "Counts", sign: int = 1) -> None:
        self.total.add(other.total, sign)
        for key, acceptance in other.slices.items():
            self.slices[key].add(acceptance, sign)
        for key, value in other.sums.items():
            self.sums[key] += sign * value
        for kind, acceptance in other.kinds.items():
            self.kinds[kind].add(acceptance, sign)

    def bound_kinds(self, limit: KindLimit) -> None:
        kinds, self.kinds = self.kinds, defaultdict(Acceptance)
        for kind, acceptance in kinds.items():
            self.kinds[limit.admit(kind)].add(acceptance)

    def count(self, name: str, amount: float = 1, label: str = "") -> None:
        self.sums[name, label] += amount

    def observe(self, name: str, seconds: float, times: int = 1) -> None:
        """Adds to a histogram: its buckets are labelled with their upper bounds."""
        self.sums[name, BUCKETS[bisect_left(LATENCY_BOUNDS, seconds)]] += times
        self.sums[name, "sum"] += seconds * times

    def quantile(self, name: str, share: float) -> float | None:
        """Estimates a histogram's quantile by interpolating within a bucket, as Prometheus does."""
        rank, low = share * self.observed(name), 0.0
        if not rank:
            return None
        for high in LATENCY_BOUNDS:
            if rank <= (held := self.get(name, str(high))):
                return low + (high - low) * rank / held
            rank, low = rank - held, high
        return low

    def observed(self, name: str) -> float:
        return sum(self.get(name, bucket) for bucket in BUCKETS)

    def get(self, name: str, label: str = "") -> float:
        return self.sums.get((name, label), 0)

    def labelled(self, name: str) -> dict[str, float]:
        return {label: value for (key, label), value in sorted(self.sums.items()) if key == name}

    def by(self, dimension: str) -> dict[str, Acceptance]:
        return {value: part for (key, value), part in self.slices.items() if key == dimension and part.rounds}
