"""The Triton kernels against torch: on a GPU if there is one, else in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from engine.cache.batch import Span
from engine.cuda.attention import layout_of
from engine.cuda.batch_layout import BUCKETS, bucket
from engine.cuda.choices import Kernel
from engine.cuda.decoder import GraphDecoder, TritonDecoder
from engine.cuda.sampler.sampling import TritonSampler
from engine.cuda.startup.checks import ModelChecks
from engine.cuda.weight_format import TritonFormat
from engine.model.spec import FINAL, Runtime
from engine.native.loading import ModelLoader
from engine.nn.decoder import Decoder
from engine.tree import ROOT
from tests.support.models import ARCHITECTURES, SMALL_GEMMA4, random_prompts, spec_of
from tests.support.sampling import assert_samples_as_torch_does

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from what padding rows hold

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
(PROMPT,) = random_prompts(1, 70, 70)
BLOCKS = [5, 2, 7, 0]
# More nodes than one tile holds, and deeper than the sliding window.
PARENTS = (ROOT, ROOT, 1, 0, 2, 2, 5, *range(6, 20), *range(3, 17))
NODES = tuple(range(10, 10 + len(PARENTS)))
PASSES = [
    [Span(PROMPT[:3], [1], 0, 3, num_logits=1), Span(PROMPT[67:69], BLOCKS, 67, 70)],
    # More rows than any bucket.
    [Span((PROMPT[-1], *NODES[:30]), BLOCKS, 69, 70, PARENTS[:30], 31), Span([9, 8], [1], 3, 4, (ROOT,), 2)],
    [Span(NODES[30:], BLOCKS, 100, 70, PARENTS, 5)],  # a tree that grows
]


def decoders(name, kind, dtype="float32"):
    """Ours, and the portable one that `test_decoder.py` holds to transformers."""
    spec, runtime = (
        spec_of(name),
        Runtime(dtype=dtype, cpu_kernels=False, kv_cache_tokens=256, aux_layers=(0, FINAL)),
    )
    made = []
    for device in (DEVICE, "cpu"):
        loader = ModelLoader(spec, replace(runtime, device=device, cuda_graphs=False))
        if not made:  # Without a GPU, the loader would not stack the experts for the kernel.
            loader.format = TritonFormat(loader.device, loader.dtype)
        made.append(loader.decoder(loader.open(spec).load()))
    assert made[0].kernel_faults == ()
    parts = spec, made[0].weights, made[0].cache, made[0].shard
    return GraphDecoder(*parts, 8) if kind is GraphDecoder else TritonDecoder(*parts), made[1]


def assert_alike(ours, portable, passes, tolerance):
    # The interpreter is slow, so torch's attention reads most of the prompt.
    for each in (ours, portable):
        Decoder(each.spec, each.weights, each.cache, each.shard).forward([Span(PROMPT[:67], BLOCKS, 0, 70)])
    for spans in passes:
        torch.testing.assert_close(ours.forward(spans).cpu(), portable.forward(spans), atol=tolerance, rtol=0)
    # Whole caches, so that a padding row cannot have written anywhere.
    caches = (
        [stored.cpu() for stored in (*each.cache.paged, each.cache.states.rows)] for each in (ours, portable)
    )
    torch.testing.assert_close(*caches, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        (
            "qwen3",
            {"num_attention_heads": 2, "num_key_value_heads": 1},
        ),  # norms of queries and keys, and a window in one layer
        (
            "phi3",
            {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64},
        ),  # partly rotated
        (
            "qwen2",
            {
                "num_hidden_layers": 1,
                "head_dim": 24,
                "num_attention_heads": 3,
                "num_key_value_heads": 1,
                "hidden_size": 48,
            },
        ),
    ],
)
def test_padded_passes_of_the_fused_decoder(tiny, architecture, config):
    ours, portable = decoders(tiny(architecture, **config), GraphDecoder)
    if DEVICE == "cuda":
        ours.capture()
    assert_alike(ours, portable, PASSES, 5e-4)


def test_the_kernels_of_a_mixture_in_sixteen_bits(tiny):
    model = tiny("qwen3_moe", num_hidden_layers=2, num_experts=2)  # every row takes both: no near-ties
    assert_alike(*decoders(model, TritonDecoder, "float16"), PASSES[:2], 0.03)


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("smollm3", {}),
        ("gemma4_text", SMALL_GEMMA4),
        ("gpt2", {"num_hidden_layers": 1}),
        ("gemma4_text", {"num_key_value_heads": 2, "num_global_key_value_heads": 1}),
        ("gpt_oss", {"intermediate_size": 72}),
        ("deepseek_v3", {"num_key_value_heads": 2}),
    ],
)
def test_the_other_kinds_of_layer(tiny, architecture, config):
    model = tiny(architecture, **{"num_attention_heads": 2, "num_key_value_heads": 1} | config)
    ours, portable = decoders(model, GraphDecoder)
    if DEVICE == "cuda":
        ours.capture()
    assert_alike(ours, portable, PASSES[:1], 5e-4)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("architecture", "config"), [*((name, {}) for name in ARCHITECTURES), ("gemma4_text", SMALL_GEMMA4)]
)
def test_every_family_passes_the_checks_of_a_first_start(tiny, architecture, config):
    ours, _ = decoders(tiny(architecture, **config), TritonDecoder, "float16")
    checks = ModelChecks(ours.spec, ours.weights, ours.shard).checks.values()
    assert {Kernel.MATMUL, Kernel.NORM} <= {check.kernel for check in checks}
    for check in checks:
        check.run()


def test_a_block_that_sees_all_of_itself(tiny):
    passes = [
        [Span(PROMPT[30:35], BLOCKS, 30, 35, num_logits=4, causal=False)],
    ]
    assert_alike(*decoders(tiny(), GraphDecoder), passes, 5e-4)


def test_a_pass_takes_the_smallest_bucket_and_has_its_fixed_shape(tiny):
    assert [bucket(rows) for rows in (1, 3, 16, 17, 512, 513)] == [1, 4, 16, 24, 512, None]
    spans = PASSES[0]
    for rows in BUCKETS[3:]:
        layout = layout_of(spec_of(tiny()), 1, torch.float32, rows)
        metadata = layout.view(torch.tensor(layout.pack(spans)))
        assert metadata.slots.tolist() == [32, 33, 34, 227, 228] + [-1] * (rows - 5)
        assert metadata.limits.tolist() == [1, 2, 3, 68, 69] + [0] * (rows - 5)
        tiles = [[0, 3, 0, 3, 0, -3, 0, 3], [3, 2, 1, 70, 0, -3, 3, 2], *[[0] * 8] * (rows - 2)]
        assert metadata.tiles.view(rows, -1).tolist() == tiles
        assert metadata.tables.tolist() == [1, 5, 2, 7]


def test_a_heads_passes_start_from_its_own_inputs(tiny):
    ours, portable = decoders(tiny(num_hidden_layers=1), GraphDecoder)
    ours = GraphDecoder(ours.spec, replace(ours.weights, standalone=False), ours.cache, ours.shard, 8)
    if DEVICE == "cuda":
        ours.capture()
    spans, x = [Span(PROMPT[:3], [1], 0, 1, (ROOT, ROOT), 2)], torch.randn(3, ours.spec.width)
    result, expected = ours.run(x.to(DEVICE), spans), portable.run(x, spans)
    torch.testing.assert_close(result.logits.cpu(), expected.logits, atol=5e-4, rtol=0)
    torch.testing.assert_close(result.residual.cpu(), expected.residual, atol=5e-4, rtol=0)


def test_the_sampling_kernel():
    assert_samples_as_torch_does(TritonSampler(torch.device(DEVICE)), 2500, DEVICE)
