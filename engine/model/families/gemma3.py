"""Gemma 3: norms after each sublayer too, and sliding layers with their own rotary positions."""

from dataclasses import replace
from typing import Any

from engine.errors import ConfigError
from engine.model import parts
from engine.model.kinds import Attention, Mlp, SublayerSpec
from engine.model.spec import ModelSpec

MODEL_TYPES = ("gemma3_text",)
ARCHITECTURES = ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")


def build(config: Any, outline: ModelSpec) -> ModelSpec:
    if config.use_bidirectional_attention or config.attn_logit_softcapping:
        raise ConfigError(
            f"Model {outline.name!r} has bidirectional or capped attention, which is not supported."
        )
    options = {"query_key_norm": True, "scale": config.query_pre_attn_scalar**-0.5}
    mlp = parts.mlp(config, outline, activation=config.hidden_activation)
    layers = (
        (
            attention_sublayer(parts.attention(config, outline, kind, window=window, **options)),
            mlp_sublayer(mlp),
        )
        for kind, window in zip(config.layer_types, parts.windows(config), strict=True)
    )
    return with_scaled_ends(config, parts.decoder(config, outline, layers, offset=1.0))


def attention_sublayer(attention: Attention) -> SublayerSpec:
    return SublayerSpec(attention, "self_attn", "input_layernorm", "post_attention_layernorm")


def mlp_sublayer(mlp: Mlp) -> SublayerSpec:
    return SublayerSpec(mlp, "mlp", "pre_feedforward_layernorm", "post_feedforward_layernorm")


def with_scaled_ends(config: Any, spec: ModelSpec) -> ModelSpec:
    return replace(spec, embedding_scale=spec.width**0.5, logit_cap=config.final_logit_softcapping or 0.0)
