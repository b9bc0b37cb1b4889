"""Sliding layers give up what has left their window, and the text and the prefix cache stay as they were."""

from dataclasses import replace

import pytest

from engine.cache.block_table import BLOCK_TOKENS, blocks_for
from engine.cache.sizes import CacheCosts
from engine.model.spec import Runtime
from tests.support.engine import Engine, speculated
from tests.support.folders import folder_of, published
from tests.support.models import SMALL_GEMMA4, random_prompts, spec_of, stock_greedy

PAGED = {"kv_cache_tokens": 2048, "max_num_seqs": 2, "max_num_batched_tokens": 64}
(SHARED,) = random_prompts(1, 300, 300, seed=1)


@pytest.mark.parametrize(
    ("architecture", "config", "cpu_kernels"),
    [("gemma4_text", SMALL_GEMMA4, True), ("gpt_oss", {}, False), ("mistral", {}, True)],
)
def test_texts_that_are_longer_than_all_pages_equal_transformers(tiny, architecture, config, cpu_kernels):
    target, draft = tiny(architecture, **config), tiny(architecture, noise=0.05, **config)
    engine = Engine(target, {"model": draft}, cpu_kernels=cpu_kernels, **PAGED).favour_speculation()
    prompts = tuple(SHARED + own for own in random_prompts(3, 60, 100))
    assert engine.target.rank.decoder.cache.window_pages < blocks_for(min(map(len, prompts)))
    outputs = engine.run(prompts, 70)
    assert [output.tokens for output in outputs] == stock_greedy(target, prompts, 70)
    assert speculated(outputs) and engine.held_blocks == 0 and not engine.counts.get("preemptions")


def test_a_prefix_is_shared_where_its_window_is_still_cached(tiny):
    model = tiny("gpt_oss")
    engine, prompts = Engine(model, **PAGED), tuple(SHARED + own for own in random_prompts(3, 330, 340))
    outputs = [engine.run([prompt], 40)[0] for prompt in prompts]
    turn = (*prompts[2], *outputs[2].tokens, 1, 2, 3)
    outputs += engine.run([turn], 40)
    assert [output.tokens for output in outputs] == stock_greedy(model, (*prompts, turn), 40)
    # The first prompt reused the pages at the fork. The second keeps them, since it found the fork.
    whole = (len(turn) - 4) // BLOCK_TOKENS * BLOCK_TOKENS
    _, second, *later = (output.cached_tokens for output in outputs)
    assert second < 9 * BLOCK_TOKENS and later == [9 * BLOCK_TOKENS, whole]


def test_a_gemma_4_request_of_sixteen_windows_takes_under_a_third(tiny):
    """The published model's pattern of layers and its ratio of their widths, with a window of 128."""
    layers = {"num_hidden_layers": 6, "layer_types": [*["sliding_attention"] * 5, "full_attention"]}
    heads = {"num_key_value_heads": 4, "num_global_key_value_heads": 1, "enable_moe_block": False}
    model = tiny("gemma4_text", sliding_window=128, max_position_embeddings=2048, **layers, **heads)
    prompts, sizes = random_prompts(1, 2000, 2000), []
    for sequences in (1, 64):  # For 64 sequences, the sliding layers have a page for every block.
        engine = Engine(model, kv_cache_tokens=2048, max_num_seqs=sequences, max_num_batched_tokens=64)
        assert engine.tokens(prompts, 48) == stock_greedy(model, prompts, 48)
        sizes.append(engine.target.rank.decoder.cache.nbytes)
    assert sizes[0] < sizes[1] / 3


@pytest.mark.parametrize(("name", "gain"), [("google--gemma-4-26B-A4B", 3.5), ("openai--gpt-oss-20b", 1.6)])
def test_a_gpu_holds_more_long_requests_of_a_published_model(tmp_path, name, gain):
    runtime = Runtime(max_num_seqs=1024, max_num_batched_tokens=8192)
    costs = CacheCosts.of(spec_of(folder_of(tmp_path, published("model", name))), runtime, 1, 2)
    room, length = 20 << 30, blocks_for(16384)
    (blocks, pages), (unfreed, _) = costs.divide(room), replace(costs, window=0).divide(room)
    assert (blocks * costs.token_bytes + pages * costs.window_token_bytes) * BLOCK_TOKENS <= room
    assert min(blocks / length, pages / (blocks_for(costs.window) + 2)) > gain * unfreed / length
