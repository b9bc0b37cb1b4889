"""The real router and proposers on a real vLLM engine, in this process."""

from collections import Counter
from dataclasses import replace
from importlib import metadata

import pytest
import torch
from scipy import stats

from app.api import constraints
from app.api.requests import Structure
from engine.errors import ConfigError
from engine.messages import Addition, Sampling, Step
from engine.model.parallel import Shard
from engine.model.states import unpack
from engine.tree import Tree
from engine.vllm.target import VllmTarget
from tests.support import heads
from tests.support.engine import Engine, generation, run_all
from tests.support.models import random_prompts, spec_of, stock_greedy, stock_logits
from tests.vllm.settings import ENGINE_ARGS

(PROMPT,) = random_prompts(1, 40, 40)


@pytest.fixture(scope="module")
def engine(family):
    target, proposers, _ = family

    def load(spec, runtime):
        return VllmTarget(spec, runtime, Shard(), 3, ENGINE_ARGS)

    proposers = [{"model": target, "name": "self"}, *proposers]
    return Engine(target, proposers, load=load, max_model_len=128, max_num_batched_tokens=32, max_num_seqs=8)


@pytest.fixture(scope="module")
def native(family):
    return Engine(family[0])


def test_hidden_states_are_transformers_through_chunks_a_prefix_hit_and_rejections(engine, family):
    target, taps = engine.target.rank, engine.runtime.taps
    for last, cached in ((1, 0), (2, 32)):
        text = [*PROMPT, last]
        result = target.step(Step(added=(Addition("r", tuple(text), len(text), Sampling()),)))
        while not result.verdicts:
            result = target.step(Step())
        assert result.verdicts["r"].cached_tokens == cached
        expected = stock_greedy(family[0], (tuple(text),), 4)[0]
        text += result.verdicts["r"].tokens
        assert not target.step(Step()).verdicts  # with no tree it sits out
        verdict = target.step(Step(trees={"r": Tree.chain([expected[1], expected[2] + 1, 0])})).verdicts["r"]
        assert (verdict.tokens, verdict.verified) == (expected[1:3], 3)
        text += verdict.tokens
        rows = unpack(target.states({"r": range(len(text) - 1)}, taps), torch.device("cpu"), torch.float32)[
            "r"
        ]
        torch.testing.assert_close(rows, heads.stock_states(family[0], text[:-1], taps), atol=5e-4, rtol=0)
        assert not target.states({"r": range(len(text))}, taps).lengths
    assert target.step(Step(dropped=("r",))).occupancy.held_blocks == 0


def test_every_head_drafts_for_it(engine, native, family):
    options = {"logit_bias": family[2], "frequency_penalty": 0.5}
    outputs = run_all(
        engine.router, [generation(PROMPT, 14, 2, method, **options) for method in heads.METHODS]
    )
    assert {output.tokens for output in outputs} == set(native.tokens([PROMPT], 14, **options))
    assert all(output.ending.acceptance.accepted_tokens > 0 for output in outputs)


def test_options_give_the_native_backends_answers(engine, native):
    engine.favour_speculation()
    (plain,) = native.tokens([PROMPT], 4)
    grammar = constraints.grammar(
        constraints.structure_rules(Structure(regex="[a-f]{3}-fixed-[0-9]")), "answering", {}
    )
    wishes = [
        {"logprobs": 2, "prompt_logprobs": 1},
        {"logprobs": 0, "repetition_penalty": 1.5, "presence_penalty": 1.0},
        {"min_tokens": 5, "stop_token_ids": frozenset([plain[2]])},
        {"grammar": grammar, "stop_token_ids": native.spec.eos_token_ids},
        {"temperature": 2.0, "min_p": 1.0},
    ]
    wanted = [
        generation(PROMPT, 12, 3 if index else "auto", "self", **wish) for index, wish in enumerate(wishes)
    ]
    expected = run_all(native.router, [generation(PROMPT, 12, **wish) for wish in wishes])
    for ours, theirs in zip(run_all(engine.router, wanted), expected, strict=True):
        assert ours.tokens == theirs.tokens
        assert ours.ending.acceptance.accepted_tokens > 0
        for a, b in zip(
            ours.logprobs + ours.prompt_logprobs, theirs.logprobs + theirs.prompt_logprobs, strict=True
        ):
            assert [token for token, _ in a.top] == [token for token, _ in b.top]
            assert a.chosen == pytest.approx(b.chosen, abs=1e-3)


def test_a_resumed_request_keeps_the_penalties_of_its_answer(engine, native, family):
    options = {"logit_bias": family[2], "frequency_penalty": 2.0}
    (whole,) = native.tokens([PROMPT], 12, **options)
    (rest,) = run_all(
        engine.router, [replace(generation(PROMPT, 12, 3, "self", **options), resumed=whole[:6])]
    )
    assert rest.tokens == whole[6:]


def test_sampled_tokens_have_the_targets_distribution(engine, family):
    """The second token is the verified one. The draft is greedy, so taking it too often would show."""
    prompt, count, temperature = PROMPT[:3], 96, 0.5

    def top(tokens):
        values, ids = (stock_logits(family[0], tokens)[-1] / temperature).topk(2)
        return zip(ids.tolist(), values.softmax(0).tolist(), strict=True)

    exact = {(a, b): p * q for a, p in top(prompt) for b, q in top([*prompt, a])}
    wanted = [
        generation(prompt, 3, 1, "self", temperature=temperature, top_k=2, seed=seed) for seed in range(count)
    ]
    outputs = run_all(engine.router, wanted)
    seen = Counter(output.tokens[:2] for output in outputs)
    assert seen.keys() <= exact.keys()
    expected = [count * p / sum(exact.values()) for p in exact.values()]
    assert stats.chisquare([seen[pair] for pair in exact], expected).pvalue > 0.001
    assert count / 3 < sum(output.ending.acceptance.accepted_tokens for output in outputs) < 0.9 * count


def test_another_version_or_an_unknown_argument_is_refused(engine, family, monkeypatch):
    with pytest.raises(ConfigError, match="unknown key enforce_eagre in engine_args"):
        VllmTarget(spec_of(family[0]), engine.runtime, Shard(), 3, {"enforce_eagre": True})
    monkeypatch.setattr(metadata, "version", lambda _: "0.36.0")
    with pytest.raises(ConfigError, match=r"exactly vLLM 0\.35\.0, .* but 0\.36\.0 is installed"):
        VllmTarget(spec_of(family[0]), engine.runtime, Shard(), 3, {})
