"""Works out what would run for a config from the models' configs and tokenizers, without a cluster."""

import math
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from app.chat.chat_format import ChatFormat
from app.config.quantization import NATIVE
from app.config.server import SamplingDefaults, ServerConfig
from app.plan.cpu_memory import CpuSizing, runs_on_this_cpu
from app.plan.quantization import check_chosen, check_unquantised
from app.plan.recommendation import recommendation
from app.plan.scaling import scaling_options
from app.plan.vllm_settings import vllm_settings
from deployments.resolved import ResolvedConfig, pack_tokenizer
from engine.errors import ConfigError
from engine.loader import hub
from engine.logs import logger
from engine.model.spec import Runtime
from engine.vllm.version import check_version
from proposers.options import Hardware, LearningOptions, ProposerOptions, WorkerOptions
from proposers.training.online.learnable import check_learnable

_SHOWN_IF_SET = {"revision", "tokenizer", "tokenizer_revision", "download_dir", "engine_args", "lora_modules"}
_PROBE = "On a GPU, the first start tries the native kernels, and takes vLLM if they fail or are slow."


@dataclass(frozen=True, slots=True)
class DeploymentPlan:
    """What `--dry-run` prints and the builder deploys: the backend, the proposers and the sizes."""

    config: ServerConfig  # As the user gave it.
    proposers: Sequence[ProposerOptions]  # As adapted to the chosen backend.
    resolved: ResolvedConfig
    chat_format: ChatFormat
    reason: str | None  # why `backend: auto` chose vLLM
    sizing: CpuSizing
    needs_probe: bool = False  # whether the native backend has yet to be tried, if the target gets a GPU
    may_go_to_vllm: bool = False  # if it then fails
    recommendation: str | None = None  # a proposer for a config that names none

    def announce(self) -> None:
        if self.reason:
            logger.info("The backend is vLLM. %s", self.reason)
        if self.recommendation:
            logger.info("%s", self.recommendation)

    @property
    def gpus(self) -> int:
        """The number of GPUs that the deployment uses on a cluster that has enough."""
        demands = self.resolved.demands(options for options, _ in self.resolved.drafts)
        return math.ceil(round(sum(n * own.gpu_fraction for _, n, own in demands if own.device != "cpu"), 6))

    def json(self) -> dict[str, Any]:
        resolved, spec = self.resolved, self.resolved.spec
        shown = {"method", "backend", "model", "num_speculative_tokens"}
        return {
            "model": self.config.model,
            **self.config.model_dump(include=_SHOWN_IF_SET, exclude_defaults=True),
            "backend": "vllm" if resolved.vllm else "native",
            "reason": self.reason,
            **({"first_start": _PROBE} if self.needs_probe and self.may_go_to_vllm else {}),
            **({"recommendation": self.recommendation} if self.recommendation else {}),
            "dtype": resolved.dtype,
            "quantization": self.config.quantization or self.config.engine_args.get("quantization"),
            "max_model_len": spec.max_model_len,
            **({"max_model_len_reason": spec.length_reason} if spec.length_reason else {}),
            "tensor_parallel_size": resolved.tensor_parallel_size,
            "num_replicas": resolved.num_replicas,
            "gpus": self.gpus,
            "proposers": [
                {
                    key: value
                    for key, value in each.model_dump(include=shown).items()
                    if value not in ("", None)
                }
                | {"name": each.label}
                for each in self.proposers
            ],
        }


def make_plan(config: ServerConfig, native_fault: str | None = None) -> DeploymentPlan:
    """`native_fault` is what a probe found, if the model is to go to vLLM for it."""
    with hub.download_to(config.download_dir):
        return _make_plan(config, native_fault)


def _make_plan(config: ServerConfig, native_fault: str | None) -> DeploymentPlan:
    from app.plan.backend import choose_backend  # Imported late, since it loads transformers.

    scaling_options(config)
    check_unquantised(config.source, config.quantization)
    choice = choose_backend(config, native_fault)
    check_chosen(choice.config, choice.reason)
    tokenizer, proposers = choice.tokenizer, choice.config.speculative_config
    drafts = [options for options in proposers if isinstance(options, WorkerOptions)]
    described = tuple((options, options.describe(choice.spec, tokenizer)) for options in drafts)
    for options, draft in described:
        if isinstance(options, LearningOptions) and options.learn:
            check_learnable(draft)
    runtime = Runtime(
        dtype=config.dtype,
        quantization=config.quantization if config.quantization in NATIVE else None,
        cpu_kernels=config.cpu_kernels,
        kv_cache_tokens=config.kv_cache_tokens,
        enable_prefix_caching=config.enable_prefix_caching,
        cuda_graphs=config.cuda_graphs,
        gpu_memory_utilization=config.gpu_memory_utilization,
        aux_layers=tuple(sorted({aux_layer for _, draft in described for aux_layer in draft.aux_layers})),
        max_loras=config.max_loras if config.serves_adapters else 0,
        max_lora_rank=config.max_lora_rank,
        logprobs_mode=config.logprobs_mode,
    )
    resolved = ResolvedConfig(
        instance=uuid.uuid4().hex,
        served_model_name=config.served_model_name or config.model,
        spec=choice.spec,
        runtime=runtime,
        hardware=Hardware(**config.model_dump(include=set(Hardware.model_fields))),
        tensor_parallel_size=config.tensor_parallel_size,
        num_replicas=(config.autoscaling_config or {}).get("min_replicas", config.num_replicas),
        max_waiting_requests=config.max_waiting_requests,
        packed_tokenizer=pack_tokenizer(tokenizer.backend_tokenizer),
        drafts=described,
        vllm=vllm_settings(choice.config, choice.reason) if choice.config.backend == "vllm" else None,
        wait_for_nodes=config.wait_for_nodes,
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens,
        lora_modules=tuple(config.adapters.items()),
    )
    sizing = CpuSizing.of(config, resolved)
    return DeploymentPlan(
        config,
        proposers,
        sizing.on_this_machine(resolved) if runs_on_this_cpu(config) else sizing.on_gpus(resolved),
        _chat_format(config, tokenizer),
        choice.reason,
        sizing,
        choice.needs_probe,
        choice.may_go_to_vllm,
        recommendation=None
        if "speculative_config" in config.model_fields_set
        else recommendation(choice.spec, tokenizer),
    )


def _chat_format(config: ServerConfig, tokenizer: Any) -> ChatFormat:
    from engine.loader.gguf.chat_templates import with_bos
    from engine.loader.gguf.discovery import find_parts

    chat = ChatFormat.of(tokenizer, config, _sampling_defaults(config))
    source = config.tokenizer_source or config.source
    if config.chat_template and find_parts(source) and tokenizer.add_bos_token:
        # A template that was written for llama.cpp leaves the BOS token to the tokenizer.
        templates = {name: with_bos(text, tokenizer.bos_token) for name, text in chat.templates.items()}
        return replace(chat, templates=templates)
    return chat


def _sampling_defaults(config: ServerConfig) -> dict[str, float]:
    """Validates generation_config.json like the config's own defaults, since every request may use them."""
    from engine.loader import generation

    overrides = config.override_generation_config.model_dump(exclude_none=True)
    if config.generation_config == "none":
        return overrides
    own = config.generation_config == "auto"
    source = config.source if own else config.generation_config
    stated = generation.generation_config(source) if own else generation.generation_config_in(source)
    used = {
        key: stated[key] for key in SamplingDefaults.model_fields if key in stated and key not in overrides
    }
    try:
        return SamplingDefaults.parse(used).model_dump(exclude_none=True) | overrides
    except ConfigError as error:
        raise ConfigError(
            f"{generation.origin(source)} has a sampling default that cannot be used: "
            f"{str(error).removeprefix('Invalid config: ')}. Replace it with override_generation_config."
        ) from None


def plan_to_start(config: ServerConfig, native_fault: str | None = None) -> DeploymentPlan:
    """Makes the plan, checks that the backend and the weights are present, and pins the weights' identity."""
    from engine.loader.identity import identify_weights

    plan = make_plan(config, native_fault)
    resolved = plan.resolved
    with hub.download_to(config.download_dir):
        if resolved.vllm:
            _check_vllm(plan.reason)
        else:
            _check_weights(config.source)
        weights = identify_weights(config.source, "vllm" if resolved.vllm else "native")
    return replace(plan, resolved=replace(resolved, spec=replace(resolved.spec, weights=weights)))


def _check_vllm(reason: str | None) -> None:
    try:
        check_version()
    except ConfigError as error:
        raise ConfigError(f"{reason or ''} {error}".lstrip()) from None


def _check_weights(model: str) -> None:
    from engine.loader.gguf.discovery import find_parts

    if not find_parts(model) and hub.weight_files(model) == []:
        raise ConfigError(
            f"The weights of {model!r} (model.safetensors) cannot be read: there is no such file."
        )
