"""A paired t-test of whether one version of a drafter beats another, on the same replayed requests."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engine.stats.counts import Acceptance

# The probability of promoting a version that is no better, summed over the attempts since the last promotion.
SIGNIFICANCE = 0.02
MIN_GAIN = 0.02  # the smallest relative gain that is worth a swap


@dataclass(frozen=True, slots=True)
class PairedComparison:
    """The result of the test. `serving` and `candidate` are each version's tokens per round."""

    serving: float
    candidate: float
    noise: float  # the standard error of their difference
    p_value: float  # the probability of so clear a gain if the two versions were equally good

    @property
    def gain(self) -> float:
        return self.candidate - self.serving

    def wins(self, significance: float) -> bool:
        """True if the candidate's gain is both statistically significant and worth a swap."""
        return self.gain >= MIN_GAIN * self.serving and self.p_value < significance


def significance_after(tries: int) -> float:
    """Returns the significance level for the next attempt. All these levels sum to `SIGNIFICANCE`."""
    return SIGNIFICANCE / ((tries + 1) * (tries + 2))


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
    # Under the null hypothesis both versions have the pooled rate, so the test is on the tokens beyond it.
    excess = tokens - tokens.sum() / rounds.sum() * rounds
    leads = excess[1] - excess[0]
    p_value = upper_tail(leads.mean() / max(_standard_error(leads), 1e-12), len(grouped) - 1)
    return PairedComparison(
        float(rates[0]), float(rates[1]), _standard_error(influence[1] - influence[0]), p_value
    )


def _standard_error(values: NDArray[np.float64]) -> float:
    return float(values.std(ddof=1)) / math.sqrt(len(values))


def upper_tail(t: float, freedom: int) -> float:
    """Returns P(T > t) for Student's t distribution, by integrating over `atan(t / sqrt(freedom))`."""
    begin, steps = math.atan(t / math.sqrt(freedom)), 2000
    step = (math.pi / 2 - begin) / steps
    area = float((np.cos(begin + step * (np.arange(steps) + 0.5)) ** (freedom - 1)).sum()) * step
    return area * math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(math.pi)
