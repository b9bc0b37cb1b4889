"""Compiles for an H100 each kernel that a pass launches, in place of running it."""

import re
from dataclasses import replace
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from engine.cache.batch import Span
from engine.cache.kv_cache import KVCache
from engine.cuda.decoder import GraphDecoder
from engine.cuda.experts import ExpertRouting, LinearStack
from engine.cuda.quantised import TritonLinear
from engine.cuda.sampling import TritonSampler
from engine.cuda.weight_format import TritonFormat
from engine.device.parallel import Shard
from engine.messages import Sampling
from engine.model import parts
from engine.model.kinds import Experts
from engine.native.benchmark import RandomTensors, dense_shape
from engine.nn.linear import LinearLayer
from engine.nn.weights import WeightLoader
from engine.quant.matrix import BLOCK_TYPES, Q4_K, Q6_K, Q8_0
from engine.quant.random_blocks import random_blocks
from engine.sampling.logits_processors import SamplingRow

SHARED_MEMORY = 99 << 10  # the least that a recent GPU gives one program
DRIVER = SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
)
_launch = JITFunction.run


def compile_only(kernel, *args, grid, warmup, **options):
    """As a launch does it: what it learns of the pointers' alignment changes the code a great deal."""
    compiled = _launch(kernel, *args, grid=grid, warmup=True, **options)
    assert compiled.metadata.shared <= SHARED_MEMORY, args[-11:]
    if kernel.__name__.endswith("_blocks"):
        assert_expands_in_registers(compiled.asm["ptx"])
    print(kernel.__name__)


def assert_expands_in_registers(ptx):
    """Weights are fetched ahead, and once expanded never move between threads on their way to the product."""
    loop = ptx[ptx.index("cp.async.wait_group") : ptx.rindex("wgmma.mma_async")]
    assert not re.search(r"ld\.global|st\.shared|stmatrix|shfl\.", loop)


def quantised(device, dtype):
    """Each type for decoding, and then one for each other use."""

    def layer(type):
        return TritonLinear([random_blocks(type, 128, 1024)], torch.zeros(128, dtype=dtype), device, dtype)

    x = torch.zeros(100, 1024, dtype=dtype)
    for type in BLOCK_TYPES.values():
        layer(type)(x[:1])
    layer(Q8_0)(x)
    layer(Q6_K).table()[torch.arange(3)]
    ExpertRouting(torch.tensor([[0, 1]]), 2).multiply(x[:1], LinearStack([layer(Q4_K), layer(Q4_K)]))


def main():
    driver.set_active(DRIVER)
    JITFunction.run = compile_only
    spec = dense_shape(4, 512, 256, 4, 1, 100)
    plain, mlp = spec.kinds[:2]
    attentions = [
        replace(plain, query_key_norm=True, window=64),
        replace(plain, rotary=None, sinks=True, head_dim=64),
        replace(plain, head_dim=256, gated=True),
        replace(plain, head_dim=512, value_norm=True),
    ]
    mlps = [mlp, replace(mlp, activation="gelu_tanh"), Experts(4, 2, mlp), mlp]
    cpu, dtype = torch.device("cpu"), torch.bfloat16
    spec = replace(spec, layers=tuple(map(parts.layer, attentions, mlps)))
    as_on_a_gpu = TritonFormat(cpu, torch.bfloat16)
    as_on_a_gpu._plain = LinearLayer
    weights = WeightLoader(spec, RandomTensors(100, dtype, cpu), Shard(), as_on_a_gpu).load()
    decoder = GraphDecoder(spec, weights, KVCache(spec, Shard(), 4, dtype, cpu), Shard(), 128)
    for rows in (1, 100):
        decoder.forward([Span([1] * rows, range(4), 0, rows)])
    TritonSampler(cpu).best(torch.zeros(1, 100), [SamplingRow(Sampling(temperature=1), (), 0)], 1)
    quantised(cpu, dtype)


if __name__ == "__main__":
    main()
