"""Describes a model for the native runner, or says why that cannot run it."""

import math
from dataclasses import replace
from typing import Any

from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engine.errors import ConfigError
from engine.model.config import check_length, load_config, outline_of, read_config
from engine.model.spec import Experts, Latent, ModelSpec

# Each is tested against the stock forward pass. Others can look right and be silently wrong.
ARCHITECTURES = {
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "glm4_moe": "Glm4MoeForCausalLM",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}


def describe(name: str, tokenizer: Any, max_model_len: int | None = None) -> ModelSpec:
    """A model that the native runner can run."""
    raw = read_config(name)
    expected = ARCHITECTURES.get(raw.get("model_type", ""))
    found = (raw.get("architectures") or [expected or raw.get("model_type")])[0]
    if expected is None or found != expected:
        raise ConfigError(
            f"Model {name!r} has the architecture {found} (model_type {raw.get('model_type')}), "
            f"which is not supported. Supported: {', '.join(ARCHITECTURES.values())}."
        )
    if raw.get("quantization_config"):
        raise ConfigError(f"Model {name!r} is quantised, which is not supported.")
    config = load_config(name)
    check_length(name, config, max_model_len)
    if config.rope_parameters["rope_type"] == "longrope":
        # Its frequencies switch with the length of the text, which would invalidate cached keys.
        max_model_len = max_model_len or config.rope_parameters["original_max_position_embeddings"]
    return _with_layers(outline_of(name, config, tokenizer, max_model_len), config)


def describe_layers(name: str, raw: dict[str, Any], target: ModelSpec) -> ModelSpec:
    """The layers of a head, whose config is a decoder's. It has the target's vocabulary and context."""
    kind = raw.get("model_type")
    if kind not in ARCHITECTURES:
        raise ConfigError(f"The head {name!r} has layers of model_type {kind}, which is not supported.")
    try:
        config = AutoConfig.for_model(**{key: value for key, value in raw.items() if key != "auto_map"})
    except Exception as error:
        raise ConfigError(f"The config of {name!r} cannot be loaded: {error}") from None
    return _with_layers(replace(target, name=name, tied_head=False), config)


def _sizes(config: Any) -> dict[str, Any]:
    heads = getattr(config, "num_attention_heads", 1)
    return {
        "width": config.hidden_size,
        "heads": heads,
        "kv_heads": getattr(config, "num_key_value_heads", None) or heads,
        "head_dim": getattr(config, "head_dim", None) or config.hidden_size // heads,
        "layer_count": config.num_hidden_layers,
    }


def _with_layers(spec: ModelSpec, config: Any) -> ModelSpec:
    if config.hidden_act not in ("silu", "swish"):
        raise ConfigError(f"Model {spec.name!r} uses the activation {config.hidden_act}, not silu.")
    spec, latent = replace(spec, **_sizes(config)), _latent(config)
    turned = latent.rotary_dim if latent else spec.head_dim
    frequencies, rotary_scale = _rotary(spec.name, config, turned, spec.max_model_len)
    return replace(
        spec,
        mlp_width=config.intermediate_size,
        head_dim=latent.rank + latent.rotary_dim if latent else spec.head_dim,
        epsilon=config.rms_norm_eps,
        windows=_windows(config),
        frequencies=frequencies,
        rotary_scale=rotary_scale,
        query_key_norm=config.use_qk_norm
        if config.model_type == "glm4_moe"
        else "qwen3" in config.model_type,
        experts=_experts(config),
        latent=latent,
    )


def _latent(config: Any) -> Latent | None:
    if config.model_type != "deepseek_v3":
        return None
    rope, scale = config.rope_parameters, (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope["rope_type"] != "default" and rope.get("factor", 1) > 1:
        scale *= (1 + 0.1 * rope.get("mscale_all_dim", 0) * math.log(rope["factor"])) ** 2
    return Latent(
        query_rank=config.q_lora_rank or 0,
        rank=config.kv_lora_rank,
        plain_dim=config.qk_nope_head_dim,
        rotary_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        interleaved=bool(config.rope_interleave),
        scale=scale,
    )


def _rotary(name: str, config: Any, head_dim: int, length: int) -> tuple[tuple[float, ...], float]:
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        import torch

        partial = rope.get("partial_rotary_factor", 1.0) if config.model_type in ("phi3", "glm4_moe") else 1.0
        dim = int(head_dim * partial)
        frequencies, scale = 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim), 1.0
    elif rope["rope_type"] in ROPE_INIT_FUNCTIONS:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, seq_len=length)
    else:
        raise ConfigError(f"Model {name!r} uses the unknown rope_type {rope['rope_type']}.")
    return tuple(frequencies.tolist()), float(scale)


def _windows(config: Any) -> tuple[int, ...]:
    window: int = (
        0 if config.model_type in ("llama", "glm4_moe", "deepseek_v3") else config.sliding_window or 0
    )
    if config.model_type in ("qwen2", "qwen3"):
        return tuple(window if kind == "sliding_attention" else 0 for kind in config.layer_types)
    return (window,) * int(config.num_hidden_layers)


def _experts(config: Any) -> Experts | None:
    if config.model_type in ("glm4_moe", "deepseek_v3"):
        return Experts(
            count=config.n_routed_experts,
            per_token=config.num_experts_per_tok,
            width=config.moe_intermediate_size,
            normalise=config.norm_topk_prob,
            layers=frozenset(range(config.first_k_dense_replace, config.num_hidden_layers)),
            groups=config.n_group,
            kept_groups=config.topk_group,
            scale=config.routed_scaling_factor,
            shared_width=config.moe_intermediate_size * config.n_shared_experts,
        )
    if config.model_type != "qwen3_moe" or not config.num_experts:
        return None
    sparse = range(config.decoder_sparse_step - 1, config.num_hidden_layers, config.decoder_sparse_step)
    return Experts(
        count=config.num_experts,
        per_token=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        normalise=config.norm_topk_prob,
        layers=frozenset(sparse) - frozenset(config.mlp_only_layers or ()),
    )
