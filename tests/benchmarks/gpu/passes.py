"""Each model's passes, against the time that reading its weights and cache must take."""

import gc
import statistics
from dataclasses import replace

import torch
import triton

from engine.cache.batch import Span
from engine.cache.block_table import BLOCK_TOKENS, blocks_for
from engine.model.spec import Runtime
from engine.native.benchmark import Load, measure_bandwidth, random_decoder, repeat, time_load, time_loads
from engine.quant.matrix import BLOCK_TYPES
from tests.benchmarks.gpu.scales import DEVICE

# Requests, and the rows of each.
BATCHES = {
    "target": [(1, 1), (1, 4), (1, 8), (1, 16), (1, 64), (32, 1), (32, 4), (32, 8)],
    "draft": [(1, 1), (1, 8), (32, 1)],
}
# Larger passes take other tiles, each of which is more kernels to compile, so one type stands for all there.
QUANTISED_BATCHES = {name: [(1, 1), (1, 16)] for name in BLOCK_TYPES if name not in ("INT4_G32", "INT4_G64")}
QUANTISED_BATCHES["Q4_K"] += [(1, 64), (32, 8)]
HEADING = "{:9} requests rows each context       ms floor ms  of bandwidth"


def report(scale):
    torch.set_num_threads(1)
    name = torch.cuda.get_device_name() if DEVICE == "cuda" else "The CPU"
    bandwidth = measure_bandwidth(torch.device(DEVICE), scale.seconds_each)
    print(f"{name} reads {bandwidth / 1e9:.0f} GB/s (torch {torch.__version__}, triton {triton.__version__})")
    print("A pass includes the host's work and its picks. Its floor is the time to read weights and cache.")
    print(HEADING.format("model"))
    for model, batches in BATCHES.items():
        contexts = scale.context, scale.long_context
        loads = [Load(batch, rows, context) for context in contexts for batch, rows in batches]
        print_passes(model, getattr(scale, model), Runtime(device=DEVICE), loads, bandwidth, scale)


def report_quantised(scale):
    torch.set_num_threads(1)
    bandwidth = measure_bandwidth(torch.device(DEVICE), scale.seconds_each)
    print("The target with every matrix in one block type. The floor counts the quantised bytes.")
    print(HEADING.format("type"))
    for name, batches in QUANTISED_BATCHES.items():
        loads = [Load(batch, rows, scale.context) for batch, rows in batches]
        print_passes(name, scale.target, Runtime(device=DEVICE, quantization=name), loads, bandwidth, scale)


def report_published(scale):
    torch.set_num_threads(1)
    bandwidth = measure_bandwidth(torch.device(DEVICE), scale.seconds_each)
    print("A plain pass should reach 74% of the bandwidth, or 56% in a mixture.")
    print("A mixture's floor counts the experts that plain decoding would wake.")
    print(HEADING.format("model"))
    loads = [Load(batch, rows, scale.context) for batch, rows in ((1, 1), (1, 8), (32, 1), (32, 4))]
    models = {
        "dense": (scale.target, None),
        "hybrid": (scale.hybrid, None),
        "mixture": (scale.mixture, None),
        "W8A8": (replace(scale.target, fp8_activations="group"), "FP8"),
        "W4A16": (scale.target, "INT4_G128"),
    }
    limits = {"max_num_seqs": 32, "max_num_batched_tokens": max(scale.prompt, 128)}
    limits["kv_cache_tokens"] = max(scale.prompt, 32 * loads[-1].blocks * BLOCK_TOKENS)
    for name, (spec, quantization) in models.items():
        _print_model(
            name, spec, Runtime(DEVICE, quantization=quantization, **limits), loads, bandwidth, scale
        )
        gc.collect()  # A decoder's graphs refer to it, and the next model needs its memory.


def _print_model(name, spec, runtime, loads, bandwidth, scale):
    decoder = random_decoder(spec, runtime)
    assert not decoder.kernel_faults, decoder.kernel_faults
    for stored in decoder.cache.paged:
        stored.normal_()
    for load in loads:
        print_pass(name, load, time_load(decoder, load, bandwidth, scale.seconds_each))
    spans = prompt_spans(spec, scale.prompt)
    if decoder.cache.recurrent:
        decoder.cache.recurrent.assign(spans)
    times = repeat(lambda: decoder.forward(spans)[0, 0].item(), scale.seconds_each)
    print(f"{name:9}{f'a prompt of {scale.prompt}':>27}{1e3 * statistics.median(times):9.2f}")


def prompt_spans(spec, length):
    return [Span([n % spec.vocab_size for n in range(length)], range(blocks_for(length)), 0, length, (), 1)]


def print_passes(name, spec, runtime, loads, bandwidth, scale):
    timings = time_loads(spec, runtime, loads, bandwidth, scale.seconds_each)
    for load, timing in zip(loads, timings, strict=True):
        print_pass(name, load, timing)


def print_pass(name, load, timing):
    seconds, floor = timing.seconds, timing.floor_seconds
    print(
        f"{name:9}{load.batch:9}{load.rows:10}{load.context:8}"
        f"{1e3 * seconds:9.2f}{1e3 * floor:9.2f}{floor / seconds:14.0%}"
    )
