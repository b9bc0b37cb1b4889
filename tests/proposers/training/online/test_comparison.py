import numpy as np
import pytest

from engine.stats.counts import Acceptance
from proposers.training.online.comparison import PairedComparison, compare


def scored(rounds):
    return [Acceptance(rounds=int(own), tokens=48) for own in rounds]


def test_the_noise_is_the_spread_of_the_gain():
    generator, results = np.random.default_rng(0), []
    for _ in range(300):
        rounds = generator.integers(14, 36, 32)
        results.append(compare(scored(rounds), scored(rounds + generator.integers(-5, 3, 32)), range(32)))
    assert np.std([r.gain for r in results]) == pytest.approx(np.mean([r.noise for r in results]), rel=0.15)


@pytest.mark.parametrize(
    ("candidate", "noise", "repays", "in_doubt", "is_large"),
    [
        (2.61, 0.1, False, True, False),
        (2.69, 0.1, False, True, False),
        (2.87, 0.1, True, False, True),
        (2.87, 0.4, False, True, False),
        (2.69, 0.01, True, False, False),
        (2.63, 0.001, False, False, False),
        (2.3, 0.1, False, False, False),
    ],
)
def test_a_swap_needs_an_expected_gain_and_no_proof(candidate, noise, repays, in_doubt, is_large):
    result = PairedComparison(2.61, candidate, noise)
    assert (result.repays_swap, result.is_in_doubt, result.is_large_gain) == (repays, in_doubt, is_large)


def test_over_copies_of_every_quality_the_rule_takes_most_of_the_gain_on_offer():
    generator = np.random.default_rng(0)
    gains = generator.normal(0, 0.05, 2000)
    measured = 2.5 * (1 + gains) + generator.normal(0, 0.08, 2000)
    taken = np.array([PairedComparison(2.5, each, 0.08).repays_swap for each in measured])
    assert gains[taken].sum() > 0.7 * gains[gains > 0].sum() and (gains[taken] < -0.02).mean() < 0.05


def test_near_duplicates_add_no_certainty():
    serving, candidate = scored([24] * 8), scored([20, 25, 21, 26, 22, 23, 25, 20])
    once = compare(serving, candidate, range(8))
    assert compare(serving * 8, candidate * 8, [*range(8)] * 8) == once
    assert compare(serving * 8, candidate * 8, range(64)).noise < once.noise / 2
