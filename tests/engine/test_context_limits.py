import pytest

from engine.errors import RequestError
from tests.support.engine import Engine
from tests.support.models import SMOL, cycle, random_prompts, stock_greedy


def test_a_request_can_fill_the_context_and_no_more(tiny):
    engine = Engine(
        tiny(), {"model": tiny(), "num_speculative_tokens": 8}, max_model_len=64, kv_cache_tokens=64
    )
    prompts = random_prompts(1, 57, 57)
    for max_tokens in (7, None):
        (output,) = engine.run(prompts, max_tokens)
        assert ([output.tokens], output.ending.reason) == (stock_greedy(tiny(), prompts, 7), "length")
        assert output.ending.acceptance.accepted_tokens == 5
    with pytest.raises(RequestError, match="maximum context length is 64") as refusal:
        engine.run(prompts, 8)
    assert refusal.value.status == 400


@pytest.mark.parametrize("cpu_kernels", [True, False])
@pytest.mark.parametrize("rope_type", ["yarn", "linear"])
def test_rotary_scaling_serves_past_the_stated_positions(tiny, rope_type, cpu_kernels):
    rope = {"rope_type": rope_type, "factor": 4.0, "rope_theta": 1e4}
    shape = {"max_position_embeddings": 256, "rope_parameters": rope}
    model, prompts = tiny(**shape), random_prompts(1, 900, 900)
    draft = {"model": tiny(noise=0.1, **shape), "num_speculative_tokens": 3, "max_model_len": 1024}
    (output,) = Engine(model, draft, max_model_len=1024, cpu_kernels=cpu_kernels).run(prompts, 32)
    assert [output.tokens] == stock_greedy(model, prompts, 32)
    acceptance = output.ending.acceptance
    assert 0 < acceptance.accepted_tokens < 3 * (acceptance.drafts - 1)


def test_a_request_past_the_drafts_context_loses_only_its_speculation():
    draft = {"model": SMOL, "num_speculative_tokens": 4, "max_model_len": 128}
    engine = Engine(SMOL, draft, max_model_len=1024)
    prompts = [engine.tokenizer.encode(cycle(count)) for count in (30, 4, 19)]
    long, short, crossing = outputs = engine.run(prompts, 21)
    assert [output.tokens for output in outputs] == engine.tokens(prompts, 21, depth=0)
    assert short.ending.acceptance.accepted == {4: 4}
    assert (long.ending.acceptance.drafts, crossing.ending.acceptance.drafts) == (0, 2)
    assert engine.counts.get("fallbacks", "draft_context") >= 19
    assert engine.held_blocks == 0
