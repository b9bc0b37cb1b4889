"""Sizes the default context and KV cache of a target on CPUs, from an estimate of the workers' memory."""

from dataclasses import dataclass, replace
from fnmatch import fnmatch

from app.config.server import ServerConfig
from app.plan.quantization import is_stored_quantised
from deployments.resolved import DraftEntry, ResolvedConfig
from engine.cache.footprint import cache_tokens, length_reason, machine_memory
from engine.cache.sizes import CacheCosts
from engine.device.batch_limits import CPU
from engine.loader import hub
from engine.model.spec import CPU_CACHE_TOKENS, Footprint, ModelSpec, Runtime
from proposers.heads.options import HeadOptions
from proposers.options import LearningOptions

_SERVER_BYTES = 1536 << 20  # Ray, Serve, an ingress and a router
_WORKER_BYTES = 400 << 20  # Python, torch and the activations of a pass
_TRAINING_BYTES = 24  # Per weight: a float32 copy, its gradient, its average and the optimiser's state.
_QUANTIZED_BYTES = {"int8": 1.07, "int4": 0.75}  # for each weight
_PACKED_GROWTH = 1.05  # Our blocks of a published format have wider scales than its files.


@dataclass(frozen=True, slots=True)
class CpuSizing:
    """A memory estimate from the models' files. Each `on_` method sizes the KV cache for one placement."""

    config: ServerConfig
    spec: ModelSpec  # With the context length that the target would have in unlimited memory.
    replica: Footprint  # One replica's ranks, and the KV cache that the drafts keep for that replica.
    shared: Footprint

    @classmethod
    def of(cls, config: ServerConfig, resolved: ResolvedConfig) -> "CpuSizing":
        spec, runtime, ranks = resolved.spec, resolved.runtime, resolved.tensor_parallel_size
        fixed, token_bytes = cache_bytes(spec, runtime, ranks, config.max_num_seqs or CPU[0])
        if resolved.vllm:
            token_bytes += vllm_kv_elements(spec, config.trust_remote_code) * element_size(spec, runtime)
        replica = Footprint(_weight_bytes(spec, runtime) + ranks * _WORKER_BYTES + fixed, token_bytes)
        shared = Footprint(_SERVER_BYTES)
        for options, draft in resolved.drafts:
            if options.device == "cuda":
                continue
            own, workers = options.runtime(runtime), max(1, options.actors)
            fixed, token_bytes = cache_bytes(draft.model, own, 1, config.max_num_seqs or CPU[0])
            fixed += _draft_bytes((options, draft), own) + (options.kv_cache_tokens or 0) * token_bytes
            replica += Footprint(
                fixed * options.colocated, 0 if options.kv_cache_tokens else token_bytes * workers
            )
            shared += Footprint(fixed + _WORKER_BYTES) * options.actors
            if isinstance(options, LearningOptions) and options.learn and options.learn.device != "cuda":
                weights = _draft_bytes((options, draft), Runtime(dtype="float32")) // 4
                shared += Footprint(_TRAINING_BYTES * weights + _WORKER_BYTES)
        return cls(config, spec, replica, shared)

    def on_gpus(self, resolved: ResolvedConfig) -> ResolvedConfig:
        """Each rank sizes its KV cache as it loads, unless the config sets `kv_cache_tokens`."""
        return self._with_cache(resolved, self.config.kv_cache_tokens)

    def on_this_machine(self, resolved: ResolvedConfig) -> ResolvedConfig:
        config, context = self.config, self.spec.max_model_len
        if config.kv_cache_tokens:
            return self._with_cache(resolved, config.kv_cache_tokens)
        replicas = max(resolved.num_replicas, (config.autoscaling_config or {}).get("max_replicas", 1))
        footprint, memory = self.shared + self.replica * replicas, machine_memory()
        tokens = max(cache_tokens(footprint, memory, context), config.max_model_len or 0)
        return self._with_cache(resolved, tokens, length_reason(footprint, memory, context))

    def on_nodes(self, resolved: ResolvedConfig, replicas: int) -> ResolvedConfig:
        """Each rank sizes its KV cache by the memory of its own node, which hosts `replicas` replicas."""
        config = self.config
        if config.kv_cache_tokens:
            return self._with_cache(resolved, config.kv_cache_tokens)
        if config.max_model_len or resolved.vllm:
            reason = "vLLM on the CPUs of a cluster gets no longer context unless max_model_len is set."
            return self._with_cache(resolved, max(CPU_CACHE_TOKENS, config.max_model_len or 0), reason)
        unsized = self._with_cache(resolved, None)
        footprint = self.shared + self.replica * replicas
        return replace(unsized, runtime=replace(unsized.runtime, footprint=footprint))

    def _with_cache(self, resolved: ResolvedConfig, tokens: int | None, reason: str = "") -> ResolvedConfig:
        length, why = self.spec.max_model_len, self.spec.length_reason
        if tokens and tokens < length:
            why = reason or f"The model has {length} positions, but kv_cache_tokens is {tokens}."
            length = tokens
        spec = replace(resolved.spec, max_model_len=length, length_reason=why)
        return replace(resolved, spec=spec, runtime=replace(resolved.runtime, kv_cache_tokens=tokens))


def runs_on_this_cpu(config: ServerConfig) -> bool:
    """Whether `outrider serve` would run the target on this machine's CPU.

    A model without weights cannot be started here, so its plan is for any machine unless it names the device.
    """
    import torch

    from engine.loader.gguf.discovery import find_parts

    if config.device != "auto":
        return config.device == "cpu"
    return not torch.cuda.device_count() and bool(find_parts(config.source) or file_bytes(config.source))


def element_size(spec: ModelSpec, runtime: Runtime) -> int:
    if runtime.dtype == "auto" and not runtime.cpu_kernels:  # Few processors run torch quickly in 16 bits.
        return 4
    return 4 if (spec.dtype if runtime.dtype == "auto" else runtime.dtype) == "float32" else 2


def cache_bytes(spec: ModelSpec, runtime: Runtime, ranks: int, sequences: int) -> tuple[int, int]:
    """Returns the bytes of a full batch's recurrent states and of one token's KV cache, over all ranks."""
    costs = CacheCosts.of(spec, runtime, ranks, element_size(spec, runtime))
    hidden = len(runtime.aux_layers) * spec.width * element_size(spec, runtime)  # Only one rank keeps these.
    token_bytes = ranks * (costs.token_bytes + costs.window_token_bytes - hidden) + hidden
    return ranks * sequences * costs.sequence_bytes, token_bytes


def vllm_kv_elements(spec: ModelSpec, trust_remote_code: bool) -> int:
    """Estimates the KV elements per token of a vLLM-only model, as if every layer had full attention."""
    from engine.loader.config import head_counts, load_config, text_config

    hf_config = load_config(spec.name, trust_remote_code)
    heads, kv_heads = head_counts(hf_config) or (1, 1)
    dim = text_config(hf_config).to_dict().get("head_dim") or spec.width // heads
    return int(2 * spec.layer_count * kv_heads * dim)


def _draft_bytes(described: DraftEntry, runtime: Runtime) -> int:
    options, draft = described
    model, target = draft.model, draft.target
    if not isinstance(options, HeadOptions):
        return _weight_bytes(model, runtime)
    # A head has a copy of the target's embedding and output layer. An MTP layer is among the target's files.
    ends = 2 * target.vocab_size * target.width * element_size(model, runtime)
    return ends + _weight_bytes(model, runtime) // (target.layer_count if model.name == target.name else 1)


def _weight_bytes(spec: ModelSpec, runtime: Runtime) -> int:
    """The size of the weights in memory, or 0 if the model's weight files are missing."""
    from engine.loader.gguf.model import find_gguf
    from engine.loader.gguf.tensors import loaded_bytes

    size: float = element_size(spec, runtime)
    if runtime.cpu_kernels:
        quantization = "int8" if runtime.quantization == "auto" else str(runtime.quantization)
        size = _QUANTIZED_BYTES.get(quantization, size)
    if gguf := find_gguf(spec.name):
        return loaded_bytes(gguf, size, runtime.cpu_kernels)
    if (stored := file_bytes(spec.name)) and is_stored_quantised(spec.name):
        # Without the kernels the weights are expanded, from as few as four bits.
        return int(stored * (_PACKED_GROWTH if runtime.cpu_kernels else 2 * size))
    return int(stored / (4 if spec.dtype == "float32" else 2) * size)


def file_bytes(name: str) -> int:
    """A repository may hold the same weights in several formats, of which one is loaded."""
    sizes = {file: size for file, size in hub.file_sizes(name).items() if "/" not in file}
    totals = (
        sum(size for file, size in sizes.items() if fnmatch(file, pattern))
        for pattern in ("model*.safetensors", "*.safetensors", "pytorch_model*.bin")
    )
    return next(filter(None, totals), 0)
