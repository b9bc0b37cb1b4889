"""Times the runner's passes on random weights, against the time that reading them must take."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from engine.messages import Sampling
from engine.model import memory
from engine.model.batch import Span
from engine.model.blocks import BLOCK_TOKENS, blocks_for
from engine.model.cache import KVCache
from engine.model.checkpoint import Shape
from engine.model.loading import Loader
from engine.model.penalties import Place
from engine.model.spec import ModelSpec, Runtime

_BANDWIDTH_BYTES = 1 << 30  # more than any cache
_BANDWIDTH_WIDTH = 8192
_SECONDS_EACH = 1.0


@dataclass(frozen=True, slots=True)
class Timing:
    rows: int  # for each request
    seconds: float
    floor_seconds: float


class RandomTensors:
    def __init__(self, vocab_size: int, dtype: torch.dtype, device: torch.device) -> None:
        self._vocab_size, self._dtype, self._device = vocab_size, dtype, device

    def __contains__(self, key: str) -> bool:
        return False  # of the optional ones

    def read(
        self, key: str, shape: Shape, *index: slice | int, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        sizes = [size or self._vocab_size for size in shape]
        tensor = torch.rand(sizes, dtype=dtype or self._dtype, device=self._device)
        return tensor.sub_(0.5).mul_(0.05).add_(len(sizes) == 1)[index or slice(None)]


def dense_shape(
    layers: int, width: int, mlp_width: int, heads: int, kv_heads: int, vocab_size: int
) -> ModelSpec:
    dim = width // heads
    return ModelSpec(
        name="random weights",
        dtype="bfloat16",
        vocab_size=vocab_size,
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=dim,
        windows=(0,) * layers,
        max_model_len=1 << 20,
        tied_head=False,
        eos_token_ids=frozenset(),
        mlp_width=mlp_width,
        frequencies=tuple(1e4 ** (-2 * pair / dim) for pair in range(dim // 2)),
    )


def measure(
    spec: ModelSpec, runtime: Runtime, sizes: Sequence[int], batch: int, context: int
) -> tuple[float, list[Timing]]:
    """The memory's bytes per second, and a pass with its picks for each size of chain."""
    per_request = blocks_for(context + max(sizes))
    runtime = replace(
        runtime, kv_cache_tokens=BLOCK_TOKENS * per_request * batch, max_num_batched_tokens=batch * max(sizes)
    )
    loader = Loader(spec, runtime)
    bandwidth = _bandwidth(loader.device)
    decoder = loader.decoder(
        loader.reading(spec, RandomTensors(spec.vocab_size, loader.dtype, loader.device)).load()
    )
    decoder.cache.keys.fill_(0.01)  # untouched pages would all be one page of zeros
    decoder.cache.values.fill_(0.01)
    cached = batch * context * KVCache.numbers_per_token(spec, 1, ()) * loader.dtype.itemsize
    floor = (decoder.weights.layer_bytes + decoder.weights.head.nbytes + cached) / bandwidth

    def run(rows: int) -> None:
        tables = (range(index * per_request, (index + 1) * per_request) for index in range(batch))
        logits = decoder.forward(
            [Span([1] * rows, t, context, context + 1, range(-1, rows - 2), rows) for t in tables]
        )
        sampler = decoder.sampler
        sampler.fetch(sampler.best(logits, [Place(Sampling(), (), 0)] * len(logits), 1))

    return bandwidth, [Timing(rows, statistics.median(_repeat(partial(run, rows))), floor) for rows in sizes]


def _bandwidth(device: torch.device) -> float:
    """The better of two ways to read: a CPU is quicker with several rows at once than with one stream."""
    rows = _BANDWIDTH_BYTES // (4 * _BANDWIDTH_WIDTH) * (1 if device.type == "cpu" else 4)
    numbers = memory.zeros((rows, _BANDWIDTH_WIDTH), torch.float32, device).fill_(1)
    times = _repeat(lambda: numbers.sum().item()) + _repeat(lambda: (numbers @ numbers[0])[0].item())
    return numbers.nbytes / min(times)


def _repeat(work: Callable[[], object]) -> list[float]:
    work()
    times: list[float] = []
    while len(times) < 5 or sum(times) < _SECONDS_EACH:
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return times
