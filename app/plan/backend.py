"""Chooses the native backend or vLLM for a config, and builds the target's `ModelSpec` for it."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from importlib.util import find_spec
from typing import Any

from app.config.quantization import NATIVE
from app.config.server import ServerConfig
from app.plan.architecture_checks import check_generates_text, check_vllm_knows
from app.plan.quantization import check_native
from app.plan.vllm_settings import NATIVE_ONLY
from engine.errors import ConfigError
from engine.loader import hub
from engine.loader.config import (
    check_length,
    head_counts,
    in_mistral_format,
    is_quantised,
    load_config,
    outline,
    read_config,
    text_config,
    yarn_overrides,
)
from engine.loader.gguf.discovery import find_parts
from engine.loader.tokenizer import load_tokenizer
from engine.model.kinds import LinearAttention
from engine.model.spec import ModelSpec
from engine.native import describe
from proposers.heads.options import HeadOptions, named_head
from proposers.mtp import MtpOptions
from proposers.options import ProposerOptions
from proposers.vllm_speculators import SpeculatorOptions, as_speculator


@dataclass(frozen=True, slots=True)
class BackendChoice:
    config: ServerConfig  # With the chosen backend, and the engine arguments and proposers adapted to it.
    spec: ModelSpec
    tokenizer: Any
    reason: str | None = None  # why `auto` chose vLLM
    needs_probe: bool = False  # whether `auto` keeps the native backend on a GPU only if a probe passes
    may_go_to_vllm: bool = False


def choose_backend(config: ServerConfig, native_fault: str | None = None) -> BackendChoice:
    """`native_fault` is what a probe found, if the model is to go to vLLM for it."""
    name, reason = config.source, native_fault
    if gguf := bool(find_parts(name)):
        _check_gguf(config)
    no_overrides = "hf_overrides" not in config.engine_args  # Overrides may change the architecture.
    if no_overrides:
        check_generates_text(name)
    tokenizer = load_tokenizer(name, config.trust_remote_code, config.tokenizer_source)
    if config.backend != "vllm" and not native_fault:
        try:
            spec = _with_tokenizer(_native_spec(config, tokenizer), config, tokenizer)
        except ConfigError as error:
            if config.backend == "native" or gguf:
                raise
            reason = str(error)
        else:
            native = config.model_copy(update={"backend": "native"})
            needs_probe = config.backend == "auto" and not gguf and _needs_probe(config, spec)
            return BackendChoice(native, spec, tokenizer, None, needs_probe, _may_go_to_vllm(config))
    _check_proposers(config, "vllm", reason)
    hf_config = load_config(name, config.trust_remote_code)
    if no_overrides:
        check_vllm_knows(name, config.trust_remote_code)
        _check_vllm_ranks(config, hf_config)
        config = _with_yarn(config, hf_config)
    spec = outline(name, tokenizer, config.max_model_len, config.trust_remote_code)
    spec = _with_tokenizer(spec, config, tokenizer)
    proposers: list[ProposerOptions] = list(config.speculative_config)
    if getattr(text_config(hf_config), "num_nextn_predict_layers", 0):  # MTP layers in DeepSeek's layout
        proposers = [_with_mtp_fallback(options, spec, tokenizer) for options in proposers]
    heads = [options for options in proposers if isinstance(options, HeadOptions | SpeculatorOptions)]
    if len(heads) == 1 and _varied_heads(config):  # vLLM's speculator can run beside no other head.
        proposers[proposers.index(heads[0])] = as_speculator(heads[0]) or heads[0]
    config = config.model_copy(update={"backend": "vllm", "speculative_config": proposers})
    return BackendChoice(config, spec, tokenizer, reason)


def _with_tokenizer(spec: ModelSpec, config: ServerConfig, tokenizer: Any) -> ModelSpec:
    if (source := config.tokenizer_source) and tokenizer.vocab_size > spec.vocab_size:
        raise ConfigError(
            f"The tokenizer of {source!r} has {tokenizer.vocab_size} tokens, "
            f"but {spec.name!r} has only {spec.vocab_size}."
        )
    return replace(spec, tokenizer=source)


def _vllm_only_settings(config: ServerConfig) -> list[str]:
    asked = [f"engine_args is for vLLM ({', '.join(config.engine_args)})"] * bool(config.engine_args)
    return asked + ["trust_remote_code is for vLLM"] * config.trust_remote_code


def _check_gguf(config: ServerConfig) -> None:
    """Refuses a setting that needs vLLM, which cannot read GGUF files."""
    asked = _vllm_only_settings(config)
    asked += [
        f"the proposer {options.label} needs vLLM"
        for options in config.speculative_config
        if "native" not in options.backends
    ]
    if config.backend == "vllm" or asked:
        cause = "the backend is vllm" if config.backend == "vllm" else asked[0]
        raise ConfigError(
            f"Model {config.model!r} is a GGUF file, which only the native backend reads, but {cause}."
        )


def _native_spec(config: ServerConfig, tokenizer: Any) -> ModelSpec:
    name = config.source
    if asked := _vllm_only_settings(config):
        raise ConfigError(f"{asked[0]}.")
    check_native(config)
    _check_proposers(config, "native")
    if in_mistral_format(name):
        raise ConfigError(f"Model {name!r} is in Mistral's own format, which only vLLM reads.")
    if (files := hub.weight_files(name)) and not any(fnmatch(f, own) for f in files for own in hub.WEIGHTS):
        raise ConfigError(f"Model {name!r} has its weights in {files[0]}, which only vLLM reads.")
    spec = describe.describe(name, tokenizer, config.max_model_len)
    spec.check_split(config.tensor_parallel_size)
    for options in _varied_heads(config):  # A variant that we lack may still run inside vLLM.
        if as_speculator(options):
            options.describe(spec, tokenizer)
    return spec


def _varied_heads(config: ServerConfig) -> list[HeadOptions]:
    heads = [options for options in config.speculative_config if isinstance(options, HeadOptions)]
    return [options for options in heads if options.model and named_head(read_config(options.model))]


def _needs_probe(config: ServerConfig, spec: ModelSpec) -> bool:
    """Whether vLLM has specialised kernels for this config, which ours may not match on every GPU."""
    is_hybrid = any(isinstance(kind, LinearAttention) for kind in spec.kinds)
    return is_hybrid or is_quantised(read_config(spec.name)) or bool(_varied_heads(config))


def _may_go_to_vllm(config: ServerConfig) -> bool:
    suits = all("vllm" in each.backends for each in config.speculative_config)
    suits &= not any(getattr(config, key) for key in NATIVE_ONLY)
    return suits and config.quantization not in NATIVE and bool(find_spec("vllm"))


def _with_mtp_fallback(options: ProposerOptions, target: ModelSpec, tokenizer: Any) -> ProposerOptions:
    """Leaves the target's MTP layer to vLLM's speculator if Outrider's MTP head cannot load it."""
    if isinstance(options, MtpOptions) and not options.model:
        try:
            options.describe(target, tokenizer)
        except ConfigError:
            with suppress(ConfigError):  # If vLLM refuses too, the MTP head's error is reported later.
                if speculator := as_speculator(options):
                    speculator.for_vllm(target.name, ranks=1)
                    return speculator
    return options


def _check_proposers(config: ServerConfig, backend: str, reason: str | None = None) -> None:
    for options in config.speculative_config:
        if backend not in options.backends:
            needs = f"The proposer {options.label} needs backend: {options.backends[0]}."
            raise ConfigError(f"{needs} {reason}" if reason else needs)
        if isinstance(options, SpeculatorOptions) and options.model and find_parts(options.model):
            raise ConfigError(
                f"The proposer {options.label} runs inside vLLM, which does not read GGUF files."
            )


def _check_vllm_ranks(config: ServerConfig, hf_config: Any) -> None:
    if not (counts := head_counts(hf_config)):
        return
    heads, kv_heads = counts
    fitting = [n for n in range(1, heads + 1) if heads % n == 0 and 0 in (kv_heads % n, n % kv_heads)]
    split = f"{heads} attention heads and {kv_heads} KV heads"
    if linear := getattr(text_config(hf_config), "linear_num_key_heads", None):
        fitting, split = [n for n in fitting if linear % n == 0], f"{linear} linear key heads, {split}"
    if config.tensor_parallel_size not in fitting:
        raise ConfigError(
            f"tensor_parallel_size {config.tensor_parallel_size} does not divide the {split} "
            f"of {config.model!r}. These sizes do: {fitting}."
        )


def _with_yarn(config: ServerConfig, hf_config: Any) -> ServerConfig:
    """Adds `hf_overrides` for YaRN: vLLM caps the context at the stated length and ignores `attn_factor`."""
    unchecked = os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "0").lower() in ("1", "true")
    length = None if unchecked else config.max_model_len
    check_length(config.model, hf_config, length)
    if not (overrides := yarn_overrides(hf_config, length)):
        return config
    return config.model_copy(update={"engine_args": config.engine_args | {"hf_overrides": overrides}})
