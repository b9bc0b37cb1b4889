"""The whole engine on a GPU."""

import subprocess
import sys
import warnings

import pytest
import torch

from engine.messages import Addition, Sampling, Step
from engine.tree import Tree
from tests.support import heads
from tests.support.engine import Engine
from tests.support.models import random_prompts, stock_greedy
from tests.support.server import Server, accepted

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("graphs", [True, False])
@pytest.mark.parametrize("architecture", ["qwen3", "glm4_moe"])
def test_greedy_text_is_transformers_and_a_seed_gives_the_cpus_text(tiny, architecture, graphs):
    model, prompts = tiny(architecture), random_prompts(8)
    engine = Engine(model, {"model": tiny(architecture, noise=0.1)}, device="cuda", cuda_graphs=graphs)
    outputs = engine.favour_speculation().run(prompts, 32)
    assert [output.tokens for output in outputs] == stock_greedy(model, prompts, 32)
    assert all(output.ending.acceptance.accepted_tokens for output in outputs)
    options = {"temperature": 0.9, "top_p": 0.8, "seed": 3, "presence_penalty": 0.5}
    assert engine.tokens(prompts, 32, **options) == Engine(model).tokens(prompts, 32, **options)


def test_heads_draft(tiny, tmp_path):
    target, proposers = heads.all_heads(tiny, tmp_path)
    engine, prompts = Engine(target, proposers, device="cuda"), random_prompts(4)
    options = {"logit_bias": tuple(heads.few_tokens(tmp_path).items())}
    for method in heads.METHODS:
        outputs = engine.run(prompts, 30, method=method, depth=3, **options)
        assert [output.tokens for output in outputs] == engine.tokens(prompts, 30, depth=0, **options)
        assert sum(output.ending.acceptance.accepted_tokens for output in outputs) > 0


def test_a_step_waits_for_the_device_once(tiny):
    target = Engine(tiny(), device="cuda").target.rank
    sampling = Sampling(temperature=0.8, top_p=0.9, repetition_penalty=1.1)
    target.step(Step(added=tuple(Addition(key, (1, 2, 3), 3, sampling) for key in "ab")))
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            target.step(Step(trees=dict.fromkeys("ab", Tree((4, 5, 6), (-1, -1, 1)))))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchroniz" in str(warning.message) for warning in caught) == 1


def test_the_cache_is_sized_from_free_memory(tiny):
    roomy = Engine(tiny(), device="cuda", kv_cache_tokens=None, max_num_seqs=10**6, gpu_memory_share=0.2)
    share = roomy.target.rank.decoder.cache.nbytes / torch.cuda.mem_get_info()[1]
    assert 0.1 < share <= 0.2


def test_the_engine_benchmark_runs():
    command = [
        sys.executable,
        "-c",
        "from app.cli.main import main; main()",
        "bench-engine",
        "--shape",
        "135m",
    ]
    assert "floor" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_ranks_over_nccl(tiny):
    model, (prompt,) = tiny(initializer_range=0.02), random_prompts(1)
    args = {"model": model, "tensor_parallel_size": 2, "speculative_config": {"method": "ngram"}}
    with Server(args).ready() as server:
        response = server.ask(list(prompt), max_tokens=100, ignore_eos=True, return_token_ids=True)
    assert [tuple(response["choices"][0]["token_ids"])] == stock_greedy(model, (prompt,), 100)
    assert accepted(response) > 0
