"""Qwen2 and Qwen2.5: the later layers may have a sliding window."""

from dataclasses import replace
from typing import Any

from engine.model import parts
from engine.model.spec import ModelSpec

MODEL_TYPES = ("qwen2", "qwen2_5_vl_text")
ARCHITECTURES = ("Qwen2ForCausalLM", "Qwen2_5_VLForConditionalGeneration")


def build(config: Any, outline: ModelSpec) -> ModelSpec:
    attention, mlp = parts.attention(config, outline), parts.mlp(config, outline)
    layers = (parts.layer(replace(attention, window=window), mlp) for window in parts.windows(config))
    return parts.decoder(config, outline, layers)
