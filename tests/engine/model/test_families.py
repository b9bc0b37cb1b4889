"""Every native family through the whole engine, against transformers."""

import ast
from itertools import cycle
from pathlib import Path

import pytest

from engine.cache.block_table import BLOCK_TOKENS
from engine.errors import ConfigError
from engine.model import families
from tests.support.engine import Engine
from tests.support.models import ARCHITECTURES, SMALL_GEMMA4, WINDOW, random_prompts, spec_of, stock_greedy

CHECKOUT = Path(__file__).parents[3]
MODELS = {name: (name, {}) for name in ARCHITECTURES} | {"small_gemma4": ("gemma4_text", SMALL_GEMMA4)}
(SHARED,) = random_prompts(1, 70, 70, seed=1)
PROMPTS = tuple(SHARED + own for own in random_prompts(4, 3, 30))


def cached(outputs):
    return [output.cached_tokens for output in outputs]


def assert_drafted(outputs):
    acceptances = [output.ending.acceptance for output in outputs]
    assert 0 < sum(a.accepted_tokens for a in acceptances) < sum(a.draft_tokens for a in acceptances)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("model", MODELS)
def test_a_family_equals_transformers_under_pressure(tiny, request, model, ranks):
    architecture, config = MODELS[model]
    target, draft = tiny(architecture, **config), tiny(architecture, noise=0.05, **config)
    second = request.getfixturevalue("second_rank") if ranks == 2 else None
    engine = Engine(
        target,
        {"model": draft, "kv_cache_tokens": 1024},
        second,
        kv_cache_tokens=256,
        max_num_batched_tokens=40,
    ).favour_speculation()
    expected = stock_greedy(target, PROMPTS, 40)
    assert len(SHARED) > max(WINDOW, engine.runtime.max_num_batched_tokens)
    # Chains on one rank, and trees on both.
    for depth in (3, "auto")[ranks - 1 :]:
        outputs = engine.run(PROMPTS, 40, depth=depth)
        assert [output.tokens for output in outputs] == expected
        assert_drafted(outputs)
        assert max(cached(outputs)) >= 2 * BLOCK_TOKENS
    assert engine.counts.get("preemptions") > 0
    assert engine.held_blocks == 0


def test_every_family_is_tested():
    assert {families.find(name) for name in ARCHITECTURES} == set(families._families())


def test_only_family_files_branch_on_a_model_type():
    names = {name for family in families._families() for name in family.MODEL_TYPES}
    naming = {
        path.relative_to(CHECKOUT).as_posix()
        for package in ("app", "deployments", "engine", "proposers")
        for path in (CHECKOUT / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Compare | ast.Match) and path.parent.name != "families"
        if any(isinstance(each, ast.Constant) and each.value in names for each in ast.walk(node))
    }
    assert not naming


def test_ranks_may_outnumber_the_kv_heads(tiny):
    spec = spec_of(tiny())
    assert [ranks for ranks in range(1, 9) if spec.splits_over(ranks)] == [1, 2, 4]
    with pytest.raises(ConfigError, match=r"4 does not divide the 2 key heads of linear attention.*\[1, 2\]"):
        spec_of(tiny("qwen3_next")).check_split(4)


@pytest.fixture
def hybrid(tiny):
    return tiny("qwen3_5_text")


def test_a_recurrent_state_is_shared_from_where_prompts_part(hybrid):
    """The first prompt leaves no snapshot there. The second takes one, and the third starts from it."""
    engine, prompts = Engine(hybrid), tuple(SHARED + own for own in random_prompts(3, 90, 100))
    outputs = [engine.run([prompt], 8)[0] for prompt in prompts]
    assert [output.tokens for output in outputs] == stock_greedy(hybrid, prompts, 8)
    assert cached(outputs) == [0, 0, 2 * BLOCK_TOKENS]


def test_a_recurrent_state_is_shared_with_the_next_turn_and_with_a_repeat(hybrid):
    engine = Engine(hybrid)
    (answer,) = engine.tokens([SHARED], 70)
    prompts = (SHARED + answer + (1, 2, 3), SHARED)
    outputs = engine.run(prompts, 8)
    assert [output.tokens for output in outputs] == stock_greedy(hybrid, prompts, 8)
    assert cached(outputs) == [4 * BLOCK_TOKENS, 2 * BLOCK_TOKENS]


@pytest.mark.parametrize(
    "runtime", [{}, {"max_num_batched_tokens": 32}, {"max_num_batched_tokens": 45}, {"max_num_seqs": 1}]
)
def test_a_next_turn_that_lacks_the_end_of_the_prompt_finds_its_state_at_every_length(hybrid, runtime):
    """Templates end a prompt with `<think>`, and leave that out once the turn is history."""
    engine = Engine(hybrid, **runtime)
    lengths = [*range(96, 129, 1 if not runtime else 8), 289, 290, 291]
    for length, dropped in zip(lengths, cycle([2, 4, BLOCK_TOKENS])):
        (first,) = random_prompts(1, length, length, seed=length)
        second = (*first[:-dropped], first[-dropped] ^ 1, *SHARED[:40])
        engine.run([first], 3 if length % 8 else 40)
        (output,) = engine.run([second], 3)
        assert length - 2 * BLOCK_TOKENS <= output.cached_tokens <= length - dropped, length
        assert [output.tokens] == stock_greedy(hybrid, (second,), 3)


def test_a_tree_is_cut_to_the_ring_and_states_are_freed(tiny, hybrid):
    draft = {"model": tiny("qwen3_5_text", noise=0.05), "num_speculative_tokens": 64}
    engine, prompts = Engine(hybrid, draft, max_num_seqs=1), random_prompts(2, 62, 63)
    outputs = engine.run(prompts, 100)
    assert [output.tokens for output in outputs] == stock_greedy(hybrid, prompts, 100)
    assert_drafted(outputs)
    states = engine.target.rank.scheduler.pool._states
    assert (states.free, len(states._snapshots) + len(states._empty)) == (1, 4)


def test_a_pass_that_was_queued_early_and_dropped_leaves_a_recurrent_state_right(hybrid):
    engine, prompts = Engine(hybrid, kv_cache_tokens=256), random_prompts(5)
    answers = engine.tokens(prompts, 120, temperature=0.8)
    rarest = min(answers[0][40:], key=sum(answers, ()).count)
    options = {"temperature": 0.8, "stop_token_ids": frozenset({rarest})}
    expected = engine.tokens(prompts, 120, **options)
    engine.target.rank.decoder.sampler.asynchronous = True
    assert engine.tokens(prompts, 120, **options) == expected
    assert len(set(map(len, expected))) > 1 and engine.counts.get("preemptions") > 0
