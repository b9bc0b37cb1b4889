"""SmolLM3: some layers have no rotary positions."""

from dataclasses import replace
from typing import Any

from engine.model import parts
from engine.model.spec import ModelSpec

MODEL_TYPES = ("smollm3",)
ARCHITECTURES = ("SmolLM3ForCausalLM",)


def build(config: Any, outline: ModelSpec) -> ModelSpec:
    attention, mlp = parts.attention(config, outline), parts.mlp(config, outline)
    layers = (
        parts.layer(replace(attention, rotary=attention.rotary if rotated else None, window=window), mlp)
        # Despite its name, the list has a 1 for each layer that is rotated.
        for rotated, window in zip(config.no_rope_layers, parts.windows(config), strict=False)
    )
    return parts.decoder(config, outline, layers)
