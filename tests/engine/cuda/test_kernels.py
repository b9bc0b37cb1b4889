"""The Triton kernels against torch: on a GPU if there is one, else in Triton's interpreter."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from engine.cache.batch import Span
from engine.cuda.attention import layout_of
from engine.cuda.batch_layout import BUCKETS, bucket
from engine.cuda.decoder import GraphDecoder, TritonDecoder
from engine.cuda.sampling import TritonSampler
from engine.cuda.weight_format import TritonFormat
from engine.model.spec import FINAL, Runtime
from engine.native.loading import ModelLoader
from engine.nn.decoder import Decoder
from engine.tree import ROOT
from tests.support.models import SMALL_GEMMA4, random_prompts, spec_of
from tests.support.sampling import assert_samples_as_torch_does

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from what padding rows hold

CHECKOUT = Path(__file__).parents[3]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
(PROMPT,) = random_prompts(1, 70, 70)
BLOCKS = [5, 2, 7, 0]
# More nodes than one word of mask holds, and deeper than the sliding window.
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
    parts = spec, made[0].weights, made[0].cache, made[0].shard
    return GraphDecoder(*parts, 8) if kind is GraphDecoder else TritonDecoder(*parts), made[1]


def assert_alike(ours, portable, passes, tolerance):
    # The interpreter is slow, so torch reads most of the prompt.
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
    ("architecture", "config", "kind"),
    [
        ("smollm3", {}, GraphDecoder),
        ("gemma4_text", SMALL_GEMMA4, GraphDecoder),
        ("gpt2", {"num_hidden_layers": 1}, GraphDecoder),
        ("gemma4_text", {"num_key_value_heads": 2, "num_global_key_value_heads": 1}, GraphDecoder),
        ("gpt_oss", {"intermediate_size": 72}, GraphDecoder),
        ("deepseek_v3", {"num_key_value_heads": 2}, TritonDecoder),
        ("qwen3_next", {}, TritonDecoder),
    ],
)
def test_the_other_kinds_of_layer(tiny, architecture, config, kind):
    model = tiny(architecture, **{"num_attention_heads": 2, "num_key_value_heads": 1} | config)
    ours, portable = decoders(model, kind)
    assert all(sublayer.inner.graph_safe for sublayer in ours.weights.sublayers) == (kind is GraphDecoder)
    if DEVICE == "cuda" and kind is GraphDecoder:
        ours.capture()
    assert_alike(ours, portable, PASSES[:1], 5e-4)


def test_a_block_that_sees_all_of_itself(tiny):
    passes = [
        [Span(PROMPT[30:35], BLOCKS, 30, 35, num_logits=4, causal=False)],
    ]
    assert_alike(*decoders(tiny(), GraphDecoder), passes, 5e-4)


def test_a_pass_takes_the_smallest_bucket_and_has_its_fixed_shape(tiny):
    assert [bucket(rows) for rows in (1, 3, 16, 17, 512, 513)] == [1, 4, 16, 24, 512, None]
    spans = PASSES[0]
    for rows in BUCKETS[3:]:
        layout = layout_of(spec_of(tiny()), 1, rows, 64)
        indices = layout.view(torch.tensor(layout.pack(spans)))
        assert indices.slots.tolist() == [32, 33, 34, 227, 228] + [-1] * (rows - 5)
        assert indices.tiles.view(rows, -1).tolist() == [[0, 3, 0, 3, 3], [3, 2, 1, 70, 69]] + [[0] * 5] * (
            rows - 2
        )
        assert indices.tables.tolist() == [1, 5, 2, 7]


def test_the_sampling_kernel():
    assert_samples_as_torch_does(TritonSampler(torch.device(DEVICE)), 2500, DEVICE)


def test_the_kernels_compile_for_a_gpu(tmp_path):
    """The interpreter accepts much that the compiler does not. The compiler needs no GPU."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"} | {
        "TRITON_CACHE_DIR": str(tmp_path)
    }
    command = [sys.executable, "-m", "tests.engine.cuda.compile"]
    done = subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert set(done.stdout.split()) == {
        "_add_and_norm",
        "_rotate_and_store",
        "_attend",
        "_join",
        "_gate",
        "_multiply_experts",
        "_score",
        "_multiply_blocks",
        "_sum_splits",
        "_look_up",
        "_multiply_expert_blocks",
    }
