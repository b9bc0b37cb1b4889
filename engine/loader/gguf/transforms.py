"""Undoes the changes that llama.cpp's converter makes to the order, values and shapes of tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.loader.gguf import settings
from engine.loader.gguf.model import GgufModel


@dataclass(frozen=True, slots=True)
class Transform:
    order: Any = None  # for each index on the original's first axis, the stored index
    values: Callable[[Any], Any] | None = None  # maps stored float32 rows to the original values
    shape: tuple[int, ...] | None = None  # the original shape, if that has axes of size 1


def none(model: GgufModel, key: str, shape: tuple[int, ...]) -> Transform:
    return Transform()


def paired_rotation(model: GgufModel, key: str, shape: tuple[int, ...]) -> Transform:
    """llama.cpp rotates neighbours, so it interleaves the two halves of each head of queries and keys."""
    if ".attn_q." in key or ".attn_k." in key:
        rows = shape[0]
    elif ".attn_qkv." in key:
        heads = model.get("attention.head_count")
        rows = (heads + model.get("attention.head_count_kv", heads)) * settings.head_dim(model)
    else:
        return Transform()
    places = np.arange(shape[0])
    if rows <= len(places) and rows % settings.head_dim(model) == 0:  # Otherwise the shape check refuses it.
        places[:rows] = places[:rows].reshape(-1, settings.head_dim(model) // 2, 2).swapaxes(1, 2).flatten()
    return Transform(places)


def raised_norms(model: GgufModel, key: str, shape: tuple[int, ...]) -> Transform:
    """These models add 1 to a norm's weight at run time, and the converter stores the sum."""
    return Transform(values=lambda weight: weight - 1) if key.endswith("norm.weight") else Transform()


def tiled_value_heads(model: GgufModel, key: str, shape: tuple[int, ...]) -> Transform:
    """Qwen3.5 groups value heads by key head. llama.cpp stores every group's first head, then the second."""
    stem = key.removesuffix(".weight").split(".", 2)[-1]
    heads, values = model.get("ssm.time_step_rank"), model.get("ssm.inner_size")
    key_heads = model.get("ssm.group_count")

    def order(count: int, size: int) -> Any:
        """The stored order of `count` rows, of which the last `size` belong to value heads."""
        places = np.arange(count)
        if size <= count:  # Otherwise the shape check refuses the tensor.
            places[-size:] = places[-size:].reshape(-1, key_heads, size // heads).swapaxes(0, 1).flatten()
        return places

    match stem:
        case "attn_qkv" | "attn_gate":
            return Transform(order(shape[0], values))
        case "ssm_conv1d":
            return Transform(order(shape[0], values), shape=(shape[0], 1, shape[-1]))
        case "ssm_alpha" | "ssm_beta" | "ssm_dt.bias":
            return Transform(order(shape[0], heads))
        case "ssm_a":
            return Transform(order(shape[0], heads), lambda rates: (-rates).log())
        case "ssm_out" if heads != key_heads:
            return Transform(values=lambda rows: rows[:, order(shape[-1], values)])
        case "ffn_gate_inp_shexp":
            return Transform(shape=(1, shape[-1]))
    return Transform() if stem == "ssm_norm" else raised_norms(model, key, shape)
