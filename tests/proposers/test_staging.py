"""Staged nodes save a draft passes, and change none of its guesses."""

import pytest

from engine.messages import Ask, Budget, Sampling
from proposers.drafting import staging
from tests.support.drafts import Audit, run_unchanged
from tests.support.engine import Engine
from tests.support.models import random_prompts

# So few tokens repeat often enough for a lookup to be right, and wrong.
FEW_TOKENS = tuple((token, 30.0) for token in (5, 6, 7, 8))
MANY_TOKENS = tuple((token, 30.0) for token in range(5, 25))  # more than a node has candidates


@pytest.fixture
def engine(tiny, monkeypatch):
    monkeypatch.setattr(staging, "least_chance", lambda _: 0.02)  # A tiny model's timings are noise.
    return Engine(tiny("llama"), {"model": tiny("llama", noise=0.1)}).favour_speculation()


def test_the_trees_are_the_same_and_take_fewer_passes(engine, monkeypatch):
    drafter, (prompt,) = engine.proposers[0], random_prompts(1, 20, 20)
    text = (*prompt, *engine.tokens([prompt], 60, depth=0, logit_bias=FEW_TOKENS)[0])
    sampling, chain = Sampling(logit_bias=FEW_TOKENS), Budget(5, (0.0,) * 5, branches=False)

    def proposals():
        ends = range(len(prompt), len(text), 3)
        starts = zip([0, *ends], ends, strict=False)
        return [drafter.propose([Ask("a", s, text[s:e], len(prompt), sampling, chain)]) for s, e in starts]

    staged = proposals()
    monkeypatch.setattr(staging, "MOST_ROWS", 0)
    plain = proposals()
    assert [each.trees["a"].tokens for each in staged] == [each.trees["a"].tokens for each in plain]
    assert sum(len(each.passes) for each in staged) < 0.8 * sum(len(each.passes) for each in plain)


@pytest.mark.parametrize("temperature", [0.0, 0.8])
def test_no_wrongly_staged_node_reaches_the_cache(engine, tiny, monkeypatch, temperature):
    audit, settle, joined = Audit(engine, tiny("llama", noise=0.1)), staging.Stager.settle, []

    def count(stager, nodes):
        staged = [node for node in nodes if node.rank == staging.STAGED]
        settle(stager, nodes)
        joined.extend(node.rank != staging.STAGED for node in staged)

    monkeypatch.setattr(staging.Stager, "settle", count)
    options = {"temperature": temperature, "seed": 3, "repetition_penalty": 1.1, "logit_bias": MANY_TOKENS}
    run_unchanged(engine, random_prompts(2, 150, 150), 60, "auto", **options)
    assert audit.guesses > 20 and any(joined) and not all(joined)


def test_nothing_is_drafted_after_a_stop_token(engine):
    drafter, (prompt,) = engine.proposers[0], random_prompts(1, 20, 20)

    def chain(stops):
        sampling = Sampling(logit_bias=FEW_TOKENS, stop_token_ids=frozenset(stops))
        ask = Ask("a", 0, prompt, len(prompt), sampling, Budget(5, (0.0,) * 5, branches=False))
        return drafter.propose([ask]).trees["a"].tokens

    whole = chain([])
    assert len(whole) == 5 and chain([whole[1]]) == whole[: whole.index(whole[1]) + 1]
