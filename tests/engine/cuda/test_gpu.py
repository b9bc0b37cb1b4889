"""The whole engine on a GPU."""

import gc
import warnings
from unittest.mock import patch

import pytest
import torch
from click.testing import CliRunner

pytest.importorskip("triton")

from app.cli.bench_engine import bench_engine
from engine.cache.batch import Span
from engine.cache.kv_cache import KVCache
from engine.messages import Ask, Budget, NewRequest, Sampling, Step
from engine.model.spec import Runtime
from engine.native.benchmark import dense_shape, random_decoder
from engine.native.loading import ModelLoader, load_decoder
from engine.native.target import NativeTarget
from engine.nn.decoder import Decoder
from engine.sampling.logits_processors import SamplingRow
from engine.sampling.sampler import Sampler
from engine.tree import Tree
from proposers.drafting.drafter import Drafter
from tests.engine.cuda.small_models import HYBRID
from tests.support import heads
from tests.support.engine import Engine
from tests.support.models import random_prompts, spec_of, stock_greedy

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

WIDE = dense_shape(2, 4096, 14336, 32, 8, 128256)  # two layers of Llama-3.1-8B
SAMPLING = Sampling(temperature=0.8, top_p=0.9, repetition_penalty=1.1)


@pytest.fixture(autouse=True)
def _free_memory():
    """A cache is sized by what this process holds, which earlier tests must not add to."""
    gc.collect()


@pytest.fixture(autouse=True)
def _capture_soon(monkeypatch):
    """A short answer then has rounds that are launched, captured and replayed."""
    monkeypatch.setattr("engine.cuda.graphs._LATE_CALLS_BEFORE_CAPTURE", 2)


def counting_waits(function, *args):
    """The result, and how often the host waited for the device."""
    torch.cuda.set_sync_debug_mode("warn")  # which tells of every wait but that for an event
    try:
        with (
            warnings.catch_warnings(record=True) as caught,
            patch.object(
                torch.cuda.Event, "synchronize", autospec=True, side_effect=torch.cuda.Event.synchronize
            ) as events,
        ):
            warnings.simplefilter("always")
            result = function(*args)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return result, events.call_count + sum("synchroniz" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("graphs", [True, False])
@pytest.mark.parametrize("architecture", ["qwen3", "glm4_moe", "gemma3_text", "qwen3_5_text"])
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
    assert type(target.decoder.sampler).__name__ == "TritonSampler"
    target.step(Step(added=tuple(NewRequest(key, (1, 2, 3), 3, SAMPLING) for key in "ab")))
    result, waits = counting_waits(target.step, Step(trees=dict.fromkeys("ab", Tree((4, 5, 6), (-1, -1, 1)))))
    assert len(result.verdicts) == 2 and waits == 1


@pytest.mark.parametrize("budget", [Budget(4), Budget(4, (0.02,) * 12)], ids=["chain", "tree"])
def test_a_draft_queues_its_passes_and_guesses_as_the_cpu_does(tiny, budget):
    asks = [
        Ask(str(n), 0, prompt, len(prompt), SAMPLING, budget) for n, prompt in enumerate(random_prompts(3))
    ]
    runtimes = [Runtime(device, "float32", kv_cache_tokens=1024) for device in ("cuda", "cpu")]
    ours, cpus = (Drafter(load_decoder(spec_of(tiny()), runtime), runtime) for runtime in runtimes)
    cpus._decoder.sampler.asynchronous = True  # so that it grows trees by the same rule
    proposal, waits = counting_waits(ours.propose, asks)
    assert len(proposal.passes) == 4 and waits == 1
    for request_id, expected in cpus.propose(asks).trees.items():
        tree = proposal.trees[request_id]
        assert (tree.tokens, tree.parents) == (expected.tokens, expected.parents)


def test_the_sampler_over_a_real_vocabulary():
    sampler = ModelLoader(WIDE, Runtime("cuda")).sampler()
    logits = torch.randn(64, WIDE.vocab_size, generator=torch.Generator().manual_seed(0))
    places = [SamplingRow(Sampling(temperature=1.0, seed=seed), (), 0) for seed in range(len(logits))]
    tokens, scores = sampler.fetch(sampler.best(logits.to("cuda"), places, 1))
    expected_tokens, expected_scores = Sampler(torch.device("cpu")).best(logits, places, 1)
    assert tokens.tolist() == expected_tokens.tolist()
    torch.testing.assert_close(torch.tensor(scores), expected_scores, atol=1e-3, rtol=0)


def test_graphs_at_a_real_width_in_bfloat16_outlive_another_decoders():
    runtime = Runtime("cuda", kv_cache_tokens=2048)
    other, ours = (random_decoder(WIDE, runtime) for _ in range(2))
    del other
    gc.collect()
    torch.cuda.empty_cache()
    cache = KVCache(WIDE, ours.shard, ours.cache.blocks, ours.weights.embedding.dtype, ours.device)
    portable, start = Decoder(WIDE, ours.weights, cache, ours.shard), 0
    for rows in (600, 100, 20, 4, 1):  # past every bucket, and then each way of sharing out the keys
        spans = [Span(range(start, start + rows), range(cache.blocks), start, start + rows, num_logits=rows)]
        logits, expected = ours.forward(spans), portable.forward(spans)
        assert (logits - expected).norm(dim=1).max() < 0.05 * expected.norm(dim=1).min()
        start += rows


def test_a_hybrid_at_a_real_width_has_the_same_bits_in_a_prompt_and_token_by_token():
    """One order of sums in a prompt and another in decoding changes only a few results in 100,000."""
    decoder = random_decoder(HYBRID, Runtime("cuda", kv_cache_tokens=1024, max_num_seqs=2))
    tokens, (whole, stepped) = range(300), (range(10), range(10, 20))
    spans = [Span(tokens, whole, 0, 300, (), 300), Span(tokens[:1], stepped, 0, 1)]
    decoder.cache.recurrent.assign(spans)
    logits = decoder.forward(spans[:1])
    alone = [decoder.forward([Span([token], stepped, token, token + 1, (), 1)]) for token in tokens]
    assert decoder.kernel_faults == () and torch.equal(torch.cat(alone), logits)


def test_the_largest_pass_fits_the_memory_that_is_kept_for_it():
    runtime = Runtime("cuda", kv_cache_tokens=16384, max_num_batched_tokens=8192, max_num_seqs=128)
    target, ids = NativeTarget(random_decoder(WIDE, runtime), runtime), list(map(str, range(100)))
    target.step(Step(added=tuple(NewRequest(key, (1, 2, 3), 3, SAMPLING) for key in ids)))
    scored = NewRequest("scored", (4,) * 600, 600, Sampling(prompt_logprobs=1))
    added = scored, NewRequest("long", (5,) * 8000, 8000, SAMPLING)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = target.step(Step(added=added, trees=dict.fromkeys(ids, Tree.chain([6] * 30))))
    assert result.prefill_rows > 6000 and sum(verdict.verified for verdict in result.verdicts.values()) > 1900
    assert torch.cuda.max_memory_allocated() - before < ModelLoader(WIDE, runtime)._largest_pass_bytes(
        target=True
    )


def test_the_cache_is_sized_from_free_memory(tiny):
    roomy = Engine(tiny(), device="cuda", kv_cache_tokens=None, max_num_seqs=10**6, gpu_memory_share=0.2)
    share = roomy.target.rank.decoder.cache.nbytes / torch.cuda.mem_get_info()[1]
    assert 0.1 < share <= 0.2


@pytest.mark.parametrize("options", [[], ["--quantization", "int4"]], ids=["plain", "int4"])
def test_the_engine_benchmark_runs(options):
    arguments = ["--shape", "135m", "--rows", "4", *options]
    assert "floor" in CliRunner().invoke(bench_engine, arguments, catch_exceptions=False).output


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_ranks_over_nccl(tiny):
    pytest.importorskip("ray")
    from tests.support.server import Server, accepted

    model, (prompt,) = tiny(initializer_range=0.02), random_prompts(1)
    args = {"model": model, "tensor_parallel_size": 2, "speculative_config": {"method": "ngram"}}
    with Server(args).ready() as server:
        response = server.ask(list(prompt), max_tokens=100, ignore_eos=True, return_token_ids=True)
    assert [tuple(response["choices"][0]["token_ids"])] == stock_greedy(model, (prompt,), 100)
    assert accepted(response) > 0
