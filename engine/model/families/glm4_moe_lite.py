"""GLM-4.7-Flash: DeepSeek-V3's layers, with a list that says which of them have experts."""

from typing import Any

from engine.model.families import deepseek_v3
from engine.model.spec import ModelSpec

MODEL_TYPES = ("glm4_moe_lite",)
ARCHITECTURES = ("Glm4MoeLiteForCausalLM",)


def build(config: Any, outline: ModelSpec) -> ModelSpec:
    sparse = [kind == "sparse" for kind in config.mlp_layer_types]
    return deepseek_v3.with_experts(config, outline, deepseek_v3.latent_attention(config, outline), sparse)
