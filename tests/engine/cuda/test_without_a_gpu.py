"""Finds CUDA faults without a GPU, with Triton's compiler and with torch's fake tensors."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")


from engine.cuda import launch
from engine.nn.forward_pass import frequencies
from tests.engine.cuda import shapes
from tests.engine.cuda.compile import GPUS
from tests.engine.cuda.fake_gpu import CapturedRegion, assert_on_the_gpu, fake_tensors

KERNELS = {
    *("_add_and_norm", "_gate", "_times_sigmoid", "_sum_parts", "_multiply", "_multiply_heads", "_look_up"),
    *("_rotations", "_rotate_and_store", "_attend", "_join", "_store_rows"),
    *("_route", "_group_pairs", "_multiply_experts", "_combine"),
    *("_adjust", "truncate", "_pick", "count_tokens"),
    *("_plan_recurrence", "_convolve", "_delta_rule", "_gated_norm", "_convolve_blocks", "_quantise_rows"),
    *("_write_inputs", "_walk", "_move", "_shrink", "_expand"),
}


@pytest.mark.parametrize(
    "arguments",
    [["H100"], *(pytest.param([gpu, "all"], marks=pytest.mark.soak) for gpu in GPUS)],
    ids=" ".join,
)
def test_the_kernels_compile_at_real_shapes(tmp_path, arguments):
    """The interpreter accepts much that the compiler does not. The compiler needs no GPU."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.engine.cuda.compile", *arguments],
        cwd=Path(__file__).parents[3],
        env=environment | {"TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert set(done.stdout.split()) == KERNELS - ({"_quantise_rows"} if "A100" in arguments else set())


@pytest.fixture
def fake_gpu(monkeypatch):
    """Gives the names of the kernels that were launched."""
    launched = []

    def run(kernel, *args, grid, warmup, **options):
        assert_on_the_gpu(kernel.__name__, args)
        launched.append(kernel.__name__)

    monkeypatch.setattr(type(launch.await_inputs), "run", run)
    frequencies.cache_clear()
    with fake_tensors():
        yield launched
    frequencies.cache_clear()


@pytest.mark.parametrize(
    ("spec", "quantization"),
    [
        (shapes.LLAMA, None),
        (shapes.WIDE_HEADS, None),
        (shapes.GROUPED_MIXTURE, None),
        (shapes.DRAFT, "Q8_0"),
        (shapes.LATENT, "FP8"),
        (shapes.HYBRID, None),
    ],
    ids=["dense", "capped", "mixture", "quantised", "latent", "hybrid"],
)
def test_the_captured_region_stays_on_the_device(fake_gpu, spec, quantization):
    decoder = shapes.empty_decoder(spec, torch.device("cuda"), quantization)
    for rows in (1, 256):
        inputs = shapes.empty_inputs(decoder, rows)
        decoder.forward_on_device(*inputs)  # as before a capture
        fake_gpu.clear()
        with CapturedRegion():
            logits = decoder.forward_on_device(*inputs)
            decoder._from_buffers(rows, 1)
        assert (logits.shape, logits.dtype) == ((rows, spec.vocab_size), torch.float32)
        assert {"_attend", "_multiply", "_store_rows"} <= set(fake_gpu)


def test_adapters_stay_on_the_device(fake_gpu):
    decoder = shapes.empty_decoder(shapes.DRAFT, torch.device("cuda"), max_lora_rank=16)
    decoder.forward_on_device(*(inputs := shapes.empty_inputs(decoder, 8)))
    with CapturedRegion():
        decoder.forward_on_device(*inputs)
    assert {"_shrink", "_expand"} <= set(fake_gpu)


def test_a_dense_layer_is_nine_kernels(fake_gpu):
    decoder = shapes.empty_decoder(shapes.LLAMA, torch.device("cuda"))
    decoder.forward_on_device(*shapes.empty_inputs(decoder, 4))
    fake_gpu.remove("_rotations")  # once for all layers
    attention = ["_add_and_norm", "_multiply", "_rotate_and_store", "_attend", "_join", "_multiply"]
    mlp, end = (
        ["_add_and_norm", "_multiply", "_multiply"],
        ["_add_and_norm", "_store_rows", "_store_rows", "_multiply"],
    )
    assert fake_gpu == [*attention, *mlp, *end]


@pytest.mark.parametrize(
    "fault", [lambda x: x.to("cpu"), lambda x: x[0].item(), lambda x: x[x > 0], lambda x: x + torch.ones(2)]
)
def test_a_wait_or_a_tensor_on_the_host_would_be_caught(fake_gpu, fault):
    x = torch.empty(2, device="cuda")
    with CapturedRegion(), pytest.raises((AssertionError, RuntimeError), match=r"aten|device"):
        fault(x)
