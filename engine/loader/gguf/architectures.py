"""Maps each GGUF architecture back to the config and tensor names that llama.cpp's converter started from.

Each entry was compared with the converter's output. Unlisted ones are refused, as they could run wrongly.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

from engine.errors import ConfigError
from engine.loader.gguf import settings, transforms
from engine.loader.gguf.model import GgufModel
from engine.loader.gguf.transforms import Transform
from engine.loader.gguf.validation import check_settings

Config = dict[str, Any]

# Maps a layer's GGUF tensor names, less `.weight` or `.bias`, to the engine's. `{}` is an expert's index.
_USUAL_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_gate_up_exps": "mlp.experts.{}.gate_up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
    "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
    "ffn_up_shexp": "mlp.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_experts.down_proj",
}
_GEMMA_NAMES = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA4_NAMES = _GEMMA_NAMES | {
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "per_layer_token_embd.weight": "model.embed_tokens_per_layer.weight",
    "per_layer_model_proj.weight": "model.per_layer_model_projection.weight",
    "per_layer_proj_norm.weight": "model.per_layer_projection_norm.weight",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "moe.gate",
    "ffn_gate_inp.scale": "moe.gate.scale",
    "ffn_down_exps.scale": "moe.gate.per_expert_scale",
    **{f"ffn_{each}_exps": f"moe.experts.{{}}.{each}_proj" for each in ("gate", "up", "gate_up", "down")},
}
_QWEN35_NAMES = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_QWEN35_JOINED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate", "ssm.inner_size"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", "ssm.time_step_rank"),
}
_GEMMA3_27B_LAYERS = 62
_MISTRAL_WINDOW = 4096
_MISTRAL_SIZES = {"block_count": 32, "embedding_length": 4096, "feed_forward_length": 14336}


def _unused_window(model: GgufModel) -> int | None:
    """Qwen's configs state a window even if no layer uses it, and GGUF does not say which layers do."""
    stated: int | None = model.get("attention.sliding_window", None)
    return None if "sliding_window" in config_of(model) else stated


@dataclass(frozen=True, slots=True)
class Architecture:
    """How to read the GGUF files of one architecture."""

    config: Callable[[GgufModel], Config]  # config keys, on top of `settings.usual`
    names: Mapping[str, str] = field(default_factory=dict)  # on top of `_USUAL_NAMES`; may be whole names
    change: Callable[[GgufModel, str, tuple[int, ...]], Transform] = transforms.none
    # Matrices that some converters fuse: the two names, and the metadata key with the second one's rows.
    joined: Mapping[str, tuple[str, str, str]] = field(default_factory=dict)
    swallows_space: bool = False  # whether added tokens strip the white space after them, which GGUF omits
    partial_rotary: bool = False  # whether RoPE may cover only part of each head
    # A sliding window that the original model may have. The file leaves that open, so no window is applied.
    possible_window: Callable[[GgufModel], int | None] = _unused_window

    def name_of(self, tensor: str) -> str | None:
        """The engine's name for a layer's GGUF tensor, or None if the tensor is unknown."""
        (stem, dot, suffix), names = tensor.partition("."), {**_USUAL_NAMES, **self.names}
        if tensor in self.names:
            return self.names[tensor]
        return names[stem] + dot + suffix if stem in names and suffix in ("weight", "bias") else None


def _llama(model: GgufModel) -> Config:
    """Mistral's files also have the architecture llama, and the converter states no window for them."""
    window = model.get("attention.sliding_window", _MISTRAL_WINDOW if _is_first_mistral(model) else 0) or None
    if model.get("expert_count", 0):
        experts = settings.experts(model, "num_local_experts")
        return {"model_type": "mixtral", "sliding_window": window} | experts
    return {"model_type": "mistral", "sliding_window": window} if window else {"model_type": "llama"}


def _may_be_first_mistral(model: GgufModel) -> bool:
    """Mistral 7B v0.1 gets its long context from a sliding window, whereas other models change RoPE."""
    heads, rope = model.get("attention.head_count"), settings.rope(model)
    unchanged = rope["rope_type"] == "default" and rope["rope_theta"] == 10_000
    grouped = model.get("attention.head_count_kv", heads) != heads
    return bool(unchanged and grouped and not model.get("expert_count", 0))


def _is_first_mistral(model: GgufModel) -> bool:
    sizes = {key: model.get(key, None) for key in _MISTRAL_SIZES}
    return sizes == _MISTRAL_SIZES and _may_be_first_mistral(model)


def _llamas_possible_window(model: GgufModel) -> int | None:
    unstated = model.get("attention.sliding_window", None) is None
    unsure = unstated and _may_be_first_mistral(model) and not _is_first_mistral(model)
    return _MISTRAL_WINDOW if unsure else None


def _qwen3_moe(model: GgufModel) -> Config:
    own = {"moe_intermediate_size": model.get("expert_feed_forward_length"), "norm_topk_prob": True}
    return {"model_type": "qwen3_moe"} | own | settings.experts(model, "num_experts")


def _qwen35(model: GgufModel) -> Config:
    heads, layers = model.get("ssm.time_step_rank"), range(settings.layer_count(model))
    linear = [f"blk.{index}.ssm_a" in model.tensors for index in layers]
    return {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention" if own else "full_attention" for own in linear],
        "linear_conv_kernel_dim": model.get("ssm.conv_kernel"),
        "linear_key_head_dim": model.get("ssm.state_size"),
        "linear_num_key_heads": model.get("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": model.get("ssm.inner_size") // heads,
        "rope_parameters": {"partial_rotary_factor": 1.0} | settings.rope(model),
    }


def _qwen35_moe(model: GgufModel) -> Config:
    own = {
        "model_type": "qwen3_5_moe_text",
        "moe_intermediate_size": model.get("expert_feed_forward_length"),
        "shared_expert_intermediate_size": model.get("expert_shared_feed_forward_length"),
    }
    return _qwen35(model) | own | settings.experts(model, "num_experts")


def _gpt_oss(model: GgufModel) -> Config:
    rope = settings.rope(model)
    return settings.experts(model, "num_local_experts") | {
        "model_type": "gpt_oss",
        "intermediate_size": model.get("expert_feed_forward_length"),
        "sliding_window": model.get("attention.sliding_window"),
        "layer_types": settings.sliding_layers(model, 2),
        # The original configs state `truncate`, but files from older converters do not.
        "rope_parameters": {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope,
    }


def _glm4_moe(model: GgufModel) -> Config:
    return settings.experts(model, "n_routed_experts") | {
        "model_type": "glm4_moe",
        "moe_intermediate_size": model.get("expert_feed_forward_length"),
        "n_shared_experts": model.get("expert_shared_count", 0),
        "n_group": model.get("expert_group_count", 0) or 1,
        "topk_group": model.get("expert_group_used_count", 0) or 1,
        "first_k_dense_replace": model.get("leading_dense_block_count", 0),
        "routed_scaling_factor": model.get("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": model.get("expert_weights_norm", False),
        "use_qk_norm": "blk.0.attn_q_norm.weight" in model.tensors,
        "rope_parameters": {"partial_rotary_factor": 1.0} | settings.rope(model),
    }


def _smollm3(model: GgufModel) -> Config:
    rotated = model.get("attention.rope_pattern", None)  # By default every fourth layer has no RoPE.
    return {"model_type": "smollm3", "no_rope_layers": rotated and list(map(int, rotated))}


def _phi3(model: GgufModel) -> Config:
    window = model.get("attention.sliding_window", 0) or None
    trained = model.get("rope.scaling.original_context_length", model.get("context_length"))
    return {"model_type": "phi3", "sliding_window": window, "original_max_position_embeddings": trained}


def _gemma3(model: GgufModel) -> Config:
    layers, window = settings.layer_count(model), model.get("attention.sliding_window", 0)
    # GGUF omits the query scale. Only the 27B model's differs, and llama.cpp also detects that by depth.
    by_width = model.get("embedding_length") // model.get("attention.head_count")
    return {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": by_width if layers == _GEMMA3_27B_LAYERS else settings.head_dim(model),
        "sliding_window": window,
        "layer_types": settings.sliding_layers(model, 6 if window else 1),
        "final_logit_softcapping": model.get("final_logit_softcapping", None),
        "rope_parameters": {"full_attention": settings.rope(model), "sliding_attention": _local_rope(model)},
    }


def _gemma4(model: GgufModel) -> Config:
    kinds, widths = settings.sliding_layers(model, 6), model.get("feed_forward_length")
    kv_heads, divisors = model.get("attention.head_count_kv"), model.numbers("rope_freqs.weight")
    kv_heads = dict(zip(kinds, kv_heads if isinstance(kv_heads, list) else repeat(kv_heads), strict=False))
    full = {"head_dim": settings.head_dim(model), "num_key_value_heads": kv_heads.get("full_attention")}
    # A huge divisor stands for a pair that is not rotated.
    rope = {"rope_type": "proportional", "partial_rotary_factor": divisors.count(1.0) / len(divisors)}
    return {
        "model_type": "gemma4_text",
        "layer_types": kinds,
        "sliding_window": model.get("attention.sliding_window"),
        "head_dim": model.get("attention.key_length_swa"),
        "num_key_value_heads": kv_heads.get("sliding_attention"),
        "per_layer_config": {index: full for index, kind in enumerate(kinds) if kind == "full_attention"},
        "attention_k_eq_v": any(
            key.replace("attn_k", "attn_v") not in model.tensors for key in model.tensors if ".attn_k." in key
        ),
        "num_kv_shared_layers": model.get("attention.shared_kv_layers", 0),
        "intermediate_size": widths[0] if isinstance(widths, list) else widths,
        "use_double_wide_mlp": isinstance(widths, list) and widths[0] != widths[-1],
        "hidden_size_per_layer_input": model.get("embedding_length_per_layer_input", 0),
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in model.tensors,
        "num_experts": model.get("expert_count", None),
        "top_k_experts": model.get("expert_used_count", None),
        "moe_intermediate_size": model.get("expert_feed_forward_length", None),
        "final_logit_softcapping": model.get("final_logit_softcapping", None),
        "rope_parameters": {
            "full_attention": rope | {"rope_theta": model.get("rope.freq_base")},
            "sliding_attention": _local_rope(model),
        },
    }


def _local_rope(model: GgufModel) -> Config:
    return {"rope_type": "default", "rope_theta": model.get("rope.freq_base_swa", 10_000.0)}


ARCHITECTURES = {
    "llama": Architecture(_llama, change=transforms.paired_rotation, possible_window=_llamas_possible_window),
    "smollm3": Architecture(_smollm3, change=transforms.paired_rotation),
    "qwen2": Architecture(lambda _: {"model_type": "qwen2"}),
    "qwen3": Architecture(lambda _: {"model_type": "qwen3"}),
    "qwen3moe": Architecture(_qwen3_moe),
    "phi3": Architecture(_phi3, {"ffn_up": "mlp.gate_up_proj"}, swallows_space=True, partial_rotary=True),
    "gemma3": Architecture(_gemma3, _GEMMA_NAMES, transforms.raised_norms),
    "gemma4": Architecture(_gemma4, _GEMMA4_NAMES, partial_rotary=True),
    "qwen35": Architecture(
        _qwen35, _QWEN35_NAMES, transforms.tiled_value_heads, _QWEN35_JOINED, partial_rotary=True
    ),
    "qwen35moe": Architecture(
        _qwen35_moe, _QWEN35_NAMES, transforms.tiled_value_heads, _QWEN35_JOINED, partial_rotary=True
    ),
    "gpt-oss": Architecture(_gpt_oss, {"attn_sinks.weight": "self_attn.sinks"}),
    "glm4moe": Architecture(
        _glm4_moe, {"exp_probs_b.bias": "mlp.gate.e_score_correction_bias"}, partial_rotary=True
    ),
}


def architecture_of(model: GgufModel) -> Architecture:
    if (kind := model.metadata.get("general.type", "model")) != "model":
        raise ConfigError(f"{model.name!r} is a GGUF file of the type {kind}, not a model.")
    if model.architecture not in ARCHITECTURES:
        raise ConfigError(
            f"Model {model.name!r} is a GGUF file of the unknown architecture {model.architecture}. "
            f"These are read: {', '.join(sorted(ARCHITECTURES))}."
        )
    return ARCHITECTURES[model.architecture]


def config_of(model: GgufModel) -> Config:
    """Rebuilds the original model's config.json, as far as it affects the outputs."""
    architecture = architecture_of(model)
    if model.get("attention.causal", True) is False:
        raise ConfigError(f"Model {model.name!r} has bidirectional attention, and does not generate text.")
    try:
        check_settings(model, architecture.partial_rotary)
        return settings.usual(model) | architecture.config(model)
    except (TypeError, ValueError, ZeroDivisionError) as error:  # as from a list where a number belongs
        raise ConfigError(
            f"The metadata of {model.name!r} has a value that makes no sense: {error}"
        ) from None
