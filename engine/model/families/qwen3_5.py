"""Qwen3.5 and Qwen3.6: Qwen3-Next's layers, dense or MoE, with projections not grouped by key head."""

from typing import Any

from engine.model import parts
from engine.model.families import qwen3_next
from engine.model.kinds import Experts, LayerKind
from engine.model.spec import ModelSpec

MODEL_TYPES = ("qwen3_5_text", "qwen3_5_moe_text")
ARCHITECTURES = (
    "Qwen3_5ForCausalLM",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForCausalLM",
    "Qwen3_5MoeForConditionalGeneration",
)
mtp = qwen3_next.mtp


def build(config: Any, outline: ModelSpec) -> ModelSpec:
    feed_forward: LayerKind
    if config.model_type == "qwen3_5_text":
        feed_forward = parts.mlp(config, outline)
    else:
        expert = parts.mlp(config, outline, config.moe_intermediate_size)
        shared = qwen3_next.shared_expert(config, outline)
        feed_forward = Experts(config.num_experts, config.num_experts_per_tok, expert, **shared)
    return qwen3_next.hybrid(config, outline, [feed_forward] * config.num_hidden_layers, grouped=False)
