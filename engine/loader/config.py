"""Reads a model's Hugging Face config, and the sizes and limits in it that every backend needs."""

import math
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from engine.errors import ConfigError
from engine.loader import generation, hub
from engine.loader.gguf.architectures import architecture_of, config_of
from engine.loader.gguf.model import find_gguf
from engine.loader.hub import read_json
from engine.model import yarn
from engine.model.spec import ModelSpec

# Configs have several names for each of these settings. The most common name comes first.
_TEXT_PARTS = ("text_config", "llm_config", "language_config")
_WIDTH = ("hidden_size", "n_embd", "d_model")
_LAYERS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
_VOCABULARY = ("padded_vocab_size", "vocab_size")
_POSITIONS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
_MISTRAL_NAMES = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "tied_embeddings": "tie_word_embeddings",
    "quantization": "quantization_config",
}
_MISTRAL_POSITIONS = 128_000  # what vLLM takes where params.json states none
_STORED_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def outline(
    name: str, tokenizer: Any, max_model_len: int | None, trust_remote_code: bool = False
) -> ModelSpec:
    """A `ModelSpec` without layers: the sizes and vocabulary of any model, even one that only vLLM runs."""
    return outline_of(name, load_config(name, trust_remote_code), tokenizer, max_model_len)


def read_config(name: str) -> dict[str, Any]:
    """The config as the files state it, without the defaults of transformers' config classes."""
    if gguf := find_gguf(name):
        return config_of(gguf)
    folder = hub.locate(name, hub.DESCRIPTION)
    if in_mistral_format(name):
        return _from_mistral(read_json(name, folder / "params.json"))
    config = read_json(name, folder / "config.json")
    if (folder / "hf_quant_config.json").exists():  # where ModelOpt used to put it
        config.setdefault("quantization_config", read_json(name, folder / "hf_quant_config.json"))
    return config


def in_mistral_format(name: str) -> bool:
    if find_gguf(name):
        return False
    folder = hub.locate(name, hub.DESCRIPTION)
    return (folder / "params.json").exists() and not (folder / "config.json").exists()


def load_config(name: str, trust_remote_code: bool = False) -> Any:
    """The config object. If neither transformers nor trusted code has a class for it, it is plain data."""
    raw = read_config(name)
    if find_gguf(name):
        return config_from(name, raw)
    folder = hub.locate(name, hub.DESCRIPTION + hub.CODE * trust_remote_code)
    own_code = trust_remote_code and "AutoConfig" in raw.get("auto_map", ()) and any(folder.glob("*.py"))
    try:
        if not (own_code or has_class(raw)):
            return _as_data(raw)
        with hub.without_byte_order_marks(folder) as clean:
            return AutoConfig.from_pretrained(clean, trust_remote_code=own_code)
    except Exception as error:
        raise ConfigError(f"The config of {name!r} cannot be loaded: {one_line(error)}") from None


def config_from(name: str, raw: dict[str, Any]) -> Any:
    try:
        return AutoConfig.for_model(**raw)
    except Exception as error:
        raise ConfigError(f"The config of {name!r} cannot be loaded: {one_line(error)}") from None


def has_class(raw: dict[str, Any]) -> bool:
    """Whether transformers has a config class for this `model_type`."""
    return str(raw.get("model_type")) in CONFIG_MAPPING


def text_config(config: Any) -> Any:
    """The text model's part of a multimodal config, or the whole of a text-only config."""
    return _first(config, _TEXT_PARTS) or config.get_text_config(decoder=True)


def stated_quantization(raw: dict[str, Any]) -> Any:
    return next(filter(None, [part.get("quantization_config") for part in _stated_parts(raw)]), None)


def is_quantised(raw: dict[str, Any]) -> bool:
    return stated_quantization(raw) is not None


def head_counts(config: Any) -> tuple[int, int] | None:
    """Attention heads and KV heads, if the config has them. Some layers may have other numbers."""
    text = text_config(config).to_dict()
    heads = text.get("num_attention_heads") or getattr(text_config(config), "num_attention_heads", None)
    return (heads, text.get("num_key_value_heads") or heads) if isinstance(heads, int) else None


def check_length(name: str, config: Any, max_model_len: int | None) -> None:
    """Refuses a `max_model_len` past the model's positions. RoPE scaling extends the stated number."""
    if not (max_model_len and (positions := _positions(config))):
        return
    rope = _rope(config)
    factor = rope.get("factor") or 1
    if rope.get("rope_type") == "yarn":
        positions = max(positions, int(factor * rope.get("original_max_position_embeddings", positions)))
    elif rope.get("rope_type") in ("linear", "dynamic"):
        positions = max(positions, int(factor * positions))
    if max_model_len > positions:
        raise ConfigError(f"max_model_len is {max_model_len}, but {name!r} has only {positions} positions.")


def yarn_overrides(config: Any, max_model_len: int | None) -> dict[str, Any]:
    """Config overrides that spell out YaRN's attention factor and raise the positions to `max_model_len`."""
    rope, positions = _rope(config), _positions(config)
    changes: dict[str, Any] = {}
    if scale := yarn.stated_scale(rope):
        changes["rope_parameters"] = rope | scale
    if rope["rope_type"] == "yarn" and max_model_len and positions and max_model_len > positions:
        rope = {"original_max_position_embeddings": positions} | rope | scale
        changes = {"max_position_embeddings": max_model_len, "rope_parameters": rope}
    return changes and next(({key: changes} for key in _TEXT_PARTS if getattr(config, key, None)), changes)


def outline_of(name: str, config: Any, tokenizer: Any, max_model_len: int | None) -> ModelSpec:
    raw, text = read_config(name), text_config(config)
    length, length_reason = (max_model_len, None) if max_model_len else _default_length(name, config)
    vocab_size = min(_size(name, text, _VOCABULARY), max(tokenizer.get_vocab().values()) + 1)
    # The class of a multimodal config has a default of its own, which says nothing of this text model.
    tying = config if "tie_word_embeddings" in raw or not hasattr(text, "tie_word_embeddings") else text
    return ModelSpec(
        name=name,
        dtype=_dtype(name, raw),
        vocab_size=vocab_size,
        max_model_len=length,
        tied_head=bool(getattr(tying, "tie_word_embeddings", False)),
        eos_token_ids=generation.eos_token_ids(name, _stated_parts(raw), tokenizer),
        width=_size(name, text, _WIDTH),
        layer_count=_size(name, text, _LAYERS),
        suppress_token_ids=generation.suppress_token_ids(name, vocab_size),
        length_reason=length_reason,
    )


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def _as_data(raw: dict[str, Any]) -> Any:
    parts = {key: _as_data(raw[key]) for key in _TEXT_PARTS if raw.get(key)}
    rope = {"rope_parameters": raw.get("rope_parameters") or raw.get("rope_scaling")}
    config = PreTrainedConfig()
    vars(config).update(raw | parts | rope)  # The constructor would validate these by transformers' rules.
    return config


def _from_mistral(params: dict[str, Any]) -> dict[str, Any]:
    """Converts Mistral's params.json, which vLLM reads. Only the sizes get transformers' names."""
    usual = {"dtype": "bfloat16", "max_position_embeddings": params.get("max_seq_len") or _MISTRAL_POSITIONS}
    stated = {_MISTRAL_NAMES.get(key, key): value for key, value in params.items() if value is not None}
    return usual | stated | {"architectures": ["MistralForCausalLM"], "model_type": ""}


def _first(config: Any, keys: tuple[str, ...]) -> Any:
    return next((value for key in keys if (value := getattr(config, key, None))), None)


def _size(name: str, config: Any, keys: tuple[str, ...]) -> int:
    if not isinstance(size := _first(config, keys), int):
        raise ConfigError(f"The config of {name!r} states no {' or '.join(keys)}.")
    return size


def _positions(config: Any) -> int | None:
    positions: int | None = _first(text_config(config), _POSITIONS)
    return positions


def _rope(config: Any) -> dict[str, Any]:
    """The RoPE parameters. If they are nested by layer type, no scaling is found at the top level."""
    rope = getattr(text_config(config), "rope_parameters", None) or {}
    return {"rope_type": rope.get("type")} | rope


def _stated_parts(raw: dict[str, Any]) -> list[dict[str, Any]]:
    return [raw, *(raw[key] for key in (*_TEXT_PARTS, "thinker_config") if isinstance(raw.get(key), dict))]


def _dtype(name: str, raw: dict[str, Any]) -> str:
    for part in _stated_parts(raw):
        if stated := part.get("dtype") or part.get("torch_dtype"):
            return str(stated).removeprefix("torch.")
    # Configs from before transformers wrote the dtype are of float32 models.
    return "bfloat16" if is_quantised(raw) else _stored_dtype(Path(name).expanduser()) or "float32"


def _stored_dtype(folder: Path) -> str | None:
    """The dtype of the largest tensor in the first safetensors file. Only the header is read."""
    try:
        with safe_open(min(folder.glob("*.safetensors")), "np") as tensors:
            stored = map(tensors.get_slice, tensors.keys())
            return _STORED_DTYPES.get(max(stored, key=lambda each: math.prod(each.get_shape())).get_dtype())
    except (ValueError, OSError, SafetensorError):  # There is no file, or loading will report the damage.
        return None


def _default_length(name: str, config: Any) -> tuple[int, str | None]:
    """The default `max_model_len`, and the reason if that is shorter than the model states."""
    positions, rope = _positions(config), _rope(config)
    if rope.get("rope_type") == "longrope" and (trained := rope.get("original_max_position_embeddings")):
        reason = (
            f"Past {trained} tokens the model needs other rotary frequencies at every position. "
            f"Set max_model_len, up to {positions}, to use those."
        )
        return trained, reason if positions and trained < positions else None
    if not positions:
        raise ConfigError(f"The config of {name!r} states no context length. Set max_model_len.")
    if not isinstance(positions, int) or positions < 1:
        raise ConfigError(
            f"The config of {name!r} states {positions!r} as its context length. Set max_model_len."
        )
    gguf = find_gguf(name)
    if gguf and (window := architecture_of(gguf).possible_window(gguf)) and window < positions:
        return window, (
            f"The file does not tell whether the model has a sliding window of {window} tokens. "
            f"If it has none, set max_model_len, up to {positions}."
        )
    return positions, None
