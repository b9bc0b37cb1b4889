"""Llama: the plain decoder, of which the other families are variations."""

from typing import Any

from engine.model import parts
from engine.model.spec import ModelSpec

MODEL_TYPES = ("llama",)
ARCHITECTURES = ("LlamaForCausalLM",)


def build(config: Any, outline: ModelSpec) -> ModelSpec:
    layer = parts.layer(parts.attention(config, outline), parts.mlp(config, outline))
    return parts.decoder(config, outline, [layer] * config.num_hidden_layers)
