"""Converts the GGUF metadata that most architectures share into transformers' config keys."""

import re
from collections import Counter
from typing import Any

from engine.errors import ConfigError
from engine.loader.gguf.header import SUPPRESS_TOKENS
from engine.loader.gguf.model import GgufModel
from engine.loader.gguf.stop_names import named_stops
from engine.model import yarn

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_YARN = ("beta_fast", "beta_slow", "truncate")


def usual(model: GgufModel) -> dict[str, Any]:
    heads = model.get("attention.head_count")
    return {
        "dtype": _dtype(model),
        "vocab_size": model.shape("token_embd.weight")[0],
        "hidden_size": model.get("embedding_length"),
        "intermediate_size": model.get("feed_forward_length", 0),
        "num_hidden_layers": layer_count(model),
        "num_attention_heads": heads,
        "num_key_value_heads": model.get("attention.head_count_kv", heads),
        "head_dim": head_dim(model),
        "max_position_embeddings": model.get("context_length"),
        "rms_norm_eps": model.get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope(model),
        "tie_word_embeddings": "output.weight" not in model.tensors,
        # The defaults of transformers' classes may lie outside this vocabulary.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def layer_count(model: GgufModel) -> int:
    """The number of decoder layers. GGUF's `block_count` also includes MTP layers."""
    return int(model.get("block_count") - model.get("nextn_predict_layers", 0))


def head_dim(model: GgufModel) -> int:
    stated = model.get("attention.key_length", 0)
    return int(stated or model.get("embedding_length") // model.get("attention.head_count"))


def experts(model: GgufModel, count_key: str) -> dict[str, Any]:
    return {count_key: model.get("expert_count"), "num_experts_per_tok": model.get("expert_used_count")}


def sliding_layers(model: GgufModel, usual_period: int) -> list[str]:
    """The `layer_types`. GGUF has a flag for each layer, or a period whose last layer has full attention."""
    pattern = model.get("attention.sliding_window_pattern", usual_period)
    if isinstance(pattern, int):
        pattern = [not pattern or (index + 1) % pattern for index in range(layer_count(model))]
    return ["sliding_attention" if sliding else "full_attention" for sliding in pattern]


def rope(model: GgufModel) -> dict[str, Any]:
    plain = {"rope_type": "default", "rope_theta": model.get("rope.freq_base", 10_000.0)}
    if (turned := model.get("rope.dimension_count", head_dim(model))) != head_dim(model):
        plain["partial_rotary_factor"] = (turned + 0.5) / head_dim(model)  # The 0.5 survives rounding down.
    positions = model.get("context_length")
    trained = model.get("rope.scaling.original_context_length", positions)
    scale = model.get("rope.scaling.attn_factor", 1.0)  # llama.cpp applies it with any kind of scaling
    if "rope_factors_long.weight" in model.tensors:
        short, long = (model.numbers(f"rope_factors_{each}.weight") for each in ("short", "long"))
        return plain | _divided(short, long, trained, positions, scale)
    kind = model.get("rope.scaling.type", "linear")
    factor = 0 if kind == "none" else model.get("rope.scaling.factor", model.get("rope.scale_linear", 0))
    if factor and kind not in ("linear", "yarn"):
        raise ConfigError(f"Model {model.name!r} uses the unknown rotary scaling {kind}.")
    if factor and kind == "yarn":
        stated = {key: model.get(f"rope.scaling.yarn_{key}", None) for key in _YARN}
        own = {"rope_type": kind, "factor": factor, "original_max_position_embeddings": trained}
        own["attention_factor"] = scale * _yarn_scale(model, factor)
        return plain | own | {key: value for key, value in stated.items() if value is not None}
    divided = "rope_freqs.weight" in model.tensors  # Llama 3's scaling, as a divisor for each frequency
    if divided or scale != 1:
        divisors = model.numbers("rope_freqs.weight") if divided else [1.0] * (turned // 2)
        divisors = [divisor * (factor or 1) for divisor in divisors]
        return plain | _divided(divisors, divisors, positions, positions, scale)
    return plain | {"rope_type": kind, "factor": factor} if factor else plain


def generation(model: GgufModel) -> dict[str, Any]:
    """The file's sampling defaults, under the keys of a generation_config.json."""
    prefix = "general.sampling."
    stated = {key.removeprefix(prefix): value for key, value in model.metadata.items() if prefix in key}
    suppressed = {"suppress_tokens": model.metadata.get(SUPPRESS_TOKENS)}
    return {_SAMPLING.get(key, key): value for key, value in stated.items()} | suppressed


def stop_tokens(model: GgufModel, added: dict[str, int]) -> frozenset[int]:
    stated = [model.token_id(kind) for kind in ("eos", "eot", "eom")]
    stops = {token for token in stated if token is not None} | named_stops(added)
    if "<|return|>" in added:  # Some files of gpt-oss state the end of a message as the end of a turn.
        stops -= {added.get("<|end|>")}
    return frozenset(stops)


def _yarn_scale(model: GgufModel, factor: float) -> float:
    """The converter stores either `attention_factor` or `attn_factor` under one key, and does not say which.

    `attention_factor` is the whole scale, which is never below 1. `attn_factor` multiplies the usual scale.
    """
    usual = yarn.usual_scale(factor)
    if (stated := model.get("rope.scaling.yarn_attn_factor", None)) is not None:
        return float(stated * usual if stated < 1 else stated)
    # The well-known files of this model are from a converter that left its `attn_factor` out.
    if re.search("R1.0528.Qwen3", str(model.metadata.get("general.name")), re.I):
        return 1.0
    return usual / yarn.usual_scale(factor, model.get("rope.scaling.yarn_log_multiplier", 0))


def _divided(
    short: list[float], long: list[float], trained: int, positions: int, scale: float
) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "original_max_position_embeddings": trained,
        "factor": positions / trained,
        "attention_factor": scale,
    }


def _dtype(model: GgufModel) -> str:
    sizes = Counter[str]()
    for stored in model.tensors.values():
        sizes[stored.type.name] += stored.nbytes * (len(stored.shape) > 1)
    plain = sizes and sizes.keys() <= _DTYPES.keys()
    return _DTYPES[max(sizes, key=sizes.__getitem__)] if plain else "bfloat16"
