"""Estimates whether a target's weights and cache fit a kind of GPU, on a machine that need not have one."""

from dataclasses import replace
from typing import Any

from app.plan.cpu_memory import element_size, file_bytes, vllm_kv_elements
from deployments.resolved import ResolvedConfig
from engine.cache.block_table import BLOCK_TOKENS
from engine.cache.sizes import CacheCosts
from engine.device.batch_limits import GPUS, gpu_limits
from engine.model.kinds import Experts
from engine.model.spec import ModelSpec, Runtime

_WORKING_BYTES = 3 << 30  # for CUDA itself, the graphs, and the activations and logits of a pass
_STORED_BYTES = {"fp8": 1.03, "int8": 1.07, "int4": 0.6, "four bits": 0.53}  # for each weight


def gpu_fit(name: str, resolved: ResolvedConfig, trust_remote_code: bool) -> dict[str, Any]:
    """What one rank needs. `fits` says whether there is room for one request of `max_model_len`."""
    spec, runtime, ranks = resolved.spec, resolved.runtime, resolved.tensor_parallel_size
    memory, weights = GPUS[name] << 30, _weight_bytes(spec, runtime)
    usable = memory * runtime.share_for(resolved.hardware.gpu_fraction) - _WORKING_BYTES
    tokens = None
    if weights is not None:
        runtime = resolved.with_limits(runtime, gpu_limits(name, memory))
        costs = CacheCosts.of(spec, runtime, ranks, size := element_size(spec, runtime))
        if resolved.vllm:
            own = vllm_kv_elements(spec, trust_remote_code) * size // ranks
            costs = replace(costs, token_bytes=costs.token_bytes + own)
        costs = costs.for_sequences(costs.sequences(room := usable - weights / ranks))
        tokens = BLOCK_TOKENS * costs.divide(max(0, int(room) - costs.recurrent_bytes))[0]
    return {
        "name": name,
        "memory_gb": round(memory / 1e9, 1),
        "weights_gb": None if weights is None else round(weights / ranks / 1e9, 1),
        "cache_tokens": tokens,
        "fits": None if tokens is None else tokens >= max(spec.max_model_len, runtime.kv_cache_tokens or 0),
        **({} if resolved.vllm else {"outside_kernels_and_graphs": _outside_graphs(resolved)}),
    }


def _outside_graphs(resolved: ResolvedConfig) -> list[str]:
    """The models whose passes would not be replayed as CUDA graphs of our kernels."""
    models = [(resolved.spec.name, resolved.spec), *((o.label, draft.model) for o, draft in resolved.drafts)]
    return [name for name, spec in models if not (spec.layers and resolved.runtime.cuda_graphs)]


def _weight_bytes(spec: ModelSpec, runtime: Runtime) -> float | None:
    """Over all ranks. It is unknown for a model that has neither weight files nor native layers."""
    from engine.loader.config import read_config
    from engine.loader.gguf.model import find_gguf
    from engine.loader.gguf.tensors import loaded_bytes
    from engine.loader.published.methods import quant_method

    plain = element_size(spec, runtime)
    rounded = _STORED_BYTES.get(runtime.quantization or "", plain)
    if gguf := find_gguf(spec.name):
        return loaded_bytes(gguf, rounded, in_blocks=True)
    method = quant_method(read_config(spec.name))
    if stored := file_bytes(spec.name):
        return stored if method.name else stored / (4 if spec.dtype == "float32" else 2) * rounded
    if not spec.layers:
        return None
    packed = _STORED_BYTES["fp8" if method.is_fp8 else "four bits"] if method.name else rounded
    ends = (2 - spec.tied_head) * spec.vocab_size * spec.width * rounded
    # MXFP4 checkpoints have only their experts in that format.
    sizes = (plain if method.name == "mxfp4" and not isinstance(k, Experts) else packed for k in spec.kinds)
    return ends + sum(
        size * kind.num_weights(spec.width) for size, kind in zip(sizes, spec.kinds, strict=True)
    )
