"""Mixtral: Mistral with experts."""

from dataclasses import replace
from typing import Any

from engine.model import parts
from engine.model.kinds import Experts
from engine.model.spec import ModelSpec

MODEL_TYPES = ("mixtral",)
ARCHITECTURES = ("MixtralForCausalLM",)
_RENAMES = (
    ("block_sparse_moe", "mlp"),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w2\.", ".down_proj."),
    (r"\.w3\.", ".up_proj."),
)


def build(config: Any, outline: ModelSpec) -> ModelSpec:
    attention = parts.attention(config, outline, window=config.sliding_window or 0)
    experts = Experts(config.num_local_experts, config.num_experts_per_tok, parts.mlp(config, outline))
    layers = [parts.layer(attention, experts)] * config.num_hidden_layers
    return replace(parts.decoder(config, outline, layers), renames=_RENAMES)
