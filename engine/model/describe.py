"""Reads a model's config and tokenizer with transformers, and refuses what cannot be served."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engine.errors import ConfigError
from engine.model import hub
from engine.model.spec import Experts, ModelSpec

# Each is tested against the stock forward pass. Others can look right and be silently wrong.
ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}


def load_tokenizer(name: str) -> Any:
    folder = hub.locate(name, hub.DESCRIPTION)
    _read_json(name, folder / "config.json")  # the plainest sign that this is no model
    if not any((folder / file).exists() for file in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise ConfigError(f"Model {name!r} has no tokenizer files.")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ConfigError(f"The tokenizer of {name!r} cannot be loaded: {error}") from None


def check_same_tokenizer(target_name: str, target: Any, draft_name: str, draft: Any) -> None:
    """A draft may lack or add special tokens, but every id that both have must mean the same."""
    ours, theirs = target.get_vocab(), draft.get_vocab()
    special = target.get_added_vocab().keys() | draft.get_added_vocab().keys()
    if any(ours.get(token) != theirs.get(token) for token in (ours.keys() | theirs.keys()) - special):
        raise ConfigError(
            f"The draft {draft_name!r} has a different tokenizer ({len(theirs)} tokens) from the "
            f"target {target_name!r} ({len(ours)} tokens). Choose a draft from the target's family."
        )


def describe(name: str, tokenizer: Any, max_model_len: int | None = None) -> ModelSpec:
    folder = hub.locate(name, hub.DESCRIPTION)
    config = _load_config(name, folder)
    if max_model_len and max_model_len > config.max_position_embeddings:
        raise ConfigError(
            f"max_model_len is {max_model_len}, but {name!r} has only "
            f"{config.max_position_embeddings} positions."
        )
    rope = config.rope_parameters
    if rope["rope_type"] == "longrope":
        # Its frequencies switch with the length of the text, which would invalidate cached keys.
        max_model_len = max_model_len or rope["original_max_position_embeddings"]
    max_model_len = max_model_len or config.max_position_embeddings
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    frequencies, rotary_scale = _rotary(name, config, head_dim, max_model_len)
    return ModelSpec(
        name=name,
        dtype=str(config.dtype or "float32").removeprefix("torch."),
        vocab_size=min(config.vocab_size, max(tokenizer.get_vocab().values()) + 1),
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        epsilon=config.rms_norm_eps,
        windows=_windows(config),
        frequencies=frequencies,
        rotary_scale=rotary_scale,
        max_model_len=max_model_len,
        query_key_norm=config.model_type in ("qwen3", "qwen3_moe"),
        tied_head=bool(config.tie_word_embeddings),
        experts=_experts(config),
        eos_token_ids=_eos_token_ids(name, folder, config, tokenizer),
    )


def sampling_defaults(name: str) -> dict[str, float]:
    stated = _generation_config(name, hub.locate(name, hub.DESCRIPTION))
    keys = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    return {key: stated[key] for key in keys if stated.get(key) is not None}


def _generation_config(name: str, folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    return _read_json(name, path) if path.exists() else {}


def _read_json(name: str, path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise ConfigError(f"Model {name!r} has no {path.name}.") from None
    except (ValueError, TypeError) as error:
        raise ConfigError(f"The {path.name} of {name!r} is not a JSON object: {error}") from None


def _load_config(name: str, folder: Path) -> Any:
    raw = _read_json(name, folder / "config.json")
    expected = ARCHITECTURES.get(raw.get("model_type", ""))
    found = (raw.get("architectures") or [expected or raw.get("model_type")])[0]
    if expected is None or found != expected:
        raise ConfigError(
            f"Model {name!r} has the architecture {found} (model_type {raw.get('model_type')}), "
            f"which is not supported. Supported: {', '.join(ARCHITECTURES.values())}."
        )
    if raw.get("quantization_config"):
        raise ConfigError(f"Model {name!r} is quantised, which is not supported.")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ConfigError(f"The config of {name!r} cannot be loaded: {error}") from None
    if config.hidden_act not in ("silu", "swish"):
        raise ConfigError(f"Model {name!r} uses the activation {config.hidden_act}, not silu.")
    return config


def _rotary(name: str, config: Any, head_dim: int, length: int) -> tuple[tuple[float, ...], float]:
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        import torch

        partial = rope.get("partial_rotary_factor", 1.0) if config.model_type == "phi3" else 1.0
        dim = int(head_dim * partial)
        frequencies, scale = 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim), 1.0
    elif rope["rope_type"] in ROPE_INIT_FUNCTIONS:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, seq_len=length)
    else:
        raise ConfigError(f"Model {name!r} uses the unknown rope_type {rope['rope_type']}.")
    return tuple(frequencies.tolist()), float(scale)


def _windows(config: Any) -> tuple[int, ...]:
    window: int = 0 if config.model_type == "llama" else config.sliding_window or 0
    if config.model_type in ("qwen2", "qwen3"):
        return tuple(window if kind == "sliding_attention" else 0 for kind in config.layer_types)
    return (window,) * int(config.num_hidden_layers)


def _experts(config: Any) -> Experts | None:
    if config.model_type != "qwen3_moe" or not config.num_experts:
        return None
    sparse = range(config.decoder_sparse_step - 1, config.num_hidden_layers, config.decoder_sparse_step)
    return Experts(
        count=config.num_experts,
        per_token=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        normalise=config.norm_topk_prob,
        layers=frozenset(sparse) - frozenset(config.mlp_only_layers or ()),
    )


def _eos_token_ids(name: str, folder: Path, config: Any, tokenizer: Any) -> frozenset[int]:
    stated = _generation_config(name, folder).get("eos_token_id")
    stated = config.eos_token_id if stated is None else stated
    ids = [*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id]
    return frozenset(token for token in ids if token is not None)
