"""Speculation never changes the answer. Everything here is float32, on real tiny models."""

import json
import shutil
from collections import Counter
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy import stats

from engine.stats.summary import counts_json
from tests.support.engine import Engine, generation, run_all, speculated
from tests.support.models import ARCHITECTURES, VOCAB, random_prompts, stock_greedy, stock_logits

METHODS = ["draft_model", "ngram", "suffix"]


@pytest.fixture(params=[1, 2], ids=["tp1", "tp2"])
def rank(request):
    return request.getfixturevalue("second_rank") if request.param == 2 else None


def proposers(tiny, architecture="llama", **draft):
    return [
        {"method": "draft_model", "model": tiny(architecture, noise=0.1)} | draft,
        {"method": "ngram", "prompt_lookup_min": 1},
        {"method": "suffix"},
    ]


def accepted(outputs):
    return sum(output.ending.acceptance.accepted_tokens for output in outputs)


def most_mixed(outputs):
    """The index of the one that has the most of both accepted and rejected guesses."""
    counts = [output.ending.acceptance for output in outputs]
    both = [min(own.accepted_tokens, own.draft_tokens - own.accepted_tokens) for own in counts]
    return both.index(max(both))


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "deepseek_v3", "qwen3_5_text"])
def test_greedy_equals_transformers_with_every_proposer(tiny, architecture, rank):
    """For each kind of cache. `test_families.py` has every family."""
    prompts = random_prompts(64)
    expected = stock_greedy(tiny(architecture), prompts, 32)
    # Noise spoils a hybrid's guesses sooner, and `auto` drafts for so large a batch only if they are good.
    draft = tiny(architecture, noise=0.03 if architecture == "qwen3_5_text" else 0.1)
    engine = Engine(tiny(architecture), proposers(tiny, model=draft), rank).favour_speculation()
    for method, depth in [*((method, 4) for method in METHODS), (None, "auto")]:
        outputs = engine.run(prompts, 32, method=method, depth=depth)
        assert [output.tokens for output in outputs] == expected
        assert speculated(outputs)
        best = most_mixed(outputs)
        alone = engine.run([prompts[best]], 32, method=method, depth=depth)
        assert alone[0].tokens == expected[best]
        assert speculated(alone)
    assert engine.held_blocks == 0


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_of_two_ranks_holds_little_more_than_half(tiny, architecture, second_rank):
    whole = Engine(tiny(architecture)).target.rank.decoder
    target = Engine(tiny(architecture), None, second_rank).target
    ours, latent = target.rank.decoder, architecture in ("deepseek_v3", "glm4_moe_lite")
    lone_head = architecture == "gemma4_unified_text"  # Both ranks keep its full layer's only KV head.
    for weights, cache in [(ours.weights.layer_bytes, ours.cache.nbytes), target.other_rank_bytes]:
        assert 0.5 <= weights / whole.weights.layer_bytes <= 0.6
        share = cache / whole.cache.nbytes
        assert 0.75 <= share < 0.8 if lone_head else share == (1 if latent else 0.5)


def test_biases_are_added_once_over_two_ranks(tiny, second_rank):
    model, prompts = tiny(attention_bias=True, mlp_bias=True), random_prompts(4)
    assert Engine(model, None, second_rank).tokens(prompts, 16) == stock_greedy(model, prompts, 16)


@pytest.fixture(scope="module")
def lookups(tiny):
    """A model that soon repeats itself, with prompts that n-gram lookup does and does not match."""
    model, starts = tiny(initializer_range=0.02), random_prompts(64, 4, 8)
    loops = [(*p, *rest) for p, rest in zip(starts, stock_greedy(model, starts, 60), strict=True)]
    fresh = [(*p, *rest) for p, rest in zip(starts, stock_greedy(model, starts, 4), strict=True)]
    return model, tuple(loops[:4]), tuple(p[:-4] for p in fresh if len(set(p)) == len(p))[:4]


@pytest.mark.parametrize("longest", [1, 3])
@pytest.mark.parametrize("depth", [1, 3, 5, 7, 10, 63])
def test_ngram_where_no_some_and_all_requests_match(lookups, depth, longest):
    model, matching, unmatched = lookups
    engine = Engine(model, {"method": "ngram", "num_speculative_tokens": depth, "prompt_lookup_max": longest})
    drafts = {}
    for prompts in (unmatched, unmatched + matching, matching, matching[:1]):
        generations = [generation(p, 80 if p in matching else 4, depth) for p in prompts]
        for wanted, output in zip(generations, run_all(engine.router, generations), strict=True):
            assert [output.tokens] == stock_greedy(model, (wanted.prompt,), wanted.max_tokens)
            assert (accepted([output]) > 0) == (wanted.prompt in matching)
            assert output.ending.acceptance.depth == (depth if wanted.prompt in matching else 0)
            own = output.ending.acceptance.proposed
            assert drafts.setdefault(wanted.prompt, own) == own  # whatever its neighbours match
    assert engine.counts.total.draft_acceptance_rate * depth > 0.5  # accepted tokens for each chain
    settling = engine.run(unmatched, 80)  # on the way into a loop, some matches mislead
    assert [output.tokens for output in settling] == stock_greedy(model, unmatched, 80)
    assert speculated(settling)


@pytest.mark.parametrize("depth", [1, 4, 15])
def test_greedy_at_any_depth_alone_and_beside_others(tiny, depth):
    engine, prompts = Engine(tiny(), proposers(tiny)[:1]), random_prompts(8)
    plain = engine.tokens(prompts, 40, depth=0)
    outputs = engine.run(prompts, 40, depth=depth)
    best = most_mixed(outputs)
    outputs += engine.run([prompts[best]], 40, depth=depth)
    assert [output.tokens for output in outputs] == [*plain, plain[best]]
    assert all(accepted([output]) > 0 and output.ending.acceptance.depth == depth for output in outputs)
    assert speculated([outputs[best]]) and speculated(outputs[-1:])


@pytest.mark.parametrize(
    "options", [{}, {"top_p": 0.7, "top_k": 40}, {"frequency_penalty": 0.3, "repetition_penalty": 1.1}]
)
def test_one_seed_gives_one_text(tiny, options, rank):
    engine = Engine(tiny(), proposers(tiny), rank).favour_speculation()
    prompts, options = random_prompts(8), {"temperature": 0.9, "seed": 7} | options
    repetitive = options | {"logit_bias": tuple((token, 20.0) for token in range(6))}  # as lookups need
    for own, methods in [(options, ["draft_model"]), (repetitive, ["ngram", "suffix"])]:
        (plain,) = Engine(tiny()).tokens(prompts[:1], 48, **own)
        assert plain != engine.tokens(prompts[:1], 48, depth=0, **own | {"seed": 8})[0]
        for method, depth in [*((method, 3) for method in methods), (None, "auto"), (None, 0)]:
            for count in (1, 8) if method or own is options else ():
                outputs = engine.run(prompts[:count], 48, method=method, depth=depth, **own)
                assert outputs[0].tokens == plain
                assert speculated(outputs[:1]) == (depth != 0)


def test_a_target_that_drafts_for_itself_accepts_everything_at_any_temperature(tiny):
    engine = Engine(tiny(), {"model": tiny(), "num_speculative_tokens": 5})
    options = {"temperature": 1.3, "top_p": 0.8, "seed": 3, "presence_penalty": 1.0}
    (output,) = engine.run(random_prompts(1), 61, **options)
    assert output.ending.acceptance.accepted == {5: 10}


def test_the_second_and_third_sampled_tokens_have_the_exact_distribution(tiny):
    model, (prompt,), seeds = tiny(), random_prompts(1, 5, 5), 3000
    engine = Engine(model, {"model": tiny(noise=0.1), "num_speculative_tokens": 2})
    engine.router = type(engine.router)(
        engine.target, engine.router.handles, engine.tokenizer.backend_tokenizer, seeds
    )
    outputs = run_all(
        engine.router, [generation(prompt, 4, temperature=1, top_k=3, seed=s) for s in range(seeds)]
    )
    assert 0.2 < engine.counts.total.draft_acceptance_rate < 0.9

    paths = {(): 1.0}
    for length in (1, 2, 3):
        tops = {path: stock_logits(model, [*prompt, *path])[-1].double().topk(3) for path in paths}
        paths = {
            (*path, token): chance * p
            for path, chance in paths.items()
            for token, p in zip(
                tops[path].indices.tolist(), tops[path].values.softmax(0).tolist(), strict=True
            )
        }
        seen = Counter(output.tokens[:length] for output in outputs)
        assert seen.keys() <= paths.keys()
        assert (
            stats.chisquare([seen[path] for path in paths], [p * seeds for p in paths.values()]).pvalue
            > 0.001
        )


def test_logprobs_are_the_targets_for_accepted_and_bonus_tokens(tiny):
    (prompt,) = prompts = random_prompts(1)
    (output,) = Engine(tiny(), proposers(tiny)[:1]).run(prompts, 20, depth=3, logprobs=3)
    expected = stock_logits(tiny(), prompt + output.tokens)[len(prompt) - 1 : -1].log_softmax(-1)
    assert speculated([output])
    for token, entry, row in zip(output.tokens, output.logprobs, expected, strict=True):
        assert entry.chosen == pytest.approx(float(row[token]), abs=1e-3)
        assert dict(entry.top) == pytest.approx(
            {t: float(row[t]) for t in row.topk(3).indices.tolist()}, abs=1e-3
        )


def padded(model, rows, folder):
    """The same model with more embedding rows, whose logits would beat every real token's."""
    shutil.copytree(model, folder)
    weights, config = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    for key in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[key] = torch.cat([weights[key], 9 * torch.randn(rows - VOCAB, 64)])
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": rows}))
    return str(folder)


@pytest.mark.parametrize(("target_rows", "draft_rows"), [(320, 272), (272, 320)])
def test_embedding_padding_differs_and_is_never_emitted(tiny, tmp_path, target_rows, draft_rows):
    target, draft = (
        padded(tiny(), target_rows, tmp_path / "t"),
        padded(tiny(noise=0.1), draft_rows, tmp_path / "d"),
    )
    engine, prompts = Engine(target, {"model": draft, "num_speculative_tokens": 3}), random_prompts(8)
    for options in ({}, {"temperature": 2.0, "seed": 1}):
        outputs = engine.run(prompts, 24, **options)
        assert [output.tokens for output in outputs] == Engine(tiny()).tokens(prompts, 24, **options)
        assert speculated(outputs)


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize(("method", "depth"), [*((method, 4) for method in METHODS), (None, "auto")])
def test_preemption_changes_nothing(tiny, rank, method, depth, prefix_caching):
    prompts = random_prompts(8)
    engine = Engine(
        tiny(),
        proposers(tiny),
        rank,
        kv_cache_tokens=224,
        max_num_batched_tokens=48,
        enable_prefix_caching=prefix_caching,
    ).favour_speculation()
    outputs = engine.run(prompts, 70, method=method, depth=depth)
    assert [output.tokens for output in outputs] == stock_greedy(tiny(), prompts, 70)
    assert engine.counts.get("preemptions") > 0
    assert speculated(outputs)
    assert engine.held_blocks == 0


def test_a_draft_out_of_memory_costs_only_speculation(tiny):
    prompts = random_prompts(8)
    engine = Engine(tiny(), proposers(tiny, kv_cache_tokens=128)[:1])
    outputs = engine.run(prompts, 40, depth=3)
    assert [output.tokens for output in outputs] == stock_greedy(tiny(), prompts, 40)
    assert engine.counts.get("fallbacks", "draft_memory") > 0
    assert speculated(outputs)
    assert engine.held_blocks == 0


@pytest.mark.parametrize("depth", [3, "auto"])
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_drafting_ahead_foresees_verdicts_and_changes_nothing(tiny, depth, temperature):
    prompts, options = random_prompts(3, 100, 150), {"depth": depth, "temperature": temperature, "seed": 5}
    turns, ahead = (
        Engine(tiny(), proposers(tiny, draft_ahead=on)[::2]).favour_speculation() for on in (False, True)
    )
    expected, outputs = turns.run(prompts, 60, **options), ahead.run(prompts, 60, **options)
    assert [output.tokens for output in outputs] == [output.tokens for output in expected]
    assert (
        accepted(outputs) == accepted(expected)
        if depth == 3
        else accepted(outputs) > 0.9 * accepted(expected)
    )
    assert speculated(outputs)
    assert ahead.counts.get("ahead_tries") > ahead.counts.get("ahead_hits") > 0
    assert ahead.held_blocks == 0


def test_auto_verifies_real_trees(tiny):
    engine = Engine(tiny(), [{"model": tiny(noise=0.3)}]).favour_speculation()
    prompts = random_prompts(1)
    (chain,), (tree,) = engine.run(prompts, 200, depth=8), engine.run(prompts, 200)
    acceptance = tree.ending.acceptance
    assert [tree.tokens] == stock_greedy(tiny(), prompts, 200)
    assert speculated([tree])
    assert acceptance.draft_tokens > 1.5 * sum(acceptance.proposed_per_position)
    assert acceptance.mean_acceptance_length > chain.ending.acceptance.mean_acceptance_length


@pytest.mark.parametrize("options", [{}, {"temperature": 0.8, "repetition_penalty": 1.3, "top_k": 20}])
def test_on_a_gpu_a_whole_batch_of_trees_costs_each_model_one_wait(tiny, options):
    engine, prompts = Engine(tiny(), [{"model": tiny(noise=0.1)}]).favour_speculation(), random_prompts(5)
    plain = engine.tokens(prompts, 80, depth=0, **options)
    drafter, rank = engine.proposers[0], engine.target.rank
    drafter._decoder.sampler.asynchronous = True
    with (
        patch.object(drafter, "propose", wraps=drafter.propose) as proposals,
        patch.object(rank, "step", wraps=rank.step) as steps,
        patch.object(drafter._decoder.sampler, "fetch", wraps=drafter._decoder.sampler.fetch) as draft_waits,
        patch.object(
            rank.decoder.sampler, "start_fetch", wraps=rank.decoder.sampler.start_fetch
        ) as target_waits,
    ):
        outputs = engine.run(prompts, 80, **options)
    assert [output.tokens for output in outputs] == plain
    assert 0 < draft_waits.call_count <= proposals.call_count < engine.counts.get("draft_passes") / 2
    assert 0 < target_waits.call_count <= steps.call_count
    total = engine.counts.total
    assert total.drafts < total.accepted_tokens < sum(total.proposed_per_position) < total.draft_tokens / 1.2
    assert engine.held_blocks == 0


@pytest.mark.parametrize("cache_tokens", [8192, 256])
def test_on_a_gpu_each_plain_pass_is_queued_before_the_last_has_ended(tiny, cache_tokens):
    engine, prompts = Engine(tiny(), kv_cache_tokens=cache_tokens), random_prompts(5)
    options = {"temperature": 0.8, "frequency_penalty": 0.4, "logprobs": 1, "stop_token_ids": frozenset({17})}
    expected, decoder = engine.run(prompts, 120, **options), engine.target.rank.decoder
    decoder.sampler.asynchronous = True
    with (
        patch.object(decoder, "forward", wraps=decoder.forward) as passes,
        patch.object(engine.target, "verify", wraps=engine.target.verify) as results,
    ):
        outputs = engine.run(prompts, 120, **options)
    assert [(o.tokens, o.logprobs) for o in outputs] == [(o.tokens, o.logprobs) for o in expected]
    assert {output.ending.reason for output in outputs} == {"stop", "length"}
    early = sum(len(call.args) == 2 for call in passes.call_args_list)
    # A queued pass is wasted when a waiting request joins, which only the small cache brings about.
    wasted = passes.call_count - results.call_count
    assert 0.8 * results.call_count < early < passes.call_count and wasted <= (
        2 if cache_tokens == 256 else 0
    )
    assert (engine.counts.get("preemptions") > 0, engine.held_blocks) == (cache_tokens == 256, 0)


def test_a_draft_with_random_weights_is_flagged_and_switched_off(tiny):
    engine = Engine(tiny(), {"model": tiny(seed=1), "name": "random"}).favour_speculation()
    prompts = random_prompts(1)
    (first,) = engine.run(prompts, 300)
    assert [first.tokens] == stock_greedy(tiny(), prompts, 300)
    assert first.ending.acceptance.draft_tokens > 10 * accepted([first])
    assert counts_json(engine.counts)["proposers"]["random"]["useless"]
    (later,) = engine.run(prompts, 100)
    assert later.ending.acceptance.drafts < 15
    assert engine.counts.get("fallbacks", "not_paying") > 90
