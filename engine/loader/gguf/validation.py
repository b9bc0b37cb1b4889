"""Refuses a GGUF file whose numeric settings are out of range, or contradict each other or its tensors.

These checks run before the config is built. `check_tensors` later compares the sizes with the tensors.
"""

import math
import re
from collections.abc import Callable
from typing import Any

from engine.errors import ConfigError
from engine.loader.gguf import settings
from engine.loader.gguf.model import GgufModel

_Rule = tuple[Callable[[Any], bool], str]  # a test of a value, and the requirement in words

_MOST_SIZE, _MOST_POSITIONS = 1 << 20, (1 << 31) - 1


def _whole(least: int, most: int) -> _Rule:
    wanted = f"a whole number from {least} to {most}"
    return lambda value: type(value) is int and least <= value <= most, wanted


def _number(least: float, most: float = 1e30) -> _Rule:
    wanted = f"a number from {least:g} to {most:g}"
    return lambda value: type(value) in (int, float) and least <= value <= most, wanted


_RULES: dict[str, _Rule] = {
    key: rule
    for keys, rule in {
        "block_count embedding_length attention.head_count attention.head_count_kv": _whole(1, _MOST_SIZE),
        "attention.key_length_swa rope.dimension_count": _whole(1, _MOST_SIZE),
        "context_length rope.scaling.original_context_length": _whole(1, _MOST_POSITIONS),
        "attention.sliding_window": _whole(0, _MOST_POSITIONS),
        "nextn_predict_layers leading_dense_block_count attention.shared_kv_layers": _whole(0, _MOST_SIZE),
        "feed_forward_length attention.key_length embedding_length_per_layer_input": _whole(0, _MOST_SIZE),
        "expert_count expert_used_count expert_shared_count": _whole(0, _MOST_SIZE),
        "expert_feed_forward_length expert_shared_feed_forward_length": _whole(0, _MOST_SIZE),
        "expert_group_count expert_group_used_count": _whole(0, _MOST_SIZE),
        "ssm.conv_kernel ssm.state_size ssm.group_count": _whole(0, _MOST_SIZE),
        "ssm.time_step_rank ssm.inner_size": _whole(0, _MOST_SIZE),
        "attention.layer_norm_rms_epsilon": _number(1e-30, 1),
        "rope.freq_base rope.freq_base_swa": _number(2),
        "rope.scaling.factor rope.scale_linear final_logit_softcapping": _number(0, 1e6),
        "rope.scaling.yarn_beta_fast rope.scaling.yarn_beta_slow": _number(0, 1e6),
        "expert_weights_scale rope.scaling.yarn_log_multiplier": _number(0, 1e3),
        "rope.scaling.attn_factor rope.scaling.yarn_attn_factor": _number(1e-3, 1e3),
        "rope.scaling.yarn_ext_factor": (lambda value: value in (1, -1), "1, since no other is supported"),
        "expert_weights_norm rope.scaling.yarn_truncate": (
            lambda value: type(value) is bool,
            "true or false",
        ),
        "attention.rope_pattern attention.sliding_window_pattern": (
            lambda value: isinstance(value, int) and 0 <= value <= _MOST_SIZE,
            "a period, or a flag for each layer",
        ),
    }.items()
    for key in keys.split()
}
_PER_LAYER = (
    *("feed_forward_length", "attention.head_count_kv"),
    *("attention.rope_pattern", "attention.sliding_window_pattern"),
)
_SIGMOID = 2  # the value of `expert_gating_func` for sigmoid routing


def check_settings(model: GgufModel, partial_rotary: bool) -> None:
    """`partial_rotary` is whether the architecture can leave a part of each head unrotated."""
    for key, (fits, wanted) in _RULES.items():
        if (value := model.get(key, None)) is not None:
            values = value if key in _PER_LAYER and isinstance(value, list) else [value]
            _require(model, key, all(map(fits, values)), wanted)
    _check_layers(model)
    _check_attention(model, partial_rotary)
    _check_experts(model)


def _check_layers(model: GgufModel) -> None:
    """MTP layers come last. The file counts them, though their tensors may have been left out."""
    found = [re.match(r"blk\.(\d+)\.(nextn\.)?", key) for key in model.tensors]
    mtp = {int(layer[1]) for layer in found if layer and layer[2]}
    stored = max((int(layer[1]) + 1 for layer in found if layer), default=0)
    blocks, layers, plain = model.get("block_count"), settings.layer_count(model), min(mtp, default=stored)
    key = "nextn_predict_layers" if blocks == stored else "block_count"
    fits = layers == plain and blocks >= stored
    _require(model, key, fits, f"what its tensors show: {plain} layers and {stored - plain} MTP layers")
    for key in _PER_LAYER:
        if isinstance(values := model.get(key, None), list):
            _require(model, key, layers <= len(values) <= blocks, f"a list for {layers} layers")
    for key, most in (("leading_dense_block_count", layers), ("attention.shared_kv_layers", layers - 1)):
        _require(model, key, model.get(key, 0) <= most, f"at most {most}")


def _check_attention(model: GgufModel, partial_rotary: bool) -> None:
    heads, dim = model.get("attention.head_count"), settings.head_dim(model)
    kv_heads = model.get("attention.head_count_kv", heads)
    divides = all(heads % own == 0 for own in (kv_heads if isinstance(kv_heads, list) else [kv_heads]))
    _require(model, "attention.head_count_kv", divides, f"a divisor of its {heads} attention heads")
    turned = model.get("rope.dimension_count", dim)
    fits = turned % 2 == 0 and (turned <= dim if partial_rotary else turned == dim)
    _require(model, "rope.dimension_count", fits, f"even, and {'at most ' * partial_rotary}a head's {dim}")
    if linear := model.get("ssm.time_step_rank", 0):
        fits = linear % (model.get("ssm.group_count") or math.inf) == 0
        _require(model, "ssm.group_count", fits, f"a divisor of its {linear} value heads")
        fits = model.get("ssm.inner_size") % linear == 0
        _require(model, "ssm.inner_size", fits, f"a multiple of its {linear} value heads")
    for key in ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"):
        if key in model.tensors and not all(0 < divisor < math.inf for divisor in model.numbers(key)):
            raise ConfigError(f"In {model.name!r}, {key} has a number that is not positive and finite.")
    if model.architecture in ("gemma4", "gpt-oss"):
        _require(model, "attention.sliding_window", model.get("attention.sliding_window") > 0, "at least 1")


def _check_experts(model: GgufModel) -> None:
    if not (experts := model.get("expert_count", 0)):
        return
    groups = model.get("expert_group_count", 0) or 1
    kept = model.get("expert_group_used_count", 0) or 1
    fits = experts % groups == 0 and (groups == 1 or experts > groups)
    _require(model, "expert_group_count", fits, f"a smaller divisor of its {experts} experts")
    _require(model, "expert_group_used_count", kept <= groups, f"at most its {groups} groups")
    most = experts // groups * kept
    _require(model, "expert_used_count", 1 <= model.get("expert_used_count") <= most, f"from 1 to {most}")
    if model.architecture == "glm4moe":
        fits = model.get("expert_gating_func", 0) in (0, _SIGMOID)
        _require(model, "expert_gating_func", fits, f"{_SIGMOID}, since only the sigmoid is supported")


def _require(model: GgufModel, key: str, holds: bool, wanted: str) -> None:
    if not holds:
        raise ConfigError(
            f"The metadata of {model.name!r} has a value that makes no sense: "
            f"{model.architecture}.{key} is {model.get(key, None)!r:.80}, and must be {wanted}."
        )
