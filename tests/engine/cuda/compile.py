"""Compiles for an H100 each kernel that a pass launches, in place of running it."""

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
from engine.model.families import parts
from engine.model.formats import WeightFormat
from engine.model.kinds import Experts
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


def compile_only(kernel, *args, grid, warmup, **options):
    """As a launch does it: what it learns of the pointers' alignment changes the code a great deal."""
    assert _launch(kernel, *args, grid=grid, warmup=True, **options).metadata.shared <= SHARED_MEMORY, args[
        -11:
    ]
    print(kernel.__name__)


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
    as_on_a_gpu = WeightFormat(cpu, torch.bfloat16)
    as_on_a_gpu._plain = Linear
    weights = WeightLoader(spec, RandomTensors(100, dtype, cpu), Shard(), as_on_a_gpu).load()
    decoder = GraphDecoder(spec, weights, KVCache(spec, Shard(), 4, dtype, cpu), Shard(), 128)
    for rows in (1, 100):
        decoder.forward([Span([1] * rows, range(4), 0, rows)])
    TritonSampler(cpu).best(torch.zeros(1, 100), [Place(Sampling(temperature=1), (), 0)], 1)


if __name__ == "__main__":
    main()
