"""Dequantises a head's FP8 weights as they load."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from engine.errors import ConfigError
from engine.loader.checkpoint import Checkpoint, Shape
from engine.loader.config import read_config

# These multiply the weight. DeepSeek and Qwen use the first, compressed-tensors and ModelOpt the second.
_SCALES = ("_scale_inv", "_scale")
_PACKED = ("qweight", "weight_packed")  # the names that 4-bit formats use in place of `weight`


@dataclass(frozen=True, slots=True)
class _Fp8Tensor:
    """An FP8 tensor that dequantises only the slice asked for, since it may hold all of a layer's experts."""

    values: Any
    scales: torch.Tensor
    scale_of: Sequence[torch.Tensor]  # for each axis, the index into `scales` of each position

    def __getitem__(self, index: tuple[slice | int, ...] | slice) -> torch.Tensor:
        scales, parts = self.scales, index if isinstance(index, tuple) else (index,)
        outer = [part for part in parts if isinstance(part, int)]  # An integer index selects an expert.
        scales = scales[tuple(self.scale_of[axis][part] for axis, part in enumerate(outer))]
        for axis in reversed(range(len(outer), len(self.scale_of))):  # Whole rows are copied last.
            wanted = self.scale_of[axis][parts[axis] if axis < len(parts) else slice(None)]
            scales = scales.index_select(axis - len(outer), wanted)
        return scales.mul_(self.values[index].float())


class Fp8Checkpoint(Checkpoint):
    """Reads FP8 weights with a scale per tensor, per output channel, or per block of the config's size."""

    def __init__(
        self, name: str, dtype: torch.dtype, others: tuple[str, ...], renames: Sequence[tuple[str, str]]
    ) -> None:
        super().__init__(name, dtype, others, renames)
        self._block = _block_size(read_config(name))
        self._scale_key = {
            stored: key + suffix
            for key, stored in self._stored_as.items()
            for suffix in _SCALES
            if key + suffix in self
        }

    def _view(self, key: str, shape: Shape, index: Any, dtype: torch.dtype) -> torch.Tensor:
        if key not in self and any(key.removesuffix("weight") + packed in self for packed in _PACKED):
            raise self._other_format(key, "packed integers")
        return super()._view(key, shape, index, dtype)

    def _cut(
        self, key: str, stored: Any, found: Any, shape: Shape, index: Any, dtype: torch.dtype
    ) -> torch.Tensor:
        if key.endswith(_SCALES) and not shape:  # Scales keep their shape, which tells the formats apart.
            scales: torch.Tensor = stored[...].clone()
            return scales
        if key in self._scale_key and (kind := stored[:1].dtype).itemsize == 1:
            scales = self.read(self._scale_key[key], ())
            if not (kind.is_floating_point and scales.is_floating_point()):
                raise self._other_format(key, f"{kind} with scales of {scales.dtype}")
            scales = scales.float().reshape(*scales.shape, *[1] * (len(found) - scales.dim()))
            stored = _Fp8Tensor(stored, scales, self._scale_indices(key, found, scales.shape))
        return super()._cut(key, stored, found, shape, index, dtype)

    def _scale_indices(self, key: str, sizes: Sequence[int], counts: Sequence[int]) -> list[torch.Tensor]:
        blocks = [1] * (len(sizes) - 2) + self._block
        steps = [
            size if count == 1 else 1 if count == size else block
            for size, count, block in zip(sizes, counts, blocks, strict=False)
        ]
        if [-(-size // step) for size, step in zip(sizes, steps, strict=True)] != list(counts):
            raise ConfigError(
                f"In {self._name!r}, {key} has the shape {tuple(sizes)} and scales of the shape "
                f"{tuple(counts)}, which does not fit the block size in its config."
            )
        return [torch.arange(size) // step for size, step in zip(sizes, steps, strict=True)]

    def _other_format(self, key: str, found: str) -> ConfigError:
        return ConfigError(
            f"In {self._name!r}, {key} is quantised ({found}). A head reads only FP8, and 16 or 32 bits."
        )


def _block_size(config: dict[str, Any]) -> list[int]:
    stated = (
        config.get("quantization_config") or config.get("text_config", {}).get("quantization_config") or {}
    )
    groups = (group.get("weights") or {} for group in (stated.get("config_groups") or {}).values())
    sizes = [stated.get("weight_block_size"), *(weights.get("block_structure") for weights in groups)]
    return next((size for size in sizes if isinstance(size, list)), [1, 1])
