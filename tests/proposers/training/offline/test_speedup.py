import pytest

from engine.stats.counts import Acceptance
from proposers.ngram import NgramOptions
from proposers.training.offline.speedup import estimate_speedup
from proposers.training.replay import RecordedRequest, ReplayResult, replay

FLAT = dict.fromkeys(range(1, 9), 0.01)
STEEP = {rows: 0.01 * rows for rows in range(1, 9)}


def scored(accepted, seconds=0.0, times=25):
    acceptance = Acceptance()
    for count in accepted * times:
        acceptance.record(3, 3, count, count + 1)
    return ReplayResult(3, acceptance, seconds)


def test_a_good_cheap_head_is_worth_serving():
    worth = estimate_speedup(scored([0, 1, 3, 3], 0.003), scored([0, 0, 0, 1]), FLAT)
    assert (worth.worth_serving, worth.best_num_speculative_tokens) == (True, 3)
    assert (worth.predicted_speedup, worth.lookup_speedup) == pytest.approx((2.75 / 1.3, 1.25))


@pytest.mark.parametrize(
    ("head", "lookup", "passes", "advice"),
    [
        (scored([0, 0, 0, 1], 0.006), scored([0]), FLAT, "Serve without it. Its first guess is right 25%"),
        (scored([0, 1, 3, 3], 0.03), scored([0]), FLAT, "Serve without it. More training is unlikely"),
        (scored([0, 1, 3, 3], 0.003), scored([0]), STEEP, "Serve without it. More training is unlikely"),
        (scored([0, 1, 3, 3], 0.003), scored([3, 3, 0]), FLAT, '"ngram"'),
    ],
    ids=["poor guesses", "a slow head", "costly rows", "a better lookup"],
)
def test_a_head_that_is_not_worth_serving_comes_with_what_to_do(head, lookup, passes, advice):
    worth = estimate_speedup(head, lookup, passes)
    assert worth.worth_serving is False and "not worth serving" in worth.verdict
    assert advice in worth.advice


@pytest.mark.parametrize("times", [0, 10])
def test_few_rounds_give_no_verdict(times):
    assert estimate_speedup(scored([3], times=times), scored([0], times=times), FLAT).worth_serving is None


def test_a_lookup_is_replayed_through_rounds_in_which_it_finds_nothing():
    answer = RecordedRequest((1, 2, 3, 4, 5, 9, 1, 2, 3, 4, 7, 8), 5)
    result = replay(NgramOptions().build(), [answer], 3).acceptance
    assert (result.rounds, result.drafts, result.draft_tokens, result.accepted_tokens) == (3, 1, 3, 2)
