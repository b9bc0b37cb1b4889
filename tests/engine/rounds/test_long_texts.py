"""No text is so long that a lookup holds up a round. Work is counted, never timed."""

import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.controller.proposer_handle import LOOKUP_TOKENS, HandleOptions, ProposerHandle
from engine.messages import Ask, Budget, Sampling
from engine.requests.request import Request
from engine.rounds import ngrams, prediction
from engine.rounds.ngrams import NgramIndex
from engine.rounds.prediction import PredictionCursor, PredictionProposer
from proposers.ngram import NgramOptions
from proposers.suffix import HISTORY_TOKENS, SuffixOptions, SuffixProposer
from tests.support.engine import generation, run_all
from tests.support.models import byte_tokenizer
from tests.support.scripted import scripted_router, truth

TEXT = tuple(random.Random(0).choices(range(1000, 50000), k=128_000))


@pytest.mark.parametrize("method", ["ngram", "suffix", "prediction"])
def test_long_prompts_are_read_in_slices_while_a_short_one_has_its_guesses(method):
    tokenizer, guess = byte_tokenizer(), TEXT[5008:5012]
    prompts = [TEXT + TEXT[5000:5008]] * 4 + [TEXT[5000:5100] + TEXT[5000:5008]]
    *crowd, short = requests = [
        Request(replace(generation(prompt, 9), prediction=guess), 9, tokenizer) for prompt in prompts
    ]
    options = {"ngram": NgramOptions(), "suffix": SuffixOptions()}.get(method)
    proposer = (
        options.build() if options else PredictionProposer({request.id: request for request in requests})
    )
    read, propose = [], proposer.propose
    proposer.propose = lambda asks: (read.append(sum(len(ask.tokens) for ask in asks)), propose(asks))[1]
    handle, before = (
        ProposerHandle(HandleOptions(method, method), proposer),
        len(ngrams._shared),
    )

    rounds = [handle.propose(dict.fromkeys(requests, Budget(4))).trees for _ in range(64)]

    trees = rounds
    assert max(read) < 2 * LOOKUP_TOKENS
    assert all(own[short.id].tokens == guess for own in trees)
    assert all(trees[-1][request.id].tokens == guess for request in crowd)
    assert {own[crowd[-1].id].tokens for own in trees if crowd[-1].id in own} == {(), guess}
    assert len(ngrams._shared) - before == (16 if options else 0)  # one index serves the four
    handle.release([request.id for request in requests])
    assert len(ngrams._shared) == before


def test_a_request_decodes_while_its_prompt_is_indexed(monkeypatch):
    monkeypatch.setattr("engine.controller.proposer_handle.LOOKUP_TOKENS", 300)
    router, _ = scripted_router()
    router.set_handles([ProposerHandle(HandleOptions("ngram", "ngram", 4), NgramOptions().build())])
    answer = [truth(1, 3000 + place) for place in range(60)]
    (output,) = run_all(router, [generation([1, *answer[:38], *[95] * 2961], 60)])
    counts = output.ending.acceptance
    assert list(output.tokens) == answer
    assert 15 < counts.accepted_tokens < min(30, counts.draft_tokens)


@given(st.integers(0, 99), st.lists(st.sampled_from([1, 7, 256, 300]), min_size=1, max_size=4))
def test_the_latest_places_are_found_however_the_text_arrived(seed, pieces):
    index, luck = NgramIndex((1, 3, 8), 4), random.Random(seed)
    for piece in pieces:
        index.extend(luck.choices([0, 1, 150_000], [5, 1, 1], k=piece))
    text = index.tokens
    for length in (1, 3, 8):
        places = [end for end in range(length, len(text)) if text[end - length : end] == text[-length:]]
        assert list(index.places(text, length)) == places[::-1][:4]


def test_the_cache_of_responses_is_filled_and_emptied_bit_by_bit():
    def entries():
        return [len(corpus._places) for corpus in corpora.values()]

    proposer, corpora = SuffixProposer(8000), {}
    for start in range(0, 20000, 3999):
        response = TEXT[start : start + 3999]
        proposer.propose([Ask("long", 0, response, 0, Sampling(), Budget(0))])
        before = sum(entries())
        proposer.release(["long"])
        assert sum(entries()) == before
        corpora |= {id(corpus): corpus for corpus in proposer.history}
        for _ in range(20):
            before = entries()
            trees = proposer.propose([Ask("short", 0, response[-9:-4], 5, Sampling(), Budget(4))]).trees
            assert sum(abs(a - b) for a, b in zip(before, entries(), strict=True)) < 10 * HISTORY_TOKENS
        assert trees["short"].tokens == response[-4:]
    assert sum(map(bool, entries())) == 2


def test_a_long_prediction_is_searched_a_few_pages_at_a_time_and_a_far_place_is_found(monkeypatch):
    pages, ends = [], PredictionCursor._ends
    monkeypatch.setattr(
        PredictionCursor, "_ends", lambda self, page: (pages.append(page), ends(self, page))[1]
    )
    place = PredictionCursor(TEXT)
    place.follow(TEXT[:20])
    for token in TEXT[120_000:120_006]:
        pages.clear()
        place.follow([token])
        assert len(pages) <= prediction.FAR_PAGES + 4
    assert place.guess(4).tokens == TEXT[120_006:120_010]
