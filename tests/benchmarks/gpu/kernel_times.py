"""Each kernel's share of a pass, and our matmuls and attention against torch's."""

from collections import Counter

import torch
import torch.nn.functional as F
from torch.profiler import DeviceType, ProfilerActivity, profile

from engine.cache.block_table import blocks_for
from engine.native.benchmark import Load, repeat
from tests.benchmarks.gpu.passes import prompt_spans
from tests.benchmarks.gpu.scales import DEVICE

PARTS = {"matmuls": ("_multiply", "_sum_parts"), "attention": ("_attend", "_join")}
ON_A_GPU, GAPS, PASSES = DEVICE == "cuda", "(gaps)", 3


def synchronize():
    if ON_A_GPU:
        torch.cuda.synchronize()


def kernel_seconds(decoder, spans):
    """Each kernel's seconds in one pass. Without a GPU, torch's operators stand for the kernels.

    With dependent launch a kernel starts early and waits, so its time counts from the end of the one before.
    """
    decoder.forward(spans)
    synchronize()
    with profile(activities=[ProfilerActivity.CUDA if ON_A_GPU else ProfilerActivity.CPU]) as profiler:
        for _ in range(PASSES):
            decoder.forward(spans)
        synchronize()
    events = [each for each in profiler.events() if (each.device_type == DeviceType.CUDA) == ON_A_GPU]
    seconds, ended = Counter(), min(each.time_range.start for each in events)
    for event in sorted(events, key=lambda each: each.time_range.end):
        began = max(ended, event.time_range.start)
        seconds[GAPS] += (began - ended) / PASSES / 1e6
        seconds[event.name] += (event.time_range.end - began) / PASSES / 1e6
        ended = event.time_range.end
    return seconds


def report_shares(decoder, scale):
    for load in (Load(1, 1, scale.context), Load(32, 4, scale.context)):
        seconds = kernel_seconds(decoder, load.spans())
        print(f"The kernels of a pass of {load.batch} x {load.rows} rows, in ms and as a share:")
        for name, own in seconds.most_common(9):
            print(f"  {name[:40]:40}{1e3 * own:9.3f}{own / seconds.total():6.0%}")


def report_against_torch(decoder, scale):
    print("Against torch.matmul and scaled_dot_product_attention, in ms. Torch's keys are not paged, and its")
    print("matmuls leave out the activation, which ours include. Its whole pass has our other kernels.")
    if not ON_A_GPU:
        print("Without a GPU none of our kernels is listed, so the ratios mean nothing.")
    length, many = scale.long_prompt, Load(scale.many_requests, 1, scale.context)
    cases = {
        f"a prompt of {length}": (prompt_spans(decoder.spec, length), 1, length, length),
        f"{many.batch} requests": (many.spans(), many.batch, 1, many.context + 1),
    }
    for name, (spans, requests, rows, keys) in cases.items():
        if requests * blocks_for(keys) > decoder.cache.blocks:
            print(f"The cache has no room for {name}.")
            continue
        seconds = kernel_seconds(decoder, spans)
        ours = {part: sum(seconds[kernel] for kernel in kernels) for part, kernels in PARTS.items()}
        theirs = _torch_seconds(decoder, requests, rows, keys, scale.seconds_each)
        rest = seconds.total() - sum(ours.values())
        ours["whole pass"], theirs["whole pass"] = seconds.total(), rest + sum(theirs.values())
        print(f"{name:22}     ours    torch    ratio")
        for part, own in ours.items():
            print(f"  {part:20}{1e3 * own:9.2f}{1e3 * theirs[part]:9.2f}{own / theirs[part]:9.2f}")


def _torch_seconds(decoder, requests, rows, keys, seconds):
    """One layer's operands stand for every layer's, since they are larger than a GPU's L2 cache."""

    def normal(*shape):
        return torch.randn(shape, dtype=decoder.dtype, device=DEVICE)

    def timed(work, times):
        def run():
            for _ in range(times):
                work()
            synchronize()

        return min(repeat(run, seconds))

    def products(count, linears, times):
        operands = [(normal(count, each.inputs), normal(each.outputs, each.inputs).T) for each in linears]
        return timed(lambda: [torch.matmul(*pair) for pair in operands], times)

    spec, weights, kind = decoder.spec, decoder.weights, decoder.spec.kinds[0]
    linears = [linear for sublayer in weights.layers[0] for linear in sublayer.inner.linears()]
    matmuls = products(requests * rows, linears, spec.layer_count) + products(requests, [weights.head], 1)
    q, (k, v) = (
        normal(requests, kind.heads, rows, kind.head_dim),
        normal(2, requests, kind.kv_heads, keys, kind.head_dim),
    )
    attention = timed(
        lambda: F.scaled_dot_product_attention(q, k, v, is_causal=rows > 1, enable_gqa=True), spec.layer_count
    )
    return {"matmuls": matmuls, "attention": attention}
