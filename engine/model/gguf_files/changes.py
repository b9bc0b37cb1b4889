"""The ways back from a tensor as llama.cpp's converter stores it to the original."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.model.gguf_files import settings
from engine.model.gguf_files.model import GgufModel


@dataclass(frozen=True, slots=True)
class Change:
    order: Any = None  # for each place on the original's first axis, the stored one
    values: Callable[[Any], Any] | None = None  # from stored rows in float32 to the original's
    shape: tuple[int, ...] | None = None  # the original's, if it has axes of size 1


def none(model: GgufModel, key: str, shape: tuple[int, ...]) -> Change:
    return Change()


def paired_rotation(model: GgufModel, key: str, shape: tuple[int, ...]) -> Change:
    """llama.cpp rotates neighbours, so it interleaves the two halves of each head of queries and keys."""
    if ".attn_q." in key or ".attn_k." in key:
        rows = shape[0]
    elif ".attn_qkv." in key:
        heads = model.get("attention.head_count")
        rows = (heads + model.get("attention.head_count_kv", heads)) * settings.head_dim(model)
    else:
        return Change()
    places = np.arange(shape[0])
    if rows <= len(places) and rows % settings.head_dim(model) == 0:  # else its shape is refused
        places[:rows] = places[:rows].reshape(-1, settings.head_dim(model) // 2, 2).swapaxes(1, 2).flatten()
    return Change(places)


def raised_norms(model: GgufModel, key: str, shape: tuple[int, ...]) -> Change:
    """The converter adds the 1 that these models add to a norm's weight as they run."""
    return Change(values=lambda weight: weight - 1) if key.endswith("norm.weight") else Change()


def tiled_value_heads(model: GgufModel, key: str, shape: tuple[int, ...]) -> Change:
    """Qwen3.5 keeps the value heads of each key head together. llama.cpp has all the first ones first."""
    stem = key.removesuffix(".weight").split(".", 2)[-1]
    heads, values = model.get("ssm.time_step_rank"), model.get("ssm.inner_size")
    key_heads = model.get("ssm.group_count")

    def order(count: int, size: int) -> Any:
        """Of `count` places, the last `size` belong to value heads."""
        places = np.arange(count)
        if size <= count:  # else its shape is refused
            places[-size:] = places[-size:].reshape(-1, key_heads, size // heads).swapaxes(0, 1).flatten()
        return places

    match stem:
        case "attn_qkv" | "attn_gate":
            return Change(order(shape[0], values))
        case "ssm_conv1d":
            return Change(order(shape[0], values), shape=(shape[0], 1, shape[-1]))
        case "ssm_alpha" | "ssm_beta" | "ssm_dt.bias":
            return Change(order(shape[0], heads))
        case "ssm_a":
            return Change(order(shape[0], heads), lambda rates: (-rates).log())
        case "ssm_out" if heads != key_heads:
            return Change(values=lambda rows: rows[:, order(shape[-1], values)])
        case "ffn_gate_inp_shexp":
            return Change(shape=(1, shape[-1]))
    return Change() if stem == "ssm_norm" else raised_norms(model, key, shape)
