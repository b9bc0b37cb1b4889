"""Every native family through the graphs' fixed buffers and resident rounds, with the same bits."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from engine.cache.batch import Span, moves_into_place
from engine.cache.block_table import BlockTable
from engine.cache.kv_cache import KVCache
from engine.cuda.decoder import GraphDecoder
from engine.cuda.weight_format import TritonFormat
from engine.messages import NewRequest, Sampling, Step
from engine.model.spec import Runtime
from engine.native import loading
from engine.native.target import NativeTarget
from engine.tree import ROOT
from engine.tree_shape import TreeShape
from tests.engine.cuda.small_models import DEVICE, DTYPE, ON_A_GPU
from tests.support.models import (
    ARCHITECTURES,
    SMALL_GEMMA4,
    random_prompts,
    spec_of,
    stock_greedy,
    stock_logits,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from what padding rows hold

MODELS = {name: (name, {}) for name in ARCHITECTURES} | {"small_gemma4": ("gemma4_text", SMALL_GEMMA4)}
# The interpreter runs a program for each head and each 16 columns of a state.
MODELS["small_hybrid"] = "qwen3_5_text", {
    "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_value_head_dim": 12,
}  # fmt: skip
MODELS["small_sliding"] = (
    "mistral",
    {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1},
)
QUICK = ("small_hybrid", "small_sliding")


def graph_decoder(model, dtype=DTYPE):
    loader = loading.ModelLoader(spec := spec_of(model), Runtime(device=DEVICE.type, cpu_kernels=False))
    loader.dtype, loader.format = dtype, TritonFormat(DEVICE, dtype)
    cache = KVCache(spec, loader.shard, 9, dtype, DEVICE, sequences=3, window_pages=8)
    decoder = GraphDecoder(spec, loader.open(spec).load(), cache, loader.shard, 64)
    if ON_A_GPU:
        decoder.capture()
    return decoder


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in QUICK or ON_A_GPU else pytest.mark.soak) for name in MODELS],
)
@torch.inference_mode()
def test_a_token_has_the_same_bits_alone_in_a_prompt_and_on_a_branch(tiny, name):
    model, (text, other) = tiny(MODELS[name][0], **MODELS[name][1]), random_prompts(2, 17, 17)
    decoder = graph_decoder(model)
    pool, (own, beside) = decoder.cache.empty_pool(), (BlockTable(), BlockTable())
    assert pool.admit(beside, other) and pool.admit(own, text)
    decoder.cache.flush()

    def span(start, end):
        return Span(text[start:end], own.blocks, start, end, (), end - start)

    whole = decoder.forward([span(0, 17)])
    expected = stock_logits(model, text)
    assert (whole.cpu() - expected).norm() < (0.1 if ON_A_GPU else 1e-4) * expected.norm()
    chunk = decoder.forward([Span(other[:2], beside.blocks, 0, 2), span(0, 12)])
    alone = decoder.forward([span(12, 13)])
    # The text goes on along the nodes 1 and 3, and a later pass adds node 4 to that branch.
    nodes, parents = (other[0], text[14], other[1], text[15], text[16]), (ROOT, ROOT, 0, 1, 3)
    tree = decoder.forward([Span((text[13], *nodes[:4]), own.blocks, 13, 14, parents[:4], 5)])
    grown = decoder.forward([Span(nodes[4:], own.blocks, 18, 14, parents, 1)])
    assert torch.equal(torch.cat([chunk, alone, tree[[0, 2, 4]], grown]), whole)
    decoder.cache.move(moves_into_place(own.blocks, 14, (1, 3)))
    assert torch.equal(decoder.forward([span(16, 17)]), whole[16:])


@pytest.mark.parametrize("name", QUICK)
def test_resident_rounds_cross_a_block_and_leave_a_prefix_to_share(tiny, monkeypatch, name):
    monkeypatch.setattr(loading, "_TIMED_ROWS", (1,))
    model, prompts = tiny(MODELS[name][0], **MODELS[name][1]), random_prompts(1, 28, 28)
    text = prompts[0] + stock_greedy(model, prompts, 14)[0]
    target = NativeTarget(graph_decoder(model, torch.float32), Runtime(max_num_batched_tokens=64))
    target.decoder.sampler.asynchronous = True  # so that a batch is padded
    target.reset()
    request = NewRequest("first", prompts[0], 28, Sampling())
    assert target.step(Step((request,))).verdicts["first"].tokens == text[28:29]
    run = target.open_resident(["first"], TreeShape((ROOT, ROOT, 1), (0, 1, 0)), [2], [99])
    for length in (29, 32, 35, 38):
        run.launch(np.array([[text[length] ^ 1, *text[length : length + 2]]], np.int32))
        run.wait()
        assert run.commit()[0].verdicts["first"].tokens == text[length : length + 3]
    run.close()
    again = NewRequest("second", text[:36], 36, Sampling())
    verdict = target.step(Step((again,), dropped=("first",))).verdicts["second"]
    assert (verdict.cached_tokens, verdict.tokens) == (32, text[36:37])
