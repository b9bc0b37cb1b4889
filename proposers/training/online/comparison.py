"""Decides whether one version of a drafter should replace another, from both replayed on the same requests.

A swap cannot change an answer and can be undone, so it needs no proof. It is made when the expected gain
repays it, and the rule is the same however many copies have been tried before.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from engine.stats.counts import Acceptance

MIN_GAIN = 0.02  # the smallest relative gain that is worth a swap
_LARGE_GAIN = 0.08
_USUAL_DIFFERENCE = 0.05  # the standard deviation of the relative gain, before anything has been measured
_DOUBT_ERRORS = 2.0


@dataclass(frozen=True, slots=True)
class PairedComparison:
    """`serving` and `candidate` are each version's tokens per round."""

    serving: float
    candidate: float
    noise: float  # the standard error of their difference

    @property
    def gain(self) -> float:
        return self.candidate - self.serving

    @property
    def expected_gain(self) -> float:
        """The relative gain to expect on new requests. A noisy measurement is shrunk towards no gain."""
        return self.gain / self.serving / (1 + (self.noise / self.serving / _USUAL_DIFFERENCE) ** 2)

    @property
    def repays_swap(self) -> bool:
        return self.expected_gain >= MIN_GAIN

    @property
    def is_large_gain(self) -> bool:
        return self.gain >= _LARGE_GAIN * self.serving and not self.is_in_doubt

    @property
    def is_in_doubt(self) -> bool:
        """True if more requests could well change the decision."""
        return abs(self.gain - MIN_GAIN * self.serving) < _DOUBT_ERRORS * self.noise


@dataclass(slots=True)
class Evidence:
    """The scores of two versions on the same requests, which may be gathered in several steps."""

    serving: list[Acceptance] = field(default_factory=list)
    candidate: list[Acceptance] = field(default_factory=list)
    groups: list[Hashable] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.groups)

    def add(
        self, serving: Sequence[Acceptance], candidate: Sequence[Acceptance], groups: Sequence[Hashable]
    ) -> None:
        self.serving += serving
        self.candidate += candidate
        self.groups += groups

    @property
    def result(self) -> PairedComparison:
        return compare(self.serving, self.candidate, self.groups)


def compare(
    serving: Sequence[Acceptance], candidate: Sequence[Acceptance], groups: Sequence[Hashable]
) -> PairedComparison:
    """Requests in one group of near-duplicates are averaged, and count once. It needs two groups or more."""
    grouped: dict[Hashable, list[list[list[int]]]] = {}
    for group, *pair in zip(groups, serving, candidate, strict=True):
        grouped.setdefault(group, []).append([[each.tokens, each.rounds] for each in pair])
    tokens, rounds = np.array([np.mean(own, axis=0) for own in grouped.values()]).T  # [drafters, groups]
    rates = tokens.sum(1) / rounds.sum(1)
    # The delta method gives the variance of a ratio of sums from each group's influence on the ratio.
    influence = (tokens - rates[:, None] * rounds) / rounds.mean(1, keepdims=True)
    noise = float((influence[1] - influence[0]).std(ddof=1)) / math.sqrt(len(grouped))
    return PairedComparison(float(rates[0]), float(rates[1]), noise)
