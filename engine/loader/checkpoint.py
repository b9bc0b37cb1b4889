"""Reads slices of tensors from a checkpoint, in safetensors, torch or GGUF files."""

import json
import math
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from safetensors import SafetensorError, safe_open

from engine.errors import ConfigError
from engine.loader import hub
from engine.loader.gguf.discovery import find_parts
from engine.quant.matrix import Matrix

_INDEX, _SINGLE = hub.INDEX, "model.safetensors"
_UNQUANTISED = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_QUANTISED = ("weight_scale", "_proj_scale", "_scale_inv", "_scales", ".scales", ".qweight")
_PARSE_ERRORS = (pickle.UnpicklingError, RuntimeError, ValueError, EOFError, TypeError)
# Where multimodal checkpoints keep their text model.
_TEXT_MODEL = ((r"^model\.(language_model\.(model\.)?|text_model\.)", "model."), (r"^language_model\.", ""))
Shape = tuple[int | None, ...]  # None matches any size.


class Tensors(Protocol):
    """A source of weights by name: a checkpoint, a GGUF file, or a wrapper around either."""

    def __contains__(self, key: str) -> bool: ...

    def read(
        self, key: str, shape: Shape, *index: slice | int, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """A copy of `tensor[index]`. The whole tensor must have `shape`."""


@runtime_checkable
class MatrixTensors(Tensors, Protocol):
    def matrix(self, key: str, shape: Shape, *index: slice | int) -> Matrix:
        """Like `read` for a matrix, but it stays quantised, and it may be a view of a mapped file.

        The caller copies what it keeps, since the file may change later.
        """


def read_matrix(tensors: Tensors, key: str, shape: Shape, *index: slice | int) -> Matrix:
    if isinstance(tensors, MatrixTensors):
        return tensors.matrix(key, shape, *index)
    return tensors.read(key, shape, *index)


def engine_name(stored_as: str, renames: Sequence[tuple[str, str]]) -> str:
    for pattern, replacement in (*_TEXT_MODEL, *renames):
        stored_as = re.sub(pattern, replacement, stored_as)
    return stored_as


def download_weights(name: str) -> None:
    """Downloads all of a model's weight files in parallel. Loading alone would fetch them one by one."""
    if parts := find_parts(name):
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda part: part.fetch(), parts))
    else:
        hub.locate(name, hub.WEIGHTS)


class Checkpoint:
    """A Hugging Face checkpoint. A file is downloaded only when a tensor in it is read.

    `others` names files to try if there is no `model.safetensors`. Files in torch's format are loaded
    with `weights_only`, so no code in them runs. `renames` map stored tensor names to the engine's names.
    With `held`, the checkpoint is those tensors in memory, and no file is read.
    """

    def __init__(
        self,
        name: str,
        dtype: torch.dtype,
        others: tuple[str, ...] = (),
        renames: Sequence[tuple[str, str]] = (),
        held: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        self._name, self._dtype, self._held = name, dtype, dict(held or {})
        self._paths: dict[str, Path] = {}
        self._file_of = self._find_files(others) if held is None else dict.fromkeys(held, "")
        self._stored_as = {engine_name(key, renames): key for key in self._file_of}

    def _find_files(self, others: tuple[str, ...]) -> dict[str, str]:
        index = hub.locate(self._name, [_INDEX, "config.json"]) / _INDEX  # the hub warns if nothing matches
        single = (file for file in (_SINGLE, *others) if self._path(file).exists())
        file = _INDEX if index.exists() else next(single, _SINGLE)
        try:
            if file == _INDEX:
                return dict(json.loads(index.read_bytes())["weight_map"])
            if file.endswith(".safetensors"):
                with safe_open(self._path(file), "pt") as tensors:
                    return dict.fromkeys(tensors.keys(), file)
            self._held = dict(torch.load(self._path(file), "cpu", weights_only=True))
            return dict.fromkeys(self._held, file)
        except (OSError, SafetensorError, KeyError, *_PARSE_ERRORS) as error:
            raise self._unreadable(file, error) from None

    def __contains__(self, key: str) -> bool:
        return key in self._stored_as

    @property
    def is_quantised(self) -> bool:
        """Whether any tensor is named as a part of a quantised matrix is."""
        return any(key.endswith(_QUANTISED) for key in self._stored_as)

    def stored_dtype(self, key: str) -> torch.dtype:
        return self.as_stored(key, slice(0, 1)).dtype

    def stored_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields each tensor under the name that it is stored by."""
        return ((stored_as, self.as_stored(key)) for key, stored_as in self._stored_as.items())

    def as_stored(self, key: str, *index: slice | int) -> torch.Tensor:
        """`tensor[index]` in any dtype and shape. One number stands for itself whatever the index."""
        with self._opened(key) as (stored, found):
            tensor: torch.Tensor = stored[index if index and math.prod(found) > 1 else ...]
            return tensor

    def read(
        self, key: str, shape: Shape, *index: slice | int, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        dtype = dtype or self._dtype
        return self._view(key, shape, index, dtype).to(
            dtype, copy=True, memory_format=torch.contiguous_format
        )

    def matrix(self, key: str, shape: Shape, *index: slice | int) -> Matrix:
        return self._view(key, shape, index, self._dtype).to(self._dtype)

    @contextmanager
    def _opened(self, key: str) -> Iterator[tuple[Any, Sequence[int]]]:
        """Gives something that can be sliced like the tensor, and its shape."""
        if key not in self:
            raise ConfigError(f"The weights of {self._name!r} lack {key}.")
        key = self._stored_as[key]
        file = self._file_of[key]
        if key in self._held:
            yield self._held[key], self._held[key].shape
            return
        try:
            # The file is opened for each read, so that its mapped pages do not pile up in this process.
            with safe_open(self._path(file), "pt") as tensors:
                stored = tensors.get_slice(key)
                yield stored, stored.get_shape()
        except (OSError, SafetensorError) as error:
            raise self._unreadable(file, error) from None

    def _view(self, key: str, shape: Shape, index: Any, dtype: torch.dtype) -> torch.Tensor:
        with self._opened(key) as (stored, found):
            return self._cut(self._stored_as[key], stored, found, shape, index, dtype)

    def _cut(
        self, key: str, stored: Any, found: Any, shape: Shape, index: Any, dtype: torch.dtype
    ) -> torch.Tensor:
        if len(found) != len(shape) or any(a not in (None, b) for a, b in zip(shape, found, strict=True)):
            raise ConfigError(
                f"In {self._name!r}, {key} has the shape {tuple(found)}, but the config implies {shape}."
            )
        part: torch.Tensor = stored[index or slice(None)]
        if dtype.is_floating_point and part.dtype not in _UNQUANTISED:
            raise ConfigError(
                f"In {self._name!r}, {key} is quantised ({part.dtype}), which is not supported."
            )
        return part

    def _path(self, file: str) -> Path:
        if file not in self._paths:
            self._paths[file] = hub.locate(self._name, [file]) / file
        return self._paths[file]

    def _unreadable(self, file: str, error: Exception) -> ConfigError:
        cause = str(error).strip().partition("\n")[0]
        return ConfigError(f"The weights of {self._name!r} ({file}) cannot be read: {cause}")
