"""DeepSeek-V3 and R1: latent attention, and experts that are chosen by group."""

import math
from collections.abc import Sequence
from typing import Any

from engine.model import parts
from engine.model.kinds import Experts, LatentAttention, LayerKind
from engine.model.mtp import Mtp, MtpNames
from engine.model.spec import ModelSpec

MODEL_TYPES = ("deepseek_v3",)
ARCHITECTURES = ("DeepseekV3ForCausalLM",)


def build(config: Any, outline: ModelSpec) -> ModelSpec:
    return with_experts(config, outline, latent_attention(config, outline), after_dense_layers(config))


def after_dense_layers(config: Any) -> list[bool]:
    return [index >= config.first_k_dense_replace for index in range(config.num_hidden_layers)]


def latent_attention(config: Any, outline: ModelSpec) -> LatentAttention:
    rope, scale = config.rope_parameters, (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope["rope_type"] != "default" and rope.get("factor", 1) > 1:
        scale *= (1 + 0.1 * rope.get("mscale_all_dim", 0) * math.log(rope["factor"])) ** 2
    return LatentAttention(
        heads=config.num_attention_heads,
        query_rank=config.q_lora_rank or 0,
        rank=config.kv_lora_rank,
        plain_dim=config.qk_nope_head_dim,
        rotary_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        interleaved=bool(config.rope_interleave),
        rotary=parts.rotary(config, outline, config.qk_rope_head_dim),
        scale=scale,
    )


def with_experts(config: Any, outline: ModelSpec, attention: LayerKind, sparse: Sequence[bool]) -> ModelSpec:
    """`sparse` says which layers have experts."""
    width, shared = config.moe_intermediate_size, config.n_shared_experts
    experts = Experts(
        count=config.n_routed_experts,
        per_token=config.num_experts_per_tok,
        mlp=parts.mlp(config, outline, width),
        normalise=config.norm_topk_prob,
        groups=config.n_group,
        kept_groups=config.topk_group,
        scale=config.routed_scaling_factor,
        shared=parts.mlp(config, outline, width * shared) if shared else None,
    )
    layers = (parts.layer(attention, experts if own else parts.mlp(config, outline)) for own in sparse)
    return parts.decoder(config, outline, layers)


def mtp(config: Any, spec: ModelSpec) -> Mtp:
    """The MTP layer is built like the last decoder layer, and is numbered after it."""
    return Mtp(spec.layers[-1], mtp_names(f"model.layers.{spec.layer_count}"))


def mtp_names(prefix: str) -> MtpNames:
    return MtpNames(
        layer=prefix,
        embedding_norm=f"{prefix}.enorm",
        state_norm=f"{prefix}.hnorm",
        mix=f"{prefix}.eh_proj",
        norm=f"{prefix}.shared_head.norm",
        embedding=f"{prefix}.embed_tokens",
        head=f"{prefix}.shared_head.head",
    )
