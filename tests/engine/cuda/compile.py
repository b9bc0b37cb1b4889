"""Compiles for an H100 each kernel that a pass of a Qwen3-like layer launches, in place of running it."""

from dataclasses import replace
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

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
DRIVER = SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
)
_launch = JITFunction.run


def compile_only(kernel, *args, grid, warmup):
    """As a launch does it: what it learns of the pointers' alignment changes the code a great deal."""
    assert _launch(kernel, *args, grid=grid, warmup=True).metadata.shared <= SHARED_MEMORY
    print(kernel.__name__)


def main():
    driver.set_active(DRIVER)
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
