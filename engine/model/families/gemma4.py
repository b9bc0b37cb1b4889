"""Gemma 4: wider heads in full-attention layers, and in some sizes shared KV, layer embeddings or MoE."""

from dataclasses import replace
from typing import Any

from engine.errors import ConfigError
from engine.model import parts
from engine.model.families import gemma3
from engine.model.kinds import Attention, Branches, Experts, LayerEmbedding, LayerSpec, Mlp, SublayerSpec
from engine.model.spec import ModelSpec

MODEL_TYPES = ("gemma4_text", "gemma4_unified_text")  # The second has neither experts nor layer embeddings.
ARCHITECTURES: tuple[str, ...] = ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")
ARCHITECTURES += ("Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration")
_RENAMES = ((r"\.router\.(proj\.)?", ".moe.gate."), (r"(\d)\.experts\.", r"\1.moe.experts."))


def build(config: Any, outline: ModelSpec) -> ModelSpec:
    if config.use_bidirectional_attention == "all" or config.num_kv_shared_layers >= config.num_hidden_layers:
        raise ConfigError(f"Model {outline.name!r} is an encoder or an assistant, and cannot run by itself.")
    layers = (
        _layer(config, outline, index, config.num_kv_shared_layers)
        for index in range(config.num_hidden_layers)
    )
    return replace(gemma3.with_scaled_ends(config, parts.decoder(config, outline, layers)), renames=_RENAMES)


def assistant(config: Any, outline: ModelSpec, target: ModelSpec) -> tuple[ModelSpec, list[int]]:
    """The layers of an assistant, and then the attention of the target's layers whose KV they read.

    Each reads the target's last layer of its own type that has a cache. Those layers are returned too.
    """
    own, count = (
        [_layer(config, outline, i, 0) for i in range(config.num_hidden_layers)],
        config.num_hidden_layers,
    )
    cached = {
        bool(k.window): i
        for i, (first, *_) in enumerate(target.layers)
        if (k := _attention(first)).source is None
    }
    sources, layers = sorted(cached.values()), []
    for first, *rest in own:
        source = cached.get(bool((kind := _attention(first)).window))
        if source is None or _attention(target.layers[source][0]).head_dim != kind.head_dim:
            raise ConfigError(
                f"The assistant {outline.name!r} has a kind of attention that {target.name!r} lacks."
            )
        kv_heads = _attention(target.layers[source][0]).kv_heads
        kind = replace(kind, kv_heads=kv_heads, source=count + sources.index(source))
        layers.append((replace(first, kind=kind), *rest))
    spec = parts.decoder(config, outline, [*layers, *(target.layers[source][:1] for source in sources)])
    return replace(gemma3.with_scaled_ends(config, spec), embedding_scale=target.embedding_scale), sources


def _attention(sublayer: SublayerSpec) -> Attention:
    assert isinstance(sublayer.kind, Attention)
    return sublayer.kind


def _layer(config: Any, outline: ModelSpec, index: int, shared: int) -> LayerSpec:
    kinds, storing = config.layer_types, config.num_hidden_layers - shared
    shares, sliding = index >= storing, kinds[index] == "sliding_attention"
    attention = parts.attention(
        config.per_layer_config[index],
        outline,
        kinds[index],
        scale=1.0,
        window=config.sliding_window if sliding else 0,
        query_key_norm=True,
        value_norm=True,
        keys_as_values=config.attention_k_eq_v and not sliding,
        source=max(i for i in range(storing) if kinds[i] == kinds[index]) if shares else None,
    )
    width = config.intermediate_size * (2 if shares and config.use_double_wide_mlp else 1)
    mlp = parts.mlp(config, outline, width, config.hidden_activation)
    sublayers = [
        gemma3.attention_sublayer(attention),
        _mixture(config, mlp) if getattr(config, "enable_moe_block", False) else gemma3.mlp_sublayer(mlp),
    ]
    if own := getattr(config, "hidden_size_per_layer_input", 0):
        sublayers.append(SublayerSpec(LayerEmbedding(own), "per_layer", None, "post_per_layer_input_norm"))
    return *sublayers[:-1], replace(sublayers[-1], scale="layer_scalar")


def _mixture(config: Any, mlp: Mlp) -> SublayerSpec:
    expert = replace(mlp, width=config.moe_intermediate_size)
    experts = Experts(config.num_experts, config.top_k_experts, expert, norm="pre_feedforward_layernorm_2")
    branches = (
        replace(gemma3.mlp_sublayer(mlp), post_norm="post_feedforward_layernorm_1"),
        SublayerSpec(experts, "moe", None, "post_feedforward_layernorm_2"),
    )
    return SublayerSpec(Branches(branches), "", None, "post_feedforward_layernorm")
