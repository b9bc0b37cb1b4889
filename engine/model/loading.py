"""Builds the fastest decoder that a device can run, and times it."""

import time

import torch

from engine.errors import ConfigError
from engine.kernels.library import load_kernels
from engine.model.batch import Span
from engine.model.blocks import BLOCK_TOKENS, blocks_for
from engine.model.cache import KVCache
from engine.model.checkpoint import Checkpoint
from engine.model.decoder import Decoder
from engine.model.fused import FusedDecoder, can_fuse
from engine.model.linear import OneDnnLinear, linear_maker
from engine.model.memory import return_freed_memory
from engine.model.parallel import Shard
from engine.model.spec import CPU_CACHE_TOKENS, ModelSpec, Runtime
from engine.model.weights import WeightLoader

_TIMED_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 64, 256)
_TIMING_SECONDS = 2.5


def load_decoder(spec: ModelSpec, runtime: Runtime, shard: Shard | None = None) -> Decoder:
    shard, device = shard or Shard(), torch.device(runtime.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ConfigError(f"{spec.name!r} was given a GPU, but torch cannot use it. Install its CUDA build.")
    name = spec.dtype if runtime.dtype == "auto" else runtime.dtype
    if name not in ("bfloat16", "float16"):
        name = "float32"
    kernels = None
    if device.type == "cpu" and runtime.cpu_kernels:
        kernels = load_kernels("int8" if runtime.int8 else name, name)
    if device.type == "cpu" and not kernels and runtime.dtype == "auto":
        # Without hardware for 16-bit arithmetic torch emulates it, several times slower.
        name = name if name == "bfloat16" and OneDnnLinear.available() else "float32"
    dtype = getattr(torch, name)
    checkpoint = Checkpoint(spec.name, dtype)
    weights = WeightLoader(spec, checkpoint, shard, device, linear_maker(device, kernels)).load()
    return_freed_memory()
    blocks = _cache_blocks(spec, runtime, shard, dtype)
    cache = KVCache(spec.layers, blocks, spec.kv_heads // shard.size, spec.head_dim, dtype, device)
    if kernels and can_fuse(spec, shard, kernels):
        return FusedDecoder(spec, weights, cache, shard, kernels)
    return Decoder(spec, weights, cache, shard)


def _cache_blocks(spec: ModelSpec, runtime: Runtime, shard: Shard, dtype: torch.dtype) -> int:
    if runtime.kv_cache_tokens or runtime.device == "cpu":
        return blocks_for(runtime.kv_cache_tokens or CPU_CACHE_TOKENS)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    room = min(free - 0.1 * total, runtime.gpu_memory_share * total - torch.cuda.memory_reserved())
    token_bytes = 2 * spec.layers * spec.kv_heads // shard.size * spec.head_dim * dtype.itemsize
    blocks = torch.tensor([int(room) // (token_bytes * BLOCK_TOKENS)], device=runtime.device)
    if shard.size > 1:  # every rank runs the same scheduler, so they must agree
        torch.distributed.all_reduce(blocks, torch.distributed.ReduceOp.MIN)
    if int(blocks) < 1:
        raise ConfigError(f"The weights of {spec.name!r} leave no GPU memory for the KV cache.")
    return min(int(blocks), runtime.max_num_seqs * blocks_for(spec.max_model_len))


def time_passes(decoder: Decoder, max_rows: int) -> dict[int, float]:
    """Seconds per pass by rows, measured for a moment. Overwrites the start of the cache."""
    limit = min(max_rows, decoder.cache.blocks * BLOCK_TOKENS, decoder.spec.max_model_len)
    sizes = [rows for rows in _TIMED_ROWS if rows <= limit]
    _time_pass(decoder, 1)
    best: dict[int, float] = {}
    spent = 0.0
    for _ in range(3):
        for rows in sizes:
            if rows > 8 and rows not in best and best[max(best)] * rows / max(best) > _TIMING_SECONDS / 8:
                break
            seconds = _time_pass(decoder, rows)
            best[rows] = min(seconds, best.get(rows, seconds))
            spent += seconds
        if spent > _TIMING_SECONDS:
            break
    return best


def _time_pass(decoder: Decoder, rows: int) -> float:
    tokens = [row % decoder.spec.vocab_size for row in range(rows)]
    began = time.perf_counter()
    decoder.forward([Span(tokens, range(blocks_for(rows)), 0, rows, wanted=rows)])[0, 0].item()
    seconds = torch.tensor([time.perf_counter() - began], device=decoder.device)
    # The mean over the ranks, so that all of them decide on the same next pass.
    return float(decoder.shard.all_reduce(seconds)) / decoder.shard.size
