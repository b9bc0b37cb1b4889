"""Mistral: every layer may have a sliding window."""

from typing import Any

from engine.model import parts
from engine.model.spec import ModelSpec

MODEL_TYPES = ("mistral",)
ARCHITECTURES = ("MistralForCausalLM",)


def build(config: Any, outline: ModelSpec) -> ModelSpec:
    attention = parts.attention(config, outline, window=config.sliding_window or 0)
    layer = parts.layer(attention, parts.mlp(config, outline))
    return parts.decoder(config, outline, [layer] * config.num_hidden_layers)
