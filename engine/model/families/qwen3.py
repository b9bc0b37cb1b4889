"""Qwen3: queries and keys have norms."""

from dataclasses import replace
from typing import Any

from engine.model import parts
from engine.model.spec import ModelSpec

MODEL_TYPES = ("qwen3", "qwen3_vl_text")
ARCHITECTURES = ("Qwen3ForCausalLM", "Qwen3VLForConditionalGeneration")


def build(config: Any, outline: ModelSpec) -> ModelSpec:
    attention, mlp = parts.attention(config, outline, query_key_norm=True), parts.mlp(config, outline)
    windows = parts.windows(config) if config.model_type == "qwen3" else [0] * config.num_hidden_layers
    return parts.decoder(config, outline, (parts.layer(replace(attention, window=w), mlp) for w in windows))
