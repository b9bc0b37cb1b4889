from dataclasses import replace
from itertools import pairwise

import pytest
from msgspec import structs

from engine.loader.checkpoint import Checkpoint
from proposers.training.online import scoring
from proposers.training.online.scoring import DEPTH, VersionScorer
from proposers.training.replay import RecordedRequest, replay
from tests.support import heads
from tests.support.engine import Engine
from tests.support.learning import RUNTIME, described, favouring, narrow_prompts, samples_of
from tests.support.models import random_prompts


def scorer_of(target, folder, give_way=lambda: None, **proposer):
    options, spec = described(target, folder, **proposer)
    return VersionScorer(options, spec, options.runtime(RUNTIME), give_way)


def counts(scores):
    return [(each.rounds, each.accepted_tokens) for each in scores]


@pytest.mark.parametrize("method", ["draft_model", "mtp"])
def test_a_replay_gives_the_rounds_that_serving_does(tiny, tmp_path, monkeypatch, method):
    target, prompts, calls = tiny("llama"), [*narrow_prompts(4), *random_prompts(1, 300, 300)], []
    model = tiny("llama", noise=0.2) if method == "draft_model" else heads.with_mtp(target, tmp_path / "mtp")
    proposer = {"method": method, "model": model, "quantization": "int8"}
    sampling = {"temperature": 0.8, "logit_bias": favouring(range(6)), "frequency_penalty": 0.1}
    samples = samples_of(target, prompts, with_states=method == "mtp", **sampling)
    monkeypatch.setattr(scoring, "replay", lambda *args: calls.clear() or replay(*args))  # not loading's
    scores = scorer_of(target, tmp_path, lambda: calls.append(1), **proposer).score(None, samples)
    engine = Engine(target, [proposer]).favour_speculation()
    for seed, (sample, score) in enumerate(zip(samples[:4], scores, strict=False)):
        (served,) = engine.run([prompts[seed]], 24, depth=DEPTH, seed=seed, **sampling)
        assert tuple(served.tokens) == sample.tokens[sample.prompt_length :]
        assert served.ending.acceptance.accepted_tokens == score.accepted_tokens
        assert 0 < score.accepted_tokens < score.draft_tokens
    assert scores[-1].drafts == scores[-1].rounds  # reading its long prompt cost it no round
    assert max(each.rounds for each in scores) < len(calls) < sum(each.rounds for each in scores)


def test_it_gives_way_between_the_tensors_that_it_loads_and_between_rounds(tiny, tmp_path, monkeypatch):
    target, events, read = tiny("llama"), [], Checkpoint._view
    samples = samples_of(target, narrow_prompts(4))
    scorer = scorer_of(target, tmp_path, lambda: events.append("way"), model=tiny("llama", noise=0.2))
    monkeypatch.setattr(Checkpoint, "_view", lambda *args: events.append("read") or read(*args))
    monkeypatch.setattr(scoring, "replay", lambda *args: events.append("replay") or replay(*args))
    rounds = [each.rounds for each in scorer.score(None, samples)]
    assert events.count("read") > 10 and ("read", "read") not in pairwise(events)
    assert max(rounds) <= len(events[events.index("replay") + 1 :]) < sum(rounds)


def test_a_batch_changes_no_score_and_a_text_that_is_too_long_has_plain_rounds(tiny, tmp_path):
    target = tiny("llama")
    options, spec = described(target, tmp_path, model=tiny("llama", noise=0.2), max_model_len=100)
    samples = samples_of(target, [*narrow_prompts(5), *random_prompts(1, 120, 120)], temperature=0.5)
    recordings = [RecordedRequest(each.tokens, each.prompt_length, each.sampling) for each in samples]
    drafter = options.build(spec, RUNTIME)
    alone, together = (replay(drafter, recordings, DEPTH, batch).each for batch in (1, 4))
    assert alone == together and counts(alone)[-1] == (22, 0) and drafter.held_blocks == 0
    assert all(each.accepted_tokens for each in alone[:-1])


def test_a_lesson_that_has_lost_its_start_keeps_its_noise(tiny, tmp_path):
    target = tiny("llama")
    whole = samples_of(target, narrow_prompts(4), temperature=3.0)
    cut = [
        structs.replace(each, tokens=each.tokens[2:], prompt_length=each.prompt_length - 2) for each in whole
    ]
    told = [structs.replace(each, sampling=replace(each.sampling, cut_tokens=2)) for each in cut]
    scores = scorer_of(target, tmp_path, model=target).score(None, told + cut)
    assert all(each.rounds < 10 for each in scores[:4]) and all(each.rounds > 18 for each in scores[4:])
