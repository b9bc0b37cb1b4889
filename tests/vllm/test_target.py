"""The real router and proposers on a real vLLM engine, in this process."""

from collections import Counter
from dataclasses import replace
from importlib import metadata

import pytest
import torch
from scipy import stats
from vllm import LLMEngine
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu import model_runner

from app.chat import output_grammar as constraints
from app.grammar import schema_rules
from app.protocol.requests import StructuredOutputs
from engine.cache.hidden_states import unpack
from engine.device.parallel import Shard
from engine.errors import ConfigError
from engine.messages import NewRequest, Sampling, Step
from engine.requests.thinking_budget import ThinkingBudget
from engine.tree import Tree
from engine.vllm.target import VllmTarget
from tests.support import heads
from tests.support.engine import Engine, generation, run_all, speculated
from tests.support.models import random_prompts, spec_of, stock_greedy, stock_logits
from tests.support.samples import assert_is_the_targets, taught
from tests.vllm.gpu_graphs import gpu_arguments, graph_manager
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


@pytest.fixture
def passes(engine, monkeypatch):
    """Each pass's rows and kind of graph on a GPU. It is padded as for that graph, but run eagerly."""
    manager, seen = graph_manager(gpu_arguments(engine.spec, engine.runtime, 3)), []
    monkeypatch.setattr(engine.target.rank._engine._runner, "cudagraph_manager", manager)

    def dispatch(manager, count, rows, *args, choose=model_runner.dispatch_cg_and_sync_dp, **more):
        graph, agreed = choose(manager, count, rows, *args, **more)
        seen.append((rows, graph.cg_mode.name))
        return replace(graph, cg_mode=CUDAGraphMode.NONE), agreed

    monkeypatch.setattr(model_runner, "dispatch_cg_and_sync_dp", dispatch)
    return seen


def start(target, prompts, samplings):
    """Prefills them, and gives each one's first token."""
    added = tuple(
        NewRequest(str(i), prompt, len(prompt), sampling)
        for i, (prompt, sampling) in enumerate(zip(prompts, samplings, strict=True))
    )
    verdicts = target.step(Step(added=added)).verdicts
    return [verdicts[each.id].tokens[0] for each in added]


def test_even_and_padded_passes_get_full_graphs_and_the_same_answers(engine, family, passes):
    target, prompts = engine.target.rank, random_prompts(3, 5, 5, seed=2)
    expected = stock_greedy(family[0], prompts, 20)
    answers = [[token] for token in start(target, prompts, [Sampling(logprobs=0)] * 3)]
    # Each request's right and then wrong guesses, and the rows of the pass.
    for guesses, rows in [
        ([(0, 0), (0, 0), (0, 0)], 3),
        ([(1, 0), (0, 1), (1, 0)], 6),
        ([(3, 0), (1, 0), (0, 0)], 12),
        ([(0, 0), (0, 0), (0, 0)], 3),
        ([(0, 1), (1, 1), (1, 0)], 9),
        ([(2, 0), None, (0, 0)], 6),
        ([(2, 1), (3, 0), (0, 3)], 12),
    ]:
        trees = {}
        for i, (right, wrong) in ((i, each) for i, each in enumerate(guesses) if each):
            coming = expected[i][len(answers[i]) :]
            trees[str(i)] = Tree.chain([*coming[:right], *[t ^ 1 for t in coming[right : right + wrong]]])
        verdicts = target.step(Step(trees=trees)).verdicts
        assert passes[-1] == (rows, "FULL")
        assert verdicts.keys() == trees.keys()
        for i, verdict in ((int(i), verdict) for i, verdict in verdicts.items()):
            assert (verdict.verified, len(verdict.tokens)) == (sum(guesses[i]), guesses[i][0] + 1)
            answers[i] += verdict.tokens
            assert tuple(answers[i]) == expected[i][: len(answers[i])]
            logits = stock_logits(family[0], [*prompts[i], *answers[i][:-1]])[-len(verdict.tokens) :]
            best = logits.log_softmax(1).amax(1).tolist()
            assert [each.chosen for each in verdict.logprobs] == pytest.approx(best, abs=1e-3)

    text, aux_layers = [*prompts[2], *answers[2][:-1]], engine.runtime.aux_layers
    states = unpack(target.states({"2": range(len(text))}, aux_layers), torch.device("cpu"), torch.float32)
    torch.testing.assert_close(
        states["2"], heads.stock_states(family[0], text, aux_layers), atol=5e-4, rtol=0
    )

    # No padding would bring a pass with a prompt onto a full graph.
    trees = {"0": Tree.chain([1, 2]), "1": Tree.chain([])}
    target.step(Step(added=(NewRequest("3", (9, 8, 7), 3, Sampling()),), trees=trees))
    assert passes[-1] == (7, "PIECEWISE")
    target.step(Step(dropped=tuple("0123")))


def test_a_token_sampled_before_a_placeholder_has_the_targets_distribution(engine, family, passes):
    """Token 0 is what the model sees in a placeholder's place, so it is made a likely one."""
    target, prompt, seen = engine.target.rank, PROMPT[:2], Counter()
    bias = ((0, 50.0), (1, 50.0))
    for batch in range(8):
        samplings = [Sampling(temperature=1.0, seed=8 * batch + i, logit_bias=bias) for i in range(8)]
        firsts = start(target, [prompt] * 8, samplings)
        trees = {str(i): Tree.chain([] if i else [1]) for i in range(8)}
        verdicts = target.step(Step(trees=trees)).verdicts
        assert passes[-1] == (16, "FULL")
        for i in range(1, 8):
            assert (verdicts[str(i)].verified, len(verdicts[str(i)].tokens)) == (0, 1)
            seen[firsts[i], verdicts[str(i)].tokens[0]] += 1
        target.step(Step(dropped=tuple(trees)))
    for first, _ in bias:
        chance = stock_logits(family[0], [*prompt, first])[-1, :2].softmax(0)[0].item()
        assert stats.binomtest(seen[first, 0], seen[first, 0] + seen[first, 1], chance).pvalue > 0.001


def test_the_spare_seats_stay_empty(engine):
    target = engine.target.rank
    added = tuple(NewRequest(str(i), (i,), 1, Sampling()) for i in range(9))
    result = target.step(Step(added=added))
    assert (engine.target.info.max_running, result.occupancy.running, result.occupancy.waiting) == (8, 8, 1)
    assert not any(verdict.verified for verdict in result.verdicts.values())
    target.step(Step(dropped=tuple(each.id for each in added)))


def test_only_the_first_rank_keeps_states(engine, monkeypatch):
    """The second rank borrows the first one's vLLM, and all that it changes is put back."""
    monkeypatch.setenv("RANK", "0")
    ours = engine.target.rank._engine
    monkeypatch.setattr(ours._runner.speculator, "states", None)
    for name in ("prepare_inputs", "sample"):
        monkeypatch.setattr(ours._runner, name, getattr(ours._runner, name))
    monkeypatch.setattr(ours._scheduler, "get_grammar_bitmask", ours._mask_pass)
    monkeypatch.setattr(LLMEngine, "from_vllm_config", lambda *_, **__: ours._engine)
    second = VllmTarget(engine.spec, engine.runtime, Shard(1, 2), 3, ENGINE_ARGS)
    assert second._engine.states is None and ours._runner.speculator.states is None
    assert second.step(Step(added=(NewRequest("r", (1, 2), 2, Sampling()),))).verdicts
    second.step(Step(dropped=("r",)))


def test_hidden_states_are_transformers_through_chunks_a_prefix_hit_and_rejections(engine, family):
    target, aux_layers = engine.target.rank, engine.runtime.aux_layers
    for last, cached in ((1, 0), (2, 32)):
        text = [*PROMPT, last]
        result = target.step(Step(added=(NewRequest("r", tuple(text), len(text), Sampling()),)))
        while not result.verdicts:
            result = target.step(Step())
        assert result.verdicts["r"].cached_tokens == cached
        expected = stock_greedy(family[0], (tuple(text),), 4)[0]
        text += result.verdicts["r"].tokens
        assert not target.step(Step()).verdicts  # with no tree it sits out
        verdict = target.step(Step(trees={"r": Tree.chain([expected[1], expected[2] + 1, 0])})).verdicts["r"]
        assert (verdict.tokens, verdict.verified) == (expected[1:3], 3)
        text += verdict.tokens
        rows = unpack(
            target.states({"r": range(len(text) - 1)}, aux_layers), torch.device("cpu"), torch.float32
        )["r"]
        torch.testing.assert_close(
            rows, heads.stock_states(family[0], text[:-1], aux_layers), atol=5e-4, rtol=0
        )
        assert not target.states({"r": range(len(text))}, aux_layers).lengths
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
        schema_rules.structure_rules(StructuredOutputs(regex="[a-f]{3}-fixed-[0-9]"), [])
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
            (*ours.logprobs, *(ours.prompt_logprobs or ())),
            (*theirs.logprobs, *(theirs.prompt_logprobs or ())),
            strict=True,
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


@pytest.mark.parametrize("known", [20, 5, 0])
def test_lessons_have_what_max_logprobs_allows_and_answers_do_not_change(engine, family, monkeypatch, known):
    rank = engine.target.rank
    assert rank._engine.raw_logprobs == 20
    monkeypatch.setattr(rank._engine._engine.vllm_config.model_config, "max_logprobs", known)
    monkeypatch.setattr(rank, "_num_topk", known)
    prompts = random_prompts(2, 5, 5, seed=3)
    generations = [
        generation(prompts[0], 6, 2, "self", seed=0),
        generation(prompts[1], 6, 2, "mtp", seed=1, logprobs=min(2, known)),
    ]
    outputs, samples = taught(engine.router, generations, with_states=True)
    assert [output.tokens for output in outputs] == stock_greedy(family[0], prompts, 6)
    assert speculated(outputs)
    assert not outputs[0].logprobs and [len(each.top) for each in outputs[1].logprobs] == [min(2, known)] * 6
    assert len(samples) == (2 if known else 0)
    for seed, sample in samples.items():
        assert sample.states
        assert_is_the_targets(sample, family[0], prompts[seed] + outputs[seed].tokens, known)


def test_bad_words_and_a_thinking_budget_give_the_native_runners_text(engine, native):
    (free,) = native.tokens([PROMPT], 16)
    budget = ThinkingBudget(5, "", "</think>", (7, 8, 9))
    constraints = [{"bad_words": (free[3:5],)}, {"thinking_budget": budget}]
    ours, theirs = (
        run_all(each.router, [replace(generation(PROMPT, 16, depth=3), **own) for own in constraints])
        for each in (engine, native)
    )
    assert [output.tokens for output in ours] == [output.tokens for output in theirs]
    assert ours[0].tokens != free and (7, 8, 9) in [ours[1].tokens[at : at + 3] for at in range(5, 9)]
    assert speculated(ours)
