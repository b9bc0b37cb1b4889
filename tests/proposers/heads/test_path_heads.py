"""DSpark, DFlash 2 and Gemma 4's assistant inside the engine. `tests/vllm` holds their logits to vLLM's."""

from dataclasses import replace
from functools import partial

import pytest

from engine.nn.decoder import Decoder
from proposers.drafting.drafter import Drafter
from tests.support import heads
from tests.support.engine import Engine, speculated
from tests.support.models import random_prompts

OPTIONS = {"logit_bias": ((5, 50.0), (50, 50.0), (100, 50.0)), "temperature": 2.0, "seed": 2}
OPTIONS["frequency_penalty"] = 0.5


@pytest.fixture(scope="module", params=heads.PATH_HEADS)
def pair(request, tiny, tmp_path_factory):
    """No method is given, so it is inferred."""
    return heads.path_head(tiny, tmp_path_factory.mktemp("heads") / "head", request.param)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_chains_and_trees_leave_the_text_unchanged(pair, monkeypatch, as_on_a_gpu):
    if as_on_a_gpu:
        monkeypatch.setattr(Drafter, "_can_draft_async", lambda *_: True)
    engine, prompts = Engine(*pair, max_num_batched_tokens=48).favour_speculation(), random_prompts(3, 14, 70)
    plain, trees, propose = engine.tokens(prompts, 30, depth=0, **OPTIONS), [], engine.proposers[0].propose
    engine.proposers[0].propose = lambda asks: (own := propose(asks), trees.extend(own.trees.values()))[0]
    for depth in (3, 9, "auto"):  # A block has fewer than 9 positions.
        outputs = engine.run(prompts, 30, depth=depth, **OPTIONS)
        assert [output.tokens for output in outputs] == plain and speculated(outputs)
    assert any(tree.depth < len(tree) for tree in trees)
    assert engine.held_blocks == 0 and not engine.counts.get("fallbacks", "draft_lost")


def test_on_two_ranks(pair, second_rank):
    engine, prompts = Engine(*pair, second_rank), random_prompts(2)
    outputs = engine.run(prompts, 20, depth=3, **OPTIONS)
    assert [output.tokens for output in outputs] == engine.tokens(prompts, 20, depth=0, **OPTIONS)
    assert speculated(outputs)


def test_resident_rounds_guess_as_the_host_does(pair, monkeypatch):
    """In the last run each round is one graph."""
    engine, fused = Engine(*pair, enable_prefix_caching=False), []
    (head,), rank, (session,) = engine.proposers, engine.target.rank, engine.target.runner.sessions.values()
    head._model_for_programs = head._resident_model()  # A CPU would not keep all of these heads resident.

    def run(**info):
        session.channel.info = replace(head.info, **info)
        outputs = engine.run(random_prompts(3, 10, 60), 40, depth=3, **OPTIONS)
        assert speculated(outputs) and engine.held_blocks == 0
        return [(output.tokens, output.ending.acceptance.accepted_tokens) for output in outputs]

    by_steps = run(resident=False)
    assert run(resident=True) == by_steps and head._programs
    head.states, head.device_states = None, rank.device_states
    rank.decoder.uniform_pass = partial(Decoder.uniform_pass, rank.decoder)  # It stores hidden states.
    rank.decoder.replayable = lambda work: lambda: fused.append((work(), work.__qualname__)[1])
    monkeypatch.setattr(rank.decoder, "has_uniform_passes", True)
    assert run(resident=True, asynchronous=True) == by_steps
    assert sum("fused_round" in name for name in fused) > 8
