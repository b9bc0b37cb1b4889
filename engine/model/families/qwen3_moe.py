"""Qwen3 with experts."""

from typing import Any

from engine.model import parts
from engine.model.kinds import Experts, LayerKind
from engine.model.spec import ModelSpec

MODEL_TYPES = ("qwen3_moe",)
ARCHITECTURES = ("Qwen3MoeForCausalLM",)


def build(config: Any, outline: ModelSpec) -> ModelSpec:
    attention = parts.attention(config, outline, query_key_norm=True, window=config.sliding_window or 0)
    layers = (
        parts.layer(attention, feed_forward(config, outline, index))
        for index in range(config.num_hidden_layers)
    )
    return parts.decoder(config, outline, layers)


def feed_forward(config: Any, outline: ModelSpec, index: int, **options: Any) -> LayerKind:
    dense = (index + 1) % config.decoder_sparse_step or index in (config.mlp_only_layers or ())
    if dense or not config.num_experts:
        return parts.mlp(config, outline)
    expert = parts.mlp(config, outline, config.moe_intermediate_size)
    return Experts(config.num_experts, config.num_experts_per_tok, expert, config.norm_topk_prob, **options)
