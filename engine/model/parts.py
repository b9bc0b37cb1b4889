"""Builds the attention, MLP and rotary specs that most families read from a config in the same way."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

from engine.errors import ConfigError
from engine.model import yarn
from engine.model.kinds import Attention, LayerKind, LayerSpec, Mlp, NormSpec, Rotary, SublayerSpec
from engine.model.spec import ModelSpec

_ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def decoder(config: Any, outline: ModelSpec, layers: Iterable[LayerSpec], offset: float = 0.0) -> ModelSpec:
    return replace(outline, layers=tuple(layers), norms=NormSpec(config.rms_norm_eps, offset))


def layer(mixer: LayerKind, feed_forward: LayerKind, name: str = "self_attn") -> LayerSpec:
    return SublayerSpec(mixer, name, "input_layernorm"), SublayerSpec(
        feed_forward, "mlp", "post_attention_layernorm"
    )


def attention(
    config: Any, outline: ModelSpec, layer_type: str | None = None, partial: bool = False, **options: Any
) -> Attention:
    """`layer_type` chooses among several rotary settings. `partial` honours `partial_rotary_factor`."""
    heads = config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    turned = rotary(config, outline, dim, layer_type, partial)
    return replace(Attention(heads, config.num_key_value_heads or heads, dim, turned, dim**-0.5), **options)


def windows(config: Any) -> list[int]:
    """Each layer's sliding window, or 0, according to the config's `layer_types`."""
    return [config.sliding_window or 0 if kind == "sliding_attention" else 0 for kind in config.layer_types]


def rotary(
    config: Any, outline: ModelSpec, dim: int, layer_type: str | None = None, partial: bool = False
) -> Rotary:
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if rope["rope_type"] == "default":
        import torch

        dim = int(dim * rope.get("partial_rotary_factor", 1.0)) if partial else dim
        return Rotary(tuple((1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim)).tolist()))
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if rope["rope_type"] not in ROPE_INIT_FUNCTIONS:
        raise ConfigError(f"Model {outline.name!r} uses the unknown rope_type {rope['rope_type']}.")
    frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](
        config, seq_len=outline.max_model_len, layer_type=layer_type
    )
    return Rotary(tuple(frequencies.tolist()), float(yarn.stated_scale(rope).get("attention_factor", scale)))


def mlp(config: Any, outline: ModelSpec, width: int | None = None, activation: str | None = None) -> Mlp:
    activation = activation or config.hidden_act
    if activation not in _ACTIVATIONS:
        raise ConfigError(f"Model {outline.name!r} uses the activation {activation}, which is not supported.")
    return Mlp(width or config.intermediate_size, _ACTIVATIONS[activation])
