"""A request's own prediction as its proposer."""

import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.errors import RequestError
from engine.rounds.prediction import PredictionCursor
from tests.support.engine import Engine, generation, run_all

TEXT = random.Random(0).choices(range(1000, 1400), k=300)
LINE = [1, 2, 3, 4, 5, 6]


def rounds(prediction, answer, depth=16):
    """The passes that the answer takes after its first token, if every guess is verified."""
    place, done, count = PredictionCursor(prediction), 1, 0
    place.follow(answer[:1])
    while done < len(answer):
        guessed = zip(place.guess(depth).tokens, answer[done:], strict=False)
        right = next((n for n, (a, b) in enumerate([*guessed, (0, None)]) if a != b))
        place.follow(answer[done : done + right + 1])
        done, count = done + right + 1, count + 1
    return count


@pytest.mark.parametrize(
    ("answer", "more"),
    [
        (TEXT, 0),
        ([*TEXT[:100], 7, *TEXT[101:]], 1),
        ([*TEXT[:100], *range(10), *TEXT[100:]], 12),
        (TEXT[:100] + TEXT[180:], 0),
        (TEXT[150:] + TEXT[:150], 5),
        ([*range(20), *TEXT], 21),
    ],
    ids=["the same", "replaced", "inserted", "deleted", "moved", "after a preamble"],
)
def test_a_departure_costs_little_more_than_its_own_tokens(answer, more):
    assert rounds(TEXT, answer) <= 18 + more


def test_of_alike_lines_it_takes_the_next_one():
    prediction = [token for n in range(20) for token in (*LINE, *TEXT[15 * n : 15 * n + 15])]
    place = PredictionCursor(prediction)
    place.follow([*prediction[: 21 * 8], 9, 9, 9, *LINE])
    assert list(place.guess(4).tokens) == TEXT[15 * 8 : 15 * 8 + 4]


def test_it_is_sure_only_while_in_step():
    place = PredictionCursor(TEXT)
    place.follow(TEXT[:40])
    assert min(place.guess(8).confidences) > 0.95
    place.follow([7, 8, 9])
    assert place.guess(8).confidences[0] < 0.3


@given(st.lists(st.integers(0, 3), min_size=1), st.lists(st.lists(st.integers(0, 4))))
def test_it_guesses_only_stretches_of_the_prediction(prediction, pieces):
    place = PredictionCursor(prediction)
    for piece in pieces:
        place.follow(piece)
        assert bytes(place.guess(5).tokens) in bytes(prediction)


@pytest.mark.parametrize("proposers", [None, {"method": "ngram"}], ids=["alone", "beside a lookup"])
@pytest.mark.parametrize("depth", [None, 4])
def test_the_text_stays_the_same_and_the_guesses_are_counted(tiny, proposers, depth):
    engine = Engine(tiny(), proposers).favour_speculation()
    asked, other = (generation([5, 6, 7], 120, depth, temperature=1.0, seed=seed) for seed in (1, 2))
    (plain,) = engine.tokens([asked.prompt], 120, depth=0, temperature=1.0, seed=1)
    prediction = (*plain[:30], 1, 2, 3, *plain[35:70], *plain[80:])
    found, beside = run_all(engine.router, [replace(asked, prediction=prediction), other])
    predicted = found.ending.predicted
    assert found.tokens == plain
    assert 60 < predicted.accepted_tokens < predicted.draft_tokens
    assert beside.ending.predicted.draft_tokens == 0
    assert engine.counts.slices["proposer", "prediction"].accepted_tokens == predicted.accepted_tokens


def test_a_request_can_turn_it_off_or_name_it(tiny):
    engine = Engine(tiny()).favour_speculation()
    (plain,) = engine.tokens([[5, 6]], 20)
    off, named = run_all(
        engine.router,
        [replace(generation([5, 6], 20, *wish), prediction=plain) for wish in ([0], [None, "prediction"])],
    )
    assert off.ending.predicted.draft_tokens == 0 < named.ending.predicted.accepted_tokens
    with pytest.raises(RequestError, match="No proposer 'prediction'"):
        engine.run([[5, 6]], 20, method="prediction")
