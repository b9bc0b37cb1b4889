"""Qwen3-Next: most layers have linear attention, and the rest have gated attention."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from engine.model import parts
from engine.model.families import qwen3_moe
from engine.model.kinds import LayerKind, LinearAttention
from engine.model.mtp import Mtp, MtpNames
from engine.model.spec import ModelSpec

MODEL_TYPES = ("qwen3_next",)
ARCHITECTURES = ("Qwen3NextForCausalLM",)
_MTP_NAMES = MtpNames(
    layer="mtp.layers.0",
    embedding_norm="mtp.pre_fc_norm_embedding",
    state_norm="mtp.pre_fc_norm_hidden",
    mix="mtp.fc",
    norm="mtp.norm",
    embedding="mtp.embed_tokens",
    head="lm_head",
)


def build(config: Any, outline: ModelSpec) -> ModelSpec:
    shared = shared_expert(config, outline)
    feed_forwards = [
        qwen3_moe.feed_forward(config, outline, i, **shared) for i in range(config.num_hidden_layers)
    ]
    return hybrid(config, outline, feed_forwards, grouped=True)


def shared_expert(config: Any, outline: ModelSpec) -> dict[str, Any]:
    return {"shared": parts.mlp(config, outline, config.shared_expert_intermediate_size), "shared_gate": True}


def hybrid(config: Any, outline: ModelSpec, feed_forwards: Sequence[LayerKind], grouped: bool) -> ModelSpec:
    full = _full(config, outline)
    linear = LinearAttention(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_width=config.linear_conv_kernel_dim,
        grouped=grouped,
    )
    layers = (
        parts.layer(linear, own, "linear_attn") if kind == "linear_attention" else parts.layer(full, own)
        for kind, own in zip(config.layer_types, feed_forwards, strict=True)
    )
    spec = parts.decoder(config, outline, layers, offset=1.0)
    return replace(spec, renames=((r"\.shared_expert\.", ".shared_experts."),))


def mtp(config: Any, spec: ModelSpec) -> Mtp:
    """The MTP layer is like the first layer, but with full attention. Qwen3-Next's config omits it."""
    return Mtp(parts.layer(_full(config, spec), spec.layers[0][1].kind), _MTP_NAMES, implied=True)


def _full(config: Any, outline: ModelSpec) -> LayerKind:
    return parts.attention(config, outline, partial=True, query_key_norm=True, gated=True)
