"""GLM-4.5 to 4.7: DeepSeek's experts, with ordinary attention."""

from typing import Any

from engine.model import parts
from engine.model.families import deepseek_v3
from engine.model.spec import ModelSpec

MODEL_TYPES = ("glm4_moe",)
ARCHITECTURES = ("Glm4MoeForCausalLM",)


def build(config: Any, outline: ModelSpec) -> ModelSpec:
    attention = parts.attention(config, outline, partial=True, query_key_norm=config.use_qk_norm)
    return deepseek_v3.with_experts(config, outline, attention, deepseek_v3.after_dense_layers(config))
