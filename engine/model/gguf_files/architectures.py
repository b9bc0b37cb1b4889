"""For each architecture that a GGUF file may state, how to undo what llama.cpp's converter did.

Each entry was compared with the converter's own output. Any other could look right and be wrong.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from engine.errors import ConfigError
from engine.model.gguf_files import changes, settings
from engine.model.gguf_files.changes import Change
from engine.model.gguf_files.model import GgufModel

Config = dict[str, Any]

# A layer's tensors, without `.weight` or `.bias`. `{}` is the number of an expert in a stack.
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
_GEMMA3_27B_LAYERS = 62


@dataclass(frozen=True, slots=True)
class Architecture:
    config: Callable[[GgufModel], Config]  # what it adds to the usual settings
    names: Mapping[str, str] = field(default_factory=dict)  # likewise. A key may be a tensor's whole name.
    change: Callable[[GgufModel, str], Change] = changes.none

    def name_of(self, tensor: str) -> str | None:
        """Ours, for a tensor of a layer."""
        (stem, dot, suffix), names = tensor.partition("."), {**_USUAL_NAMES, **self.names}
        if tensor in self.names:
            return self.names[tensor]
        return names[stem] + dot + suffix if stem in names and suffix in ("weight", "bias") else None


def _llama(model: GgufModel) -> Config:
    """Mistral's files are called llama too, and state no window."""
    if not model.get("expert_count", 0):
        return {"model_type": "llama"}
    return {"model_type": "mixtral", "sliding_window": None} | settings.experts(model, "num_local_experts")


def _qwen3_moe(model: GgufModel) -> Config:
    own = {"moe_intermediate_size": model.get("expert_feed_forward_length"), "norm_topk_prob": True}
    return {"model_type": "qwen3_moe"} | own | settings.experts(model, "num_experts")


def _phi3(model: GgufModel) -> Config:
    window = model.get("attention.sliding_window", 0) or None
    trained = model.get("rope.scaling.original_context_length", model.get("context_length"))
    return {"model_type": "phi3", "sliding_window": window, "original_max_position_embeddings": trained}


def _gemma3(model: GgufModel) -> Config:
    layers, window = settings.layer_count(model), model.get("attention.sliding_window", 0)
    # The file does not state this scale. llama.cpp also tells the one size that differs by its depth.
    by_width = model.get("embedding_length") // model.get("attention.head_count")
    return {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": by_width if layers == _GEMMA3_27B_LAYERS else settings.head_dim(model),
        "sliding_window": window,
        "layer_types": settings.sliding_layers(model, 6 if window else 1),
        "final_logit_softcapping": model.get("final_logit_softcapping", None),
        "rope_parameters": {"full_attention": settings.rope(model), "sliding_attention": _local_rope(model)},
    }


def _local_rope(model: GgufModel) -> Config:
    return {"rope_type": "default", "rope_theta": model.get("rope.freq_base_swa", 10_000.0)}


ARCHITECTURES = {
    "llama": Architecture(_llama, change=changes.paired_rotation),
    "smollm3": Architecture(lambda _: {"model_type": "smollm3"}, change=changes.paired_rotation),
    "qwen2": Architecture(lambda _: {"model_type": "qwen2"}),
    "qwen3": Architecture(lambda _: {"model_type": "qwen3"}),
    "qwen3moe": Architecture(_qwen3_moe),
    "phi3": Architecture(_phi3, {"ffn_up": "mlp.gate_up_proj"}),
    "gemma3": Architecture(_gemma3, _GEMMA_NAMES, changes.raised_norms),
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
    """What the original's config.json stated, as far as it bears on the results."""
    architecture = architecture_of(model)
    if model.get("attention.causal", True) is False:
        raise ConfigError(f"Model {model.name!r} has bidirectional attention, and does not generate text.")
    return settings.usual(model) | architecture.config(model)
