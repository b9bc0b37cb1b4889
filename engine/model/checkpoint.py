"""Reads parts of tensors from a model's safetensors files."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from engine.errors import ConfigError
from engine.model import hub


class Checkpoint:
    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self._name, self._dtype = name, dtype
        folder = hub.locate(name, hub.WEIGHTS)
        index = folder / "model.safetensors.index.json"
        files = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else set()
        self._file_of: dict[str, Path] = {}
        for file in sorted(files) or ["model.safetensors"]:
            try:
                with safe_open(folder / file, "pt") as tensors:
                    self._file_of |= dict.fromkeys(tensors.keys(), folder / file)
            except (OSError, SafetensorError) as error:
                raise ConfigError(f"The weights of {name!r} ({file}) cannot be read: {error}") from None

    def __contains__(self, key: str) -> bool:
        return key in self._file_of

    def read(self, key: str, shape: tuple[int | None, ...], *index: slice | int) -> torch.Tensor:
        """A copy of `tensor[index]`. The whole tensor must have `shape`, where None is any size."""
        if key not in self:
            raise ConfigError(f"The weights of {self._name!r} lack {key}.")
        # Opened for each read, so that pages of the file do not pile up in this process.
        with safe_open(self._file_of[key], "pt") as tensors:
            stored = tensors.get_slice(key)
            found = tuple(stored.get_shape())
            if len(found) != len(shape) or any(a not in (None, b) for a, b in zip(shape, found, strict=True)):
                raise ConfigError(
                    f"In {self._name!r}, {key} has the shape {found}, but the config implies {shape}."
                )
            part: torch.Tensor = stored[index or slice(None)]
            return part.to(self._dtype, copy=True, memory_format=torch.contiguous_format)
