"""Heads inside the engine."""

import math
from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch

from engine.cache.hidden_states import unpack
from engine.messages import Ask, Budget, Sampling
from engine.nn.decoder import Decoder
from engine.tree import ROOT, depths
from proposers.drafting.drafter import Drafter
from tests.support import head_references, heads
from tests.support.engine import Engine, generation, run_all, speculated
from tests.support.models import random_prompts, stock, stock_greedy

(PROMPT,) = random_prompts(1, 45, 45)


@pytest.fixture(scope="module")
def family(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    return *heads.all_heads(tiny, folder), tuple(heads.few_tokens(folder).items())


@pytest.mark.parametrize(("temperature", "as_on_a_gpu"), [(0.0, False), (0.9, False), (0.9, True)])
@pytest.mark.parametrize("method", heads.METHODS)
def test_a_head_leaves_the_text_unchanged(family, monkeypatch, method, temperature, as_on_a_gpu):
    if as_on_a_gpu:
        monkeypatch.setattr(Drafter, "_can_draft_async", lambda *_: True)
    target, proposers, bias = family
    engine, prompts = Engine(target, proposers).favour_speculation(), random_prompts(6)
    options = {"logit_bias": bias, "temperature": temperature, "frequency_penalty": 0.5, "seed": 2}
    plain = engine.tokens(prompts, 30, depth=0, **options)
    for depth in (3, "auto"):
        outputs = engine.run(prompts, 30, method=method, depth=depth, **options)
        assert [output.tokens for output in outputs] == plain
        assert all(output.ending.acceptance.accepted_tokens > 0 for output in outputs)
    assert engine.held_blocks == 0


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("ranks", [1, 2])
def test_heads_get_the_right_states_through_chunks_prefix_hits_and_preemption(
    family, request, ranks, kernels
):
    target, proposers, bias = family
    second_rank = request.getfixturevalue("second_rank") if ranks == 2 else None
    roomy = [each | {"kv_cache_tokens": 2048} for each in proposers]
    engine = Engine(
        target, roomy, second_rank, kv_cache_tokens=256, max_num_batched_tokens=24, cpu_kernels=kernels
    )
    engine.favour_speculation()
    fetched = []

    def states(positions, aux_layers):
        result = engine.target.rank.states(positions, aux_layers)
        for key, rows in unpack(result, torch.device("cpu"), torch.float32).items():
            fetched.append((engine.router.requests[key].tokens, positions[key], tuple(aux_layers), rows))
        return result

    for proposer in engine.proposers:
        proposer.states = states
    prompts = [(*PROMPT, *PROMPT[:25], token) for token in range(4)]
    outputs = run_all(engine.router, [generation(p, 50, "auto", logit_bias=bias) for p in prompts])
    assert engine.counts.get("preemptions") > 0
    assert outputs[-1].cached_tokens == 64
    assert engine.counts.total.accepted_tokens > 0
    assert not engine.counts.get("fallbacks", "draft_lost")
    expected = {}
    for tokens, positions, aux_layers, rows in fetched:
        if (id(tokens), aux_layers) not in expected:
            expected[id(tokens), aux_layers] = heads.stock_states(target, tokens, aux_layers)
        torch.testing.assert_close(
            rows, expected[id(tokens), aux_layers][positions.start : positions.stop], atol=5e-4, rtol=0
        )
    assert len(expected) == 4 * 3


@pytest.mark.parametrize("method", ["eagle3", "mtp"])
def test_a_resident_head_guesses_the_same_wherever_its_states_come_from(family, monkeypatch, method):
    """In the last run each round is one graph, and no state visits the host."""
    target, proposers, bias = family
    engine = Engine(
        target, [each for each in proposers if each["method"] == method], enable_prefix_caching=False
    )
    (head,), rank, (session,) = engine.proposers, engine.target.rank, engine.target.runner.sessions.values()
    options, fused = {"logit_bias": bias, "temperature": 0.9, "frequency_penalty": 0.5, "seed": 2}, []

    def run(**info):
        session.channel.info = replace(head.info, **info)
        outputs = engine.run(random_prompts(3, 10, 60), 50, depth=3, **options)
        assert speculated(outputs) and engine.held_blocks == 0
        return [(output.tokens, output.ending.acceptance.accepted_tokens) for output in outputs]

    by_steps = run(resident=False)
    assert run() == by_steps and head._programs
    head.states, head.device_states = None, rank.device_states
    rank.decoder.uniform_pass = partial(Decoder.uniform_pass, rank.decoder)  # It stores hidden states.
    rank.decoder.replayable = lambda work: lambda: fused.append((work(), work.__qualname__)[1])
    monkeypatch.setattr(rank.decoder, "has_uniform_passes", True)
    assert run(asynchronous=True) == by_steps and sum("fused_round" in name for name in fused) > 12
    assert not engine.counts.get("fallbacks", "draft_lost")


def test_only_new_rows_are_fetched_and_a_head_without_states_falls_back(family):
    target, proposers, _ = family
    engine, asked = Engine(target, proposers[:1]), []
    proposer = engine.proposers[0]

    def states(positions, aux_layers):
        asked.extend(position for own in positions.values() for position in own)
        return engine.target.rank.states(positions if len(asked) < 60 else {}, aux_layers)

    proposer.states = states
    assert engine.tokens([PROMPT], 20, depth=2) == stock_greedy(target, (PROMPT,), 20)
    assert asked[:44] == list(range(44)) and asked[44:60] == list(
        range(42, 58)
    )  # A batch opens with a window.
    assert engine.counts.get("fallbacks", "draft_lost") > 0


@pytest.mark.parametrize(
    ("architecture", "method"),
    [
        ("qwen3_5_text", "mtp"),
        ("qwen3_next", "mtp"),
        ("qwen3_5_moe_text", "dflash"),
        ("gemma4_text", "dflash"),
        ("gpt_oss", "eagle3"),
    ],
)
def test_heads_draft_for_hybrid_and_sliding_targets(tiny, tmp_path, monkeypatch, architecture, method):
    kinds = ["linear_attention" if "qwen" in architecture else "sliding_attention", "full_attention"]
    layers = heads.TARGET | {"layer_types": kinds * 3}
    target, config, bias = tiny(architecture, **layers), {"method": method}, dict.fromkeys((5, 50), 50.0)
    if method == "mtp":
        target = heads.with_qwen_mtp(target, tiny(architecture, seed=1, **layers), tmp_path / "target")
    elif method == "dflash":
        config["model"] = heads.dflash(tmp_path / method, layer=heads.MIXED)
    else:
        config["model"], bias = heads.eagle3(tmp_path / method), heads.few_tokens(tmp_path)
    engine, prompts = (
        Engine(target, config, max_num_batched_tokens=24).favour_speculation(),
        random_prompts(2),
    )
    states = engine.target.rank.states

    def checked(positions, aux_layers):
        result = states(positions, aux_layers)
        for key, rows in unpack(result, torch.device("cpu"), torch.float32).items():
            fetched.append((engine.router.requests[key].tokens, positions[key], aux_layers, rows))
        return result

    fetched, engine.proposers[0].states = [], checked
    options = {"logit_bias": tuple(bias.items()), "temperature": 0.9, "seed": 2}
    plain = engine.tokens(prompts, 20, depth=0, **options)
    for depth in (3, "auto"):
        outputs = engine.run(prompts, 20, depth=depth, **options)
        assert [output.tokens for output in outputs] == plain
        assert all(
            0 < o.ending.acceptance.accepted_tokens < o.ending.acceptance.draft_tokens for o in outputs
        )
    for tokens, positions, aux_layers, rows in fetched[-3:]:
        expected = heads.stock_states(target, tokens, aux_layers)[positions.start : positions.stop]
        torch.testing.assert_close(rows, expected, atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def block(family, tmp_path_factory):
    """A DFlash head that guesses eight places."""
    return {
        "method": "dflash",
        "model": heads.dflash(tmp_path_factory.mktemp("block") / "head", block_size=9),
    }


def test_a_dflash_tree_is_likelier_than_a_chain_of_as_many_tokens(family, block):
    """By the head's own distributions, as the reference works them out."""
    target, _, bias = family
    head, states = heads.beside_stock(target, block, PROMPT), heads.stock_states(target, PROMPT[:-1], [1, 4])
    logits = head_references.dflash(block["model"], stock(target), states, [PROMPT[-1]] + [heads.MASK] * 8)[
        1:
    ]
    odds = logits.index_add(1, torch.tensor(list(dict(bias))), torch.full((8, 3), 50.0)).softmax(1)

    def expected_tokens(key, budget):
        tree = head.propose([Ask(key, 0, PROMPT, 1, Sampling(logit_bias=bias), budget)]).trees[key]
        chances = {ROOT: 1.0}
        for node, depth in enumerate(depths(tree.parents)[:8]):
            chances[node] = chances[tree.parents[node]] * float(odds[depth - 1, tree.tokens[node]])
        assert len(chances) == 9
        return sum(chances.values()) - 1

    likeliest = odds.topk(3).values.tolist()
    every = [math.prod(path) for depth in range(1, 9) for path in product(*likeliest[:depth])]
    tree, chain = expected_tokens("tree", Budget(8, (0.01,) * 8)), expected_tokens("chain", Budget(8))
    assert tree > 1.2 * chain
    assert tree > 0.95 * sum(sorted(every)[-8:])  # what the best tree of that size would give


def test_dflash_takes_fewer_rounds_with_trees_than_with_whole_chains(family, block):
    options = {"logit_bias": family[2], "temperature": 0.6, "seed": 3}
    engine = Engine(family[0], block).favour_speculation()
    plain, chain, tree = (engine.run([PROMPT], 80, depth=depth, **options)[0] for depth in (0, 8, "auto"))
    assert chain.tokens == tree.tokens == plain.tokens
    chain, tree = chain.ending.acceptance, tree.ending.acceptance
    assert 0 < chain.accepted_tokens < tree.accepted_tokens < tree.draft_tokens
    assert tree.rounds < 0.8 * chain.rounds
