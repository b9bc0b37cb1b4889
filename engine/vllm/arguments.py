"""Translates Outrider's settings into vLLM's engine arguments. Nothing here imports vLLM."""

from collections.abc import Mapping
from typing import Any

from engine.cache.block_table import BLOCK_TOKENS
from engine.errors import ConfigError
from engine.loader import hub
from engine.model.spec import ModelSpec, Runtime
from engine.vllm.graphs import capture_limits, depth_schedule

METHOD = "outrider"  # the speculative method that `internals/` registers
FITTED = -1  # the `max_model_len` with which vLLM serves as much as its cache holds

# The router owns the text, and runs the rounds one at a time on ranks that Ray has placed.
_FIXED: dict[str, Any] = {
    "async_scheduling": False,
    "skip_tokenizer_init": True,
    "language_model_only": True,  # Otherwise a multimodal checkpoint needs its processor and a tokenizer.
    "generation_config": "vllm",
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
}
_OWN_KEYS = (
    "model",
    "dtype",
    "tensor_parallel_size",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "enable_prefix_caching",
    "speculative_config",
    "trust_remote_code",
)


def check_arguments(given: Mapping[str, Any]) -> None:
    for key in given:
        if key in _OWN_KEYS:
            raise ConfigError(f"Invalid config: {key} belongs in args, not in engine_args")
        if (key, given[key]) == ("language_model_only", True):  # vLLM's recipes set this value too.
            continue
        if key in _FIXED or key in ("distributed_executor_backend", "max_num_active_seqs"):
            raise ConfigError(f"Invalid config: engine_args cannot set {key}, which Outrider depends on")


def engine_arguments(
    spec: ModelSpec, runtime: Runtime, ranks: int, gpus: int, depth: int, given: Mapping[str, Any]
) -> dict[str, Any]:
    """`gpus` is how many of the group's GPUs this rank sees, and `depth` is the longest chain.

    A `speculative_config` in `given` names one of vLLM's own speculators.
    """
    running = min(runtime.max_num_seqs, runtime.max_num_batched_tokens)
    max_seqs = min(running + depth, runtime.max_num_batched_tokens)  # with spares for `depth_schedule`
    defaults: dict[str, Any] = {"seed": 0, "disable_log_stats": True}
    if runtime.device == "cuda":
        defaults |= {
            "gpu_memory_utilization": runtime.gpu_memory_share,
            # The custom all-reduce expects rank n on visible GPU n, so every rank must see all the GPUs.
            "disable_custom_all_reduce": gpus < ranks,
        }
        given = {**given, **capture_limits(running, given)}
    elif runtime.kv_cache_tokens:  # On a GPU the attention kernel decides the block size.
        defaults["block_size"] = BLOCK_TOKENS
    if runtime.gpu_memory_utilization:  # On a CPU, vLLM applies this share to the host's memory.
        defaults["gpu_memory_utilization"] = runtime.gpu_memory_share
    model, revision = hub.split_revision(spec.name)
    revision = (spec.weights and spec.weights.commit) or revision  # A branch may move while we serve.
    pinned = {"revision": revision} if revision else {}
    speculator = given.get("speculative_config")
    if speculator and "model" not in speculator:  # The speculator's weights are in the target's checkpoint.
        speculator = speculator | pinned
    length = min(spec.max_model_len, runtime.kv_cache_tokens or spec.max_model_len)
    ours = {
        "model": model,
        **pinned,
        # vLLM's own "auto" would round a float32 checkpoint.
        "dtype": "float32" if (runtime.dtype, spec.dtype) == ("auto", "float32") else runtime.dtype,
        "tensor_parallel_size": ranks,
        "distributed_executor_backend": "external_launcher" if ranks > 1 else "uni",
        "max_model_len": given.get("max_model_len", length),
        "max_num_seqs": max_seqs,
        "max_num_active_seqs": running,
        "max_num_batched_tokens": runtime.max_num_batched_tokens,
        "enable_prefix_caching": runtime.enable_prefix_caching,
        "speculative_config": {
            **(speculator or {"method": METHOD}),
            "num_speculative_tokens": depth,
            "num_speculative_tokens_per_batch_size": depth_schedule(depth, max_seqs),
        },
    }
    return defaults | dict(given) | ours | _FIXED
