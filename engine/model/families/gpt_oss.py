"""gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

from dataclasses import replace
from typing import Any

from engine.model import parts
from engine.model.kinds import Experts, Mlp
from engine.model.spec import ModelSpec

MODEL_TYPES = ("gpt_oss",)
ARCHITECTURES = ("GptOssForCausalLM",)


def build(config: Any, outline: ModelSpec) -> ModelSpec:
    attention = parts.attention(config, outline, sinks=True)
    expert = Mlp(config.intermediate_size, "clamped", limit=getattr(config, "swiglu_limit", 7.0))
    experts = Experts(config.num_local_experts, config.num_experts_per_tok, expert, interleaved=True)
    layers = (parts.layer(replace(attention, window=window), experts) for window in parts.windows(config))
    return replace(parts.decoder(config, outline, layers), renames=((r"\.mlp\.router\.", ".mlp.gate."),))
