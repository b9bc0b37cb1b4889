"""Builds the vLLM backend's engine arguments from a config, without importing vLLM."""

from app.config.server import ServerConfig
from deployments.resolved import VllmSettings
from engine.errors import ConfigError
from engine.vllm.arguments import FITTED, check_arguments
from proposers.heads.options import HeadOptions
from proposers.options import ProposerOptions
from proposers.vllm_speculators import SpeculatorOptions

_VLLM_DEPTH = 8  # vLLM sizes its buffers at start, so this bounds the depth of any later draft.
NATIVE_ONLY = ("enable_lora", "lora_modules", "weight_transfer_config", "enable_sleep_mode")
_PASSED_ON = {"logprobs_mode", "max_logprobs", "scheduling_policy"}


def vllm_settings(config: ServerConfig, reason: str | None = None) -> VllmSettings:
    """`reason` says why vLLM was chosen, unless the config names it."""
    check_arguments(config.engine_args)
    arguments = config.engine_args | {"trust_remote_code": config.trust_remote_code}
    if lacking := next((key for key in NATIVE_ONLY if getattr(config, key)), None):
        why = f". {reason}" if reason else ""
        raise ConfigError(
            f"Invalid config: {lacking} needs the native backend, and this model runs on vLLM{why}"
        )
    arguments = config.model_dump(include=_PASSED_ON, exclude_defaults=True) | arguments
    if config.quantization:
        arguments["quantization"] = config.quantization
    if not config.cuda_graphs:
        arguments["enforce_eager"] = True
    if config.gpu_memory_utilization:  # Each rank computes its own share of this fraction.
        arguments.pop("gpu_memory_utilization", None)
    if config.fit_model_len and not (config.max_model_len or config.kv_cache_tokens):
        arguments["max_model_len"] = FITTED
    proposers: list[ProposerOptions] = list(config.speculative_config)
    speculator = next((options for options in proposers if isinstance(options, SpeculatorOptions)), None)
    if speculator is None:
        fixed = [d for options in proposers if (d := options.num_speculative_tokens) != "auto"]
        return VllmSettings(max([_VLLM_DEPTH, *fixed]), arguments)
    if head := next((options for options in proposers if isinstance(options, HeadOptions)), None):
        raise ConfigError(
            f"Invalid config: {head.label} cannot run beside {speculator.label}, "
            "since vLLM gives the target's hidden states to its own speculator alone"
        )
    own = speculator.for_vllm(config.source, config.tensor_parallel_size)
    return VllmSettings(
        own["num_speculative_tokens"], arguments | {"speculative_config": own}, speculator.workers_key
    )
