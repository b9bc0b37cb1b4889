"""Benchmarks forward passes on random weights, against the floor that memory bandwidth sets."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from engine.cache.batch import Span
from engine.cache.block_table import BLOCK_TOKENS, blocks_for
from engine.cache.sizes import paged_layers, recurrent_layers
from engine.device import memory
from engine.loader.checkpoint import Shape
from engine.messages import Sampling
from engine.model import parts
from engine.model.kinds import Attention, Mlp, Rotary
from engine.model.spec import ModelSpec, Runtime
from engine.native.loading import ModelLoader
from engine.nn.decoder import Decoder
from engine.nn.layers.experts import ExpertsLayer
from engine.nn.layers.residual import operations
from engine.nn.weight_slice import ALL
from engine.quant.matrix import BLOCK_TYPES, BlockType, Matrix
from engine.quant.quantize import block_type
from engine.quant.random_blocks import random_blocks
from engine.sampling.logits_processors import SamplingRow

_BANDWIDTH_BYTES = 1 << 30  # more than any processor's cache
_BANDWIDTH_WIDTH = 8192
_SECONDS_EACH = 1.0
_DEVIATION = 0.05 / 12**0.5  # the standard deviation of random weights, quantised or not


@dataclass(frozen=True, slots=True)
class Load:
    """A forward pass in which each of `batch` requests has `context` cached tokens and `rows` new ones."""

    batch: int
    rows: int
    context: int

    @property
    def blocks(self) -> int:
        return blocks_for(self.context + self.rows)

    def spans(self) -> list[Span]:
        rows, context, chain = self.rows, self.context, tuple(range(-1, self.rows - 2))
        tables = (range(index * self.blocks, (index + 1) * self.blocks) for index in range(self.batch))
        return [Span([1] * rows, t, context, context + 1, chain, rows) for t in tables]


@dataclass(frozen=True, slots=True)
class PassTiming:
    rows: int  # for each request
    seconds: float
    floor_seconds: float


class RandomTensors:
    """A checkpoint of random weights. `quantization` is int8, int4 or the name of a GGUF block type."""

    def __init__(
        self, vocab_size: int, dtype: torch.dtype, device: torch.device, quantization: str | None = None
    ) -> None:
        self._vocab_size, self._dtype, self._device = vocab_size, dtype, device
        self._quantization, self._seeds = quantization, itertools.count()

    def __contains__(self, key: str) -> bool:
        return False  # Only optional tensors, such as biases, are looked for.

    def read(
        self, key: str, shape: Shape, *index: slice | int, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        sizes = [size or self._vocab_size for size in shape]
        tensor = torch.rand(sizes, dtype=dtype or self._dtype, device=self._device)
        return tensor.sub_(0.5).mul_(0.05).add_(len(sizes) == 1)[index or slice(None)]

    def matrix(self, key: str, shape: Shape, *index: slice | int) -> Matrix:
        outputs, inputs = (size or self._vocab_size for size in shape[-2:])
        if (type := self._block_type(inputs, by_token=shape[0] is None)) is None:
            return self.read(key, shape, *index)
        rows, columns, *_ = (*(each for each in index if isinstance(each, slice)), ALL, ALL)
        blocks = random_blocks(type, len(range(outputs)[rows]), inputs, next(self._seeds), _DEVIATION)
        return blocks.columns(columns)

    def _block_type(self, inputs: int, by_token: bool) -> BlockType | None:
        if self._quantization in BLOCK_TYPES:
            return BLOCK_TYPES[self._quantization]
        return block_type(inputs, self._quantization, by_token) if self._quantization else None


def dense_shape(
    layers: int, width: int, mlp_width: int, heads: int, kv_heads: int, vocab_size: int
) -> ModelSpec:
    dim = width // heads
    rotary = Rotary(tuple(1e4 ** (-2 * pair / dim) for pair in range(dim // 2)))
    return ModelSpec(
        name="random weights",
        dtype="bfloat16",
        vocab_size=vocab_size,
        width=width,
        layer_count=layers,
        max_model_len=1 << 20,
        tied_head=False,
        eos_token_ids=frozenset(),
        layers=(parts.layer(Attention(heads, kv_heads, dim, rotary, dim**-0.5), Mlp(mlp_width)),) * layers,
    )


def random_decoder(spec: ModelSpec, runtime: Runtime) -> Decoder:
    """Here the runtime's `quantization` may also name a block type."""
    loader = ModelLoader(spec, replace(runtime, quantization=None))
    tensors = RandomTensors(spec.vocab_size, loader.dtype, loader.device, runtime.quantization)
    return loader.decoder(loader.reading(spec, tensors).load())


def measure(
    spec: ModelSpec, runtime: Runtime, sizes: Sequence[int], batch: int, context: int
) -> tuple[float, list[PassTiming]]:
    """Returns the memory bandwidth in bytes per second, and the time to verify a chain of each size."""
    bandwidth = measure_bandwidth(ModelLoader(spec, replace(runtime, quantization=None)).device)
    return bandwidth, list(time_loads(spec, runtime, [Load(batch, n, context) for n in sizes], bandwidth))


def time_loads(
    spec: ModelSpec, runtime: Runtime, loads: Sequence[Load], bandwidth: float, seconds: float = _SECONDS_EACH
) -> Iterator[PassTiming]:
    """Times each batch shape's forward pass and sampling for about `seconds`, all on one model."""
    runtime = replace(
        runtime,
        kv_cache_tokens=BLOCK_TOKENS * max(load.batch * load.blocks for load in loads),
        max_num_seqs=max(load.batch for load in loads),
        max_num_batched_tokens=max(load.batch * load.rows for load in loads),
    )
    decoder = random_decoder(spec, runtime)
    for stored in decoder.cache.paged:
        stored.fill_(0.01)  # The OS would map all untouched pages to one page of zeros.
    for load in loads:
        yield time_load(decoder, load, bandwidth, seconds)


def time_load(decoder: Decoder, load: Load, bandwidth: float, seconds: float) -> PassTiming:
    cache, sampler, spans = decoder.cache, decoder.sampler, load.spans()

    def run() -> None:
        logits = decoder.forward(spans)
        sampler.fetch(sampler.best(logits, [SamplingRow(Sampling(), (), 0)] * len(logits), 1))

    if cache.recurrent:
        cache.recurrent.assign(spans)
    floor = least_bytes(decoder, load.batch, load.context) / bandwidth
    return PassTiming(load.rows, statistics.median(repeat(run, seconds)), floor)


def least_bytes(decoder: Decoder, batch: int, context: int) -> float:
    """What plain decoding must read: the weights, but only of the experts that it wakes, and the caches."""
    spec, weights, ranks = decoder.spec, decoder.weights, decoder.shard.size
    total = float(weights.layer_bytes + weights.head.nbytes)
    for op in operations(weights.sublayers):
        if isinstance(op, ExpertsLayer):
            asleep = (1 - op.router.spec.per_token / len(op.experts)) ** batch
            total -= asleep * sum(linear.nbytes for expert in op.experts for linear in expert.linears())
    numbers = sum(
        each.numbers * min(context, each.window or context) for each in paged_layers(spec, ranks).values()
    )
    states = sum(each.state for each in recurrent_layers(spec, ranks).values())
    return total + batch * (numbers * decoder.cache.dtype.itemsize + states * torch.float32.itemsize)


def measure_bandwidth(device: torch.device, seconds: float = _SECONDS_EACH) -> float:
    """Bytes per second, by a sum or a product. A CPU reads several rows at once faster than one stream."""
    rows = _BANDWIDTH_BYTES // (4 * _BANDWIDTH_WIDTH) * (1 if device.type == "cpu" else 4)
    numbers = memory.zeros((rows, _BANDWIDTH_WIDTH), torch.float32, device).fill_(1)
    times = repeat(lambda: numbers.sum().item(), seconds)
    times += repeat(lambda: (numbers @ numbers[0])[0].item(), seconds)
    return numbers.nbytes / min(times)


def repeat(work: Callable[[], object], seconds: float) -> list[float]:
    """Returns the seconds of each of at least five calls, after one to warm up."""
    work()
    times: list[float] = []
    while len(times) < 5 or sum(times) < seconds:
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return times
