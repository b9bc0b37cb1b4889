import numpy as np
import pytest
from scipy import stats

from engine.stats.counts import Acceptance
from proposers.training.online.comparison import SIGNIFICANCE, compare, significance_after, upper_tail


def scored(rounds):
    return [Acceptance(rounds=int(own), tokens=48) for own in rounds]


@pytest.mark.parametrize("freedom", [1, 2, 7, 31, 63])
def test_the_tail_is_that_of_students_t(freedom):
    for t in (0.1, 1, 2.5, 6, 40):
        assert upper_tail(t, freedom) == pytest.approx(stats.t.sf(t, freedom), rel=1e-3)


def test_the_chance_is_that_of_a_paired_test_of_the_rounds():
    serving, candidate = [40, 31, 22, 36, 45, 28, 33, 39], [21, 30, 23, 20, 35, 14, 31, 30]
    expected = stats.ttest_rel(serving, candidate, alternative="greater").pvalue
    assert compare(scored(serving), scored(candidate), range(8)).p_value == pytest.approx(expected, rel=1e-3)


def test_the_noise_is_the_spread_of_the_gain():
    generator, results = np.random.default_rng(0), []
    for _ in range(300):
        rounds = generator.integers(14, 36, 32)
        results.append(compare(scored(rounds), scored(rounds + generator.integers(-5, 3, 32)), range(32)))
    assert np.std([r.gain for r in results]) == pytest.approx(np.mean([r.noise for r in results]), rel=0.15)


def test_an_equally_good_copy_rarely_wins_however_often_it_is_tried():
    generator, patient, careless = np.random.default_rng(0), 0, 0
    for _ in range(60):
        rounds = generator.integers(14, 36, 10)
        results = [
            compare(*map(scored, rounds + generator.integers(-5, 6, (2, 10))), range(10)) for _ in range(40)
        ]
        patient += any(result.wins(significance_after(tries)) for tries, result in enumerate(results))
        careless += any(result.wins(SIGNIFICANCE) for result in results)
    assert patient <= 3 and careless >= 20
    assert sum(map(significance_after, range(10_000))) < SIGNIFICANCE


def test_near_duplicates_add_no_certainty():
    serving, candidate = scored([24] * 8), scored([20, 25, 21, 26, 22, 23, 25, 20])
    once = compare(serving, candidate, range(8))
    assert compare(serving * 8, candidate * 8, [*range(8)] * 8) == once and not once.wins(SIGNIFICANCE)
    assert compare(serving * 8, candidate * 8, range(64)).wins(SIGNIFICANCE)


def test_a_sure_gain_must_also_be_worth_a_swap():
    assert not compare(scored([100] * 30), scored([99] * 30), range(30)).wins(SIGNIFICANCE)
    assert compare(scored([100] * 30), scored([97] * 30), range(30)).wins(SIGNIFICANCE)
