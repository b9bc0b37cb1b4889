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


def none(model: GgufModel, key: str) -> Change:
    return Change()


def paired_rotation(model: GgufModel, key: str) -> Change:
    """llama.cpp rotates neighbours, so it interleaves the two halves of each head of queries and keys."""
    if ".attn_q." in key or ".attn_k." in key:
        rows = model.shape(key)[0]
    elif ".attn_qkv." in key:
        heads = model.get("attention.head_count")
        rows = (heads + model.get("attention.head_count_kv", heads)) * settings.head_dim(model)
    else:
        return Change()
    places = np.arange(model.shape(key)[0])
    if rows <= len(places) and rows % settings.head_dim(model) == 0:  # else its shape is refused
        places[:rows] = places[:rows].reshape(-1, settings.head_dim(model) // 2, 2).swapaxes(1, 2).flatten()
    return Change(places)


def raised_norms(model: GgufModel, key: str) -> Change:
    """The converter adds the 1 that these models add to a norm's weight as they run."""
    return Change(values=lambda weight: weight - 1) if key.endswith("norm.weight") else Change()
