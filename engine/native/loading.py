"""Loads a model into the fastest decoder that the device can run, sizes its KV cache, and times it."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

import torch

from engine.cache.batch import Span
from engine.cache.block_table import BLOCK_TOKENS, blocks_for
from engine.cache.footprint import cache_tokens, length_reason, machine_memory
from engine.cache.kv_cache import KVCache
from engine.cache.sizes import CacheCosts
from engine.cpu.decoder import FusedDecoder, can_fuse
from engine.cpu.kernel_check import checked_kernels
from engine.cpu.lora import PANEL_WIDTH
from engine.cpu.packed_linear import PackedFormat
from engine.cpu.sampler import CpuSampler
from engine.cuda.batch_layout import BUCKETS
from engine.device.parallel import Shard
from engine.errors import ConfigError
from engine.host import heap
from engine.host.pauses import pause_point
from engine.loader.checkpoint import Tensors, download_weights
from engine.loader.identity import verified_weights
from engine.loader.overlay import OverlaidTensors
from engine.loader.published.methods import QuantMethod
from engine.loader.quantised_checkpoint import QuantisedOnLoad
from engine.loader.staged import StagedTensor, open_staged
from engine.loader.tensor_files import open_tensors
from engine.logs import logger
from engine.messages import Sampling
from engine.model.kinds import Experts
from engine.model.spec import CPU_CACHE_TOKENS, ModelSpec, Runtime
from engine.native.scheduler import TREE_ROWS, max_logit_rows
from engine.nn.adapters import add_lora_tables
from engine.nn.decoder import Decoder
from engine.nn.linear import OneDnnLinear
from engine.nn.weight_format import WeightFormat
from engine.nn.weights import WeightLoader, Weights
from engine.sampling.logits_processors import SamplingRow
from engine.sampling.sampler import Sampler
from engine.sampling.self_check import disagreement

_TIMED_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 64, 256)
_TIMING_SECONDS = 2.5
_STEADY_SECONDS = 0.02  # A pass of many rows that takes this long is timed only once.
_LOGIT_COPIES = 4  # as the pass returns them, as selected for verifying, after penalties, and with noise
# On a GPU, int8 takes a quarter off the pass of a draft this wide. A narrower one waits for its kernels to
# start and not for its weights, and int8 needs more kernels.
_INT8_DRAFT_WIDTH = 2048
_LEAST_CACHE_SHARE = 0.25  # of the memory that the weights leave


class ModelLoader:
    """Chooses the dtype, weight format and kernels for one model on one device, and builds its decoder."""

    def __init__(self, spec: ModelSpec, runtime: Runtime, shard: Shard | None = None) -> None:
        self.spec, self.runtime, self.shard = spec, runtime, shard or Shard()
        self.device = torch.device(runtime.device)
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise ConfigError(
                f"{spec.name!r} was given a GPU, but torch cannot use it. Install its CUDA build."
            )
        name = spec.dtype if runtime.dtype == "auto" else runtime.dtype
        if name not in ("bfloat16", "float16"):
            name = "float32"
        self._kernels, self._kernel_fault = None, None
        if self.device.type == "cpu" and runtime.cpu_kernels:
            self._kernels, self._kernel_fault = checked_kernels(name)
        if self.device.type == "cpu" and not self._kernels and runtime.dtype == "auto":
            # Without hardware for 16-bit arithmetic torch emulates it, several times slower.
            name = name if name == "bfloat16" and OneDnnLinear.available() else "float32"
        self.dtype: torch.dtype = getattr(torch, name)
        if runtime.quantization == "auto":
            pays = self._kernels or (self.device.type == "cuda" and spec.width >= _INT8_DRAFT_WIDTH)
            self.runtime = replace(runtime, quantization="int8" if pays else None)
        self.format = self._format()

    def _format(self) -> WeightFormat:
        if self._kernels:
            return PackedFormat(self._kernels, self.dtype, self.runtime.quantization)
        if self.device.type == "cuda":
            from engine.cuda.matmul.activations import multiplies_in_fp8
            from engine.cuda.weight_format import TritonFormat

            activations = self.spec.fp8_activations
            activations = activations if activations and multiplies_in_fp8(self.device) else ""
            return TritonFormat(self.device, self.dtype, self.runtime.quantization, activations)
        return WeightFormat(self.device, self.dtype)

    def open(
        self, spec: ModelSpec, other_files: tuple[str, ...] = (), target: bool = False, source: str = ""
    ) -> WeightLoader:
        """Opens a model's weights. Quantised weights are cached on disk, except a draft's quick int8.

        `source` is the name to read the files by, if that is not `spec.name`.
        """
        source = source or spec.name
        own, how = open_tensors(source, self.dtype, other_files, spec.renames), self.runtime.quantization
        tensors = own if target else self.overlaid(spec, own)
        if not how or (how == "int8" and not target):
            return self.reading(spec, tensors)
        from engine.loader.gguf.model import is_quantised_gguf  # The gguf package is slow to import.

        if is_quantised_gguf(source):
            return self.reading(spec, tensors)
        if self.device.type == "cpu" and not self._kernels:
            logger.warning(
                "Without the CPU kernels the %s weights of %r are expanded again, which saves neither memory "
                "nor time.",
                *(how, spec.name),
            )
        rounded = QuantisedOnLoad(tensors, spec, how, self.device, source)
        return self.reading(replace(spec, transposed=False), rounded)

    def open_staged(
        self, name: str, staged: Sequence[StagedTensor], method: QuantMethod | None
    ) -> WeightLoader:
        """Opens an update of this model's weights, which messages call `name`."""
        spec, how = replace(self.spec, name=name), self.runtime.quantization
        tensors = open_staged(name, staged, self.dtype, spec.renames, method)
        if not how:
            return WeightLoader(spec, tensors, self.shard, self.format, is_in_memory=True)
        return self.reading(
            replace(spec, transposed=False), QuantisedOnLoad(tensors, spec, how, self.device, None)
        )

    def overlaid(self, spec: ModelSpec, own: Tensors) -> Tensors:
        """Applies `runtime.overlay` to this loader's model, never to a target that a head borrows from."""
        overlay = self.runtime.overlay
        return OverlaidTensors(own, overlay, spec.name, self.dtype) if overlay and spec is self.spec else own

    def reading(self, spec: ModelSpec, tensors: Tensors) -> WeightLoader:
        return WeightLoader(spec, tensors, self.shard, self.format)

    def decoder(self, weights: Weights, target: bool = False) -> Decoder:
        """Only a `target` frees what has left its windows, since a drafter runs its last tokens again."""
        heap.trim()  # glibc would keep the hundreds of megabytes that loading has freed.
        spec, shard, kernels = self.spec, self.shard, self._kernels
        if has_adapters := target and self.runtime.max_loras > 0:
            sizes = self.runtime.max_loras, self.runtime.max_lora_rank, self._lora_panel_width()
            add_lora_tables(weights, *sizes, self.dtype)
        if self.device.type == "cuda":  # The checks need some memory, so they come before the cache.
            from engine.cuda.startup.first_start import check_and_tune

            check_and_tune(spec, weights, shard, self.runtime.max_num_batched_tokens)
        fused, runtime = kernels is not None and can_fuse(spec, weights, kernels), self.runtime
        costs = CacheCosts.of(spec, runtime, shard.size, self.dtype.itemsize)
        sequences = runtime.max_num_seqs
        if self.device.type == "cuda" and costs.sequence_bytes:
            sequences = self._agreed(costs.sequences(self._room()))
        costs = replace(costs, window=costs.window * target).for_sequences(sequences)
        blocks, pages = self._blocks(costs, target)
        cache = KVCache(
            spec, shard, blocks, self.dtype, self.device, runtime.aux_layers, fused,
            sequences, pages, runtime.enable_prefix_caching, has_adapters,
        )  # fmt: skip
        decoder: Decoder
        if kernels and fused:
            decoder = FusedDecoder(spec, weights, cache, shard, kernels)
        elif self.device.type == "cuda":
            from engine.cuda.decoder import cuda_decoder  # imports Triton

            decoder = cuda_decoder(spec, weights, cache, shard, self.runtime)
        else:
            decoder = Decoder(spec, weights, cache, shard)
        decoder.sampler = self.sampler()
        if self.device.type == "cuda":
            self._check_sampler(decoder)
        elif self._kernel_fault:
            decoder.kernel_faults = (self._kernel_fault,)
        return decoder

    def _lora_panel_width(self) -> int:
        if self.device.type != "cuda":
            return PANEL_WIDTH
        from engine.cuda.matmul import lora

        return lora.PANEL_WIDTH

    def sampler(self) -> Sampler:
        if self.device.type == "cuda":
            from engine.cuda.sampler.sampling import TritonSampler

            return TritonSampler(self.device)
        return CpuSampler(self._kernels) if self._kernels else Sampler(self.device)

    def _check_sampler(self, decoder: Decoder) -> None:
        """A sampler that fails on one rank is replaced on all, since all must pick the same tokens."""
        fault = disagreement(self.sampler(), self.spec.vocab_size)
        if self.shard.maximum([int(bool(fault))], self.device)[0]:
            fault = f"{fault or 'The sampling kernels failed on another rank.'} Torch samples in their place."
            logger.warning("%s", fault)
            decoder.sampler, decoder.kernel_faults = Sampler(self.device), (*decoder.kernel_faults, fault)

    def _room(self) -> float:
        """The bytes of the GPU that this model may still take."""
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return min(free - 0.05 * total, self.runtime.gpu_memory_share * total - torch.cuda.memory_reserved())

    def _agreed(self, count: int) -> int:
        """The minimum of `count` over the ranks, whose schedulers must all have the same limits."""
        return -self.shard.maximum([-count], self.device)[0]

    def _blocks(self, costs: CacheCosts, target: bool) -> tuple[int, int]:
        """Returns the number of blocks, and of the sliding layers' pages."""
        spec, runtime = self.spec, self.runtime
        if runtime.kv_cache_tokens or runtime.device == "cpu":
            blocks = blocks_for(runtime.kv_cache_tokens or CPU_CACHE_TOKENS)
            if runtime.footprint and not runtime.kv_cache_tokens:
                tokens = cache_tokens(runtime.footprint, machine_memory(), spec.max_model_len)
                blocks = self._agreed(blocks_for(tokens))
            return blocks, costs.window_pages(blocks)
        room = self._room() - costs.recurrent_bytes
        largest, most = self._largest_pass_bytes(target), (1 - _LEAST_CACHE_SHARE) * room
        if 0 < most < largest:  # Only a full batch needs `largest`, so a small GPU may still start.
            logger.warning(
                "The largest pass of %r may take %.1f GB of GPU memory, and only %.1f GB can be kept for it. "
                "Lower max_num_batched_tokens.",
                *(spec.name, largest / 1e9, most / 1e9),
            )
        blocks, pages = map(self._agreed, costs.divide(int(room - min(largest, most))))
        if blocks < 1:
            raise ConfigError(f"The weights of {spec.name!r} leave no GPU memory for the KV cache.")
        return blocks, pages

    def _largest_pass_bytes(self, target: bool) -> int:
        """Activations and logits are added, since the allocator keeps the memory that either has used."""
        spec, runtime = self.spec, self.runtime
        inner = max(sum(sublayer.kind.inner_width for sublayer in layer) for layer in spec.layers)
        split = 4 * inner // self.shard.size
        choices = max((kind.per_token for kind in spec.kinds if isinstance(kind, Experts)), default=0)
        row_bytes = (split + (8 + choices + 2 * len(runtime.aux_layers)) * spec.width) * self.dtype.itemsize
        logit_rows = max_logit_rows(runtime.max_num_batched_tokens, runtime.max_num_seqs)
        # A draft scores no prompt, and each node that it expands has a child in the same tree.
        if not target:
            logit_rows = min(logit_rows, max(runtime.max_num_seqs, TREE_ROWS // 2))
        logit_bytes = _LOGIT_COPIES * spec.vocab_size * torch.float32.itemsize
        # The graphs keep their logits twice: in their own memory, and in the buffer that they share.
        graph_bytes = 2 * min(runtime.max_num_batched_tokens, BUCKETS[-1]) * logit_bytes // _LOGIT_COPIES
        # Each request with a penalty has a count for every token, and the table is copied when it doubles.
        penalty_bytes = 3 * runtime.max_num_seqs * spec.vocab_size * torch.int32.itemsize // 2
        return (
            runtime.max_num_batched_tokens * row_bytes
            + logit_rows * logit_bytes
            + graph_bytes
            + penalty_bytes
        )


def load_decoder(spec: ModelSpec, runtime: Runtime, shard: Shard | None = None) -> Decoder:
    loader = ModelLoader(spec, runtime, shard)
    download_weights(spec.name)
    return loader.decoder(loader.open(spec).load())


# Opens one set of a target's weights with a loader, for as long as the context lasts.
WeightSource = Callable[[ModelLoader], AbstractContextManager[WeightLoader]]


def files_of(spec: ModelSpec) -> WeightSource:
    """The files that `spec` names, which must still be those that it has identified."""

    @contextmanager
    def opened(loader: ModelLoader) -> Iterator[WeightLoader]:
        with verified_weights(spec) as source:
            download_weights(source)
            yield loader.open(spec, target=True, source=source)

    return opened


def load_target(
    spec: ModelSpec, runtime: Runtime, shard: Shard | None = None, source: WeightSource | None = None
) -> Decoder:
    """The weights come from the model's own files, unless `source` has an update."""
    loader = ModelLoader(spec, runtime, shard)
    with (source or files_of(spec))(loader) as opened:
        weights = opened.load()
    decoder = loader.decoder(weights, target=True)
    if loader.shard.rank == 0:
        _log_context(spec, runtime, decoder.cache.blocks * BLOCK_TOKENS)
    return decoder


def _log_context(spec: ModelSpec, runtime: Runtime, cache_tokens: int) -> None:
    context, reason = spec.max_model_len, spec.length_reason
    if cache_tokens < context:
        reason = f"The model has {context} positions, but the cache holds no more."
        if runtime.footprint:
            reason = length_reason(runtime.footprint, machine_memory(), context)
    served = f"The context is {min(context, cache_tokens)} tokens, and the KV cache holds {cache_tokens}."
    logger.info("%s", f"{served} {reason}" if reason else served)


def time_passes(
    decoder: Decoder, max_rows: int, run: Callable[[Span], torch.Tensor] | None = None
) -> dict[int, float]:
    """Briefly measures the seconds of a forward pass by its token count. Overwrites the cache's start."""

    def time_pass(rows: int, sampling: Sampling, count: int) -> float:
        pause_point()
        decoder.sampler.wait_for_device()  # A round may still be running.
        tokens = [row % decoder.spec.vocab_size for row in range(rows)]
        span, began = Span(tokens, range(blocks_for(rows)), 0, rows, num_logits=rows), time.perf_counter()
        logits, sampler = run(span) if run else decoder.forward([span]), decoder.sampler
        sampler.fetch(sampler.best(logits, [SamplingRow(sampling, (), 0)] * len(logits), count))
        seconds = torch.tensor([time.perf_counter() - began], device=decoder.device)
        # All ranks use the mean time, so that they agree on which pass to time next.
        return float(decoder.shard.all_reduce(seconds)) / decoder.shard.size

    limit = min(max_rows, decoder.cache.window_pages * BLOCK_TOKENS, decoder.spec.max_model_len)
    sizes = [rows for rows in _TIMED_ROWS if rows <= limit]
    # A GPU compiles and loads the sampler's kernels on first use, which can outlast a draft's deadline.
    time_pass(1, Sampling(temperature=1.0, top_p=0.5), 2)
    best: dict[int, float] = {}
    spent = 0.0
    for sweep in (1, 2, 3):
        for rows in sizes:
            if rows > 8 and rows not in best and best[max(best)] * rows / max(best) > _TIMING_SECONDS / 8:
                break
            if rows > 8 and best.get(rows, 0) > _STEADY_SECONDS:
                break
            seconds = time_pass(rows, Sampling(), 1)
            best[rows] = min(seconds, best.get(rows, seconds))
            spent += seconds
        if spent + spent / sweep > _TIMING_SECONDS:  # Another sweep would not fit.
            break
    return best
