"""Phi-3 and Phi-4: only part of a head may be rotated."""

from typing import Any

from engine.model import parts
from engine.model.spec import ModelSpec

MODEL_TYPES = ("phi3",)
ARCHITECTURES = ("Phi3ForCausalLM",)


def build(config: Any, outline: ModelSpec) -> ModelSpec:
    attention = parts.attention(config, outline, partial=True, window=config.sliding_window or 0)
    layer = parts.layer(attention, parts.mlp(config, outline))
    return parts.decoder(config, outline, [layer] * config.num_hidden_layers)
