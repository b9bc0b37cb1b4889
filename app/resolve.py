"""Checks a config against its models and the cluster, before any worker starts."""

import uuid

import ray

from app.api.prompts import ChatFormat
from app.config import ServerConfig
from app.vllm_settings import vllm_settings
from deployments import placement
from deployments.blueprint import Blueprint, pack_tokenizer
from deployments.sharing import chosen_fraction, share_gpus
from engine.model.spec import CPU_CACHE_TOKENS, Runtime
from engine.vllm.version import check_version
from proposers.options import Hardware, WorkerOptions


def resolve(config: ServerConfig) -> tuple[Blueprint, ChatFormat]:
    from engine.model import describe  # here, since only this process needs transformers
    from engine.model.config import outline, sampling_defaults
    from engine.model.tokenizer import load_tokenizer

    vllm, size = vllm_settings(config) if config.backend == "vllm" else None, config.tensor_parallel_size
    if vllm:
        check_version()
    tokenizer = load_tokenizer(config.model)
    if vllm:
        spec = outline(config.model, tokenizer, config.max_model_len, config.trust_remote_code)
    else:
        spec = describe.describe(config.model, tokenizer, config.max_model_len)
    spec.check_split(size)
    drafts = [options for options in config.speculative_config if isinstance(options, WorkerOptions)]
    described = tuple((options, options.describe(spec, tokenizer)) for options in drafts)
    replicas = (config.autoscaling_config or {}).get("min_replicas", config.num_replicas)
    hardware = Hardware(**config.model_dump(include=set(Hardware.model_fields)))
    cache_tokens = config.kv_cache_tokens
    if ray.is_initialized() and not cache_tokens and "GPU" not in placement.bundle(hardware):
        cache_tokens = max(CPU_CACHE_TOKENS, config.max_model_len or 0)
    runtime = Runtime(
        dtype=config.dtype,
        cpu_kernels=config.cpu_kernels,
        kv_cache_tokens=cache_tokens,
        enable_prefix_caching=config.enable_prefix_caching,
        cuda_graphs=config.cuda_graphs,
        taps=tuple(sorted({tap for _, draft in described for tap in draft.taps})),
    )
    blueprint = Blueprint(
        instance=uuid.uuid4().hex,
        served_model_name=config.served_model_name or config.model,
        spec=spec,
        runtime=runtime,
        hardware=hardware,
        tensor_parallel_size=size,
        num_replicas=max(1, replicas),
        max_waiting_requests=config.max_waiting_requests,
        packed_tokenizer=pack_tokenizer(tokenizer.backend_tokenizer),
        drafts=described,
        vllm=vllm,
        wait_for_nodes=config.wait_for_nodes,
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens,
    )
    if ray.is_initialized() and not config.wait_for_nodes:
        blueprint = share_gpus(blueprint, chosen_fraction(config))
        workers = [(options.label, options.actors, options) for options, _ in blueprint.drafts]
        placement.check_fit([("the target", blueprint.num_replicas * size, blueprint.hardware), *workers])
    defaults = sampling_defaults(config.model) if config.generation_config == "auto" else {}
    return blueprint, ChatFormat.of(tokenizer, config, defaults)
