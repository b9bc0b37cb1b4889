"""GPT-2: learned positions, layer norms and an MLP with no gate."""

from dataclasses import replace
from typing import Any

from engine.model import parts
from engine.model.kinds import Attention, NormSpec, SublayerSpec
from engine.model.spec import ModelSpec

MODEL_TYPES = ("gpt2",)
ARCHITECTURES = ("GPT2LMHeadModel",)
_RENAMES = (
    (r"^(transformer\.)?h\.", "model.layers."),
    (r"^(transformer\.)?wte\.", "model.embed_tokens."),
    (r"^(transformer\.)?wpe\.", "model.embed_positions."),
    (r"^(transformer\.)?ln_f\.", "model.norm."),
    ("attn.c_attn", "attn.qkv_proj"),
    ("attn.c_proj", "attn.o_proj"),
    ("mlp.c_fc", "mlp.up_proj"),
    ("mlp.c_proj", "mlp.down_proj"),
)


def build(config: Any, outline: ModelSpec) -> ModelSpec:
    heads, dim = config.n_head, config.n_embd // config.n_head
    mlp = parts.mlp(config, outline, config.n_inner or 4 * config.n_embd, config.activation_function)
    scale = dim**-0.5 if config.scale_attn_weights else 1.0
    scales = [
        scale / (index + 1 if config.scale_attn_by_inverse_layer_idx else 1)
        for index in range(config.n_layer)
    ]
    feed_forward = SublayerSpec(replace(mlp, gated=False), "mlp", "ln_2")
    return replace(
        outline,
        layers=tuple(
            (SublayerSpec(Attention(heads, heads, dim, None, s), "attn", "ln_1"), feed_forward)
            for s in scales
        ),
        norms=NormSpec(config.layer_norm_epsilon, centred=True),
        learned_positions=True,
        renames=_RENAMES,
        transposed=True,
    )
