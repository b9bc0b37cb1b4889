"""Compiles for an H100 each kernel that a pass of a Qwen3-like layer launches, in place of running it."""

from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from engine.cuda.decoder import GraphDecoder
from engine.cuda.sampling import TritonSampler
from engine.messages import Sampling
from engine.model.batch import Span
from engine.model.benchmark import RandomTensors, dense_shape
from engine.model.cache import KVCache
from engine.model.linear import Linear
from engine.model.parallel import Shard
from engine.model.penalties import Place
from engine.model.weights import WeightLoader

SHARED_MEMORY = 99 << 10  # the least that a recent GPU gives one program


def compile_only(kernel, *args, grid, warmup):
    given = list(zip(kernel.params, args, strict=True))
    signature = {
        p.name: "constexpr" if p.is_constexpr else p.annotation_type or mangle_type(a) for p, a in given
    }
    source = ASTSource(kernel, signature, {p.name: a for p, a in given if p.is_constexpr})
    assert triton.compile(source, GPUTarget("cuda", 90, 32)).metadata.shared <= SHARED_MEMORY
    print(kernel.__name__)


def main():
    JITFunction.run = compile_only
    spec = replace(dense_shape(2, 512, 256, 4, 1, 100), query_key_norm=True, windows=(0, 64))
    cpu, dtype = torch.device("cpu"), torch.bfloat16
    weights = WeightLoader(spec, RandomTensors(100, dtype, cpu), Shard(), cpu, Linear).load()
    decoder = GraphDecoder(spec, weights, KVCache(spec, Shard(), 4, dtype, cpu), Shard(), 128)
    for rows in (1, 100):
        decoder.forward([Span([1] * rows, range(4), 0, rows)])
    TritonSampler(cpu).best(torch.zeros(1, 100), [Place(Sampling(temperature=1), (), 0)], 1)


if __name__ == "__main__":
    main()
