"""The most telling figures, all from one start of the target."""

import statistics
import time
import traceback

import torch

from engine.messages import Sampling
from engine.model.spec import Runtime
from engine.native.benchmark import Load, measure_bandwidth, random_decoder, repeat, time_load
from engine.sampling.lease import SlotLease
from engine.sampling.logits_processors import SamplingRow
from tests.benchmarks.gpu import bits, kernel_times
from tests.benchmarks.gpu.passes import HEADING, print_pass
from tests.benchmarks.gpu.scales import DEVICE

SAMPLED_ROWS = (1, 32, 160)
SAMPLINGS = {
    "greedy": {"temperature": 0.0},
    "temperature": {"temperature": 0.7},
    "top_k": {"temperature": 0.7, "top_k": 20},
    "top_p": {"temperature": 0.7, "top_p": 0.9},
    "top_p and penalties": {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1},
}


def report(scale):
    torch.set_num_threads(1)
    bandwidth, began = measure_bandwidth(torch.device(DEVICE), scale.seconds_each), time.perf_counter()
    limits = {"max_num_batched_tokens": scale.long_prompt, "max_num_seqs": scale.many_requests}
    decoder = random_decoder(scale.target, Runtime(DEVICE, gpu_memory_share=0.8, **limits))
    name = torch.cuda.get_device_name() if DEVICE == "cuda" else "the CPU"
    print(f"The target started on {name} in {time.perf_counter() - began:.0f} s.", *decoder.kernel_faults)
    for stored in decoder.cache.paged:
        stored.normal_()  # Zeros would draw less power, and let a GPU run faster.
    sections = [
        lambda: print_passes(decoder, scale, bandwidth, [scale.context]),
        lambda: bits.report(decoder, scale),
        lambda: kernel_times.report_shares(decoder, scale),
        lambda: kernel_times.report_against_torch(decoder, scale),
        lambda: print_passes(decoder, scale, bandwidth, [scale.long_context, *scale.longest_contexts]),
        lambda: print_sampling(decoder, scale),
    ]
    failed = bool(decoder.kernel_faults)
    for section in sections:
        try:
            print()
            section()
        except Exception:  # The later sections may still have something to tell.
            traceback.print_exc()
            failed = True
    if failed:
        raise SystemExit(1)


def print_passes(decoder, scale, bandwidth, contexts):
    print(HEADING.format("model"))
    for load in (Load(1, rows, context) for context in contexts for rows in (1, 4)):
        if load.blocks > decoder.cache.blocks:
            print(f"The cache has no room for {load.context} tokens.")
            break
        print_pass("target", load, time_load(decoder, load, bandwidth, scale.seconds_each))


def print_sampling(decoder, scale):
    print(f"Sampling after {scale.long_context} tokens, in ms with the host's work, by rows:")
    print(f"{'':22}", *(f"{rows:8}" for rows in SAMPLED_ROWS))
    for name, settings in SAMPLINGS.items():
        times = (_sampling_seconds(decoder, scale, settings, rows) for rows in SAMPLED_ROWS)
        print(f"  {name:20}", *(f"{1e3 * seconds:8.3f}" for seconds in times))


def _sampling_seconds(decoder, scale, settings, rows):
    vocab, sampler = decoder.spec.vocab_size, decoder.sampler
    logits, text = (
        4 * torch.randn(rows, vocab, device=DEVICE),
        torch.randint(vocab, (scale.long_context,)).tolist(),
    )
    places = [  # As in a server, each request keeps its state on the device.
        SamplingRow(Sampling(seed=row, **settings), text, len(text) // 2, lease=SlotLease())
        for row in range(rows)
    ]
    return statistics.median(
        repeat(lambda: sampler.fetch(sampler.best(logits, places, 1)), scale.seconds_each / 5)
    )
