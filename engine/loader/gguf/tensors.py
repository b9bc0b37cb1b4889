"""Reads slices of tensors from GGUF files, with the names and row order of the original checkpoint."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import gguf
import numpy as np
import torch

from engine.errors import ConfigError
from engine.loader.gguf import settings
from engine.loader.gguf.architectures import architecture_of
from engine.loader.gguf.header import TensorInfo
from engine.loader.gguf.model import GgufModel, find_gguf
from engine.loader.gguf.transforms import Transform
from engine.logs import logger
from engine.quant.matrix import BLOCK_TYPES, Q8_0, Matrix, QuantMatrix, dequantize
from engine.quant.quantize import quantize

_PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_ENDS = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_READ_AT_ONCE = 1 << 20  # elements
_ALL = slice(None)


@dataclass(frozen=True, slots=True)
class _View:
    """A stored tensor, or one expert of it."""

    key: str  # in the file
    stored: TensorInfo
    change: Transform


class GgufTensors:
    """A GGUF model as `MatrixTensors`. Files are read, not mapped, to keep their pages out of RSS."""

    def __init__(self, model: GgufModel, dtype: torch.dtype) -> None:
        self._model, self._dtype = model, dtype
        self._views = dict(_views(model))
        self._fetch = functools.cache(lambda part: part.fetch())
        self._reported = False

    def __contains__(self, key: str) -> bool:
        return key in self._views

    def read(
        self, key: str, shape: tuple[int | None, ...], *index: slice | int, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        view, dtype = self._view(key, shape), dtype or self._dtype
        first, *rest = index or (_ALL,)
        if len(view.stored.shape) == 1:
            numbers = self._numbers(view, self._bytes(view, np.arange(1)))[0]
            ordered = numbers if view.change.order is None else numbers[view.change.order]
            return ordered[first].to(dtype, copy=True)
        if isinstance(first, int):
            return self.read(key, shape, slice(first, first + 1 or None), *rest, dtype=dtype)[0]
        if view.stored.type.name in BLOCK_TYPES and not view.change.values and _are_columns(view, rest):
            return dequantize(self.matrix(key, shape, *index), dtype)  # Only the wanted columns are expanded.
        rows, within = self._rows(view, first), (_ALL, *rest)
        sizes = np.broadcast_to(0, (len(rows), *view.stored.shape[1:]))[within].shape
        result = torch.empty(sizes, dtype=dtype)
        for place, data in self._pieces(view, rows):
            result[place] = self._numbers(view, data).unflatten(1, view.stored.shape[1:])[within]
        return result

    def matrix(self, key: str, shape: tuple[int | None, ...], *index: slice | int) -> Matrix:
        view = self._view(key, shape)
        outputs, inputs = (*index, _ALL, _ALL)[:2]
        if (name := view.stored.type.name) in _PLAIN:
            return self.read(key, shape, *index)
        assert isinstance(outputs, slice) and isinstance(inputs, slice)  # each expert has a name of its own
        kept = name in BLOCK_TYPES and not view.change.values
        kind, rows = BLOCK_TYPES[name] if kept else Q8_0, self._rows(view, outputs)
        if name not in BLOCK_TYPES:
            self._report_expansion()
        no_rows = torch.empty(0, view.stored.shape[1] // kind.size, kind.nbytes, dtype=torch.uint8)
        own = QuantMatrix(kind, no_rows, view.stored.shape[1]).columns(inputs)
        result = torch.empty(len(rows), *own.data.shape[1:], dtype=torch.uint8)
        for place, data in self._pieces(view, rows):
            whole = QuantMatrix.of(kind, data) if kept else quantize(self._numbers(view, data), "int8")
            assert isinstance(whole, QuantMatrix)  # every type's blocks are a whole number of Q8_0's
            result[place] = whole.columns(inputs).data
        return replace(own, data=result)

    def _view(self, key: str, shape: tuple[int | None, ...]) -> _View:
        name = self._model.name
        if (view := self._views.get(key)) is None:
            raise ConfigError(f"The weights of {name!r} lack the tensor {self._stored_name(key)}.")
        found = view.stored.shape
        if len(found) != len(shape) or any(a not in (None, b) for a, b in zip(shape, found, strict=True)):
            raise ConfigError(
                f"In {name!r}, {view.key} has the shape {found}, but the metadata implies {shape}."
            )
        return view

    def _stored_name(self, key: str) -> str:
        """The GGUF name of a missing tensor, inferred from the other layers, for an error message."""
        stored = {ours: theirs for theirs, ours in _ENDS.items()}
        if layer := re.match(r"model\.layers\.(\d+)\.", key):
            for ours, view in self._views.items():
                stored[re.sub(r"\d+", layer[1], ours, count=1)] = re.sub(r"\d+", layer[1], view.key, count=1)
        return stored.get(key, f"for {key}")

    @staticmethod
    def _rows(view: _View, wanted: slice) -> np.ndarray:
        return (np.arange(view.stored.shape[0]) if view.change.order is None else view.change.order)[wanted]

    def _pieces(self, view: _View, rows: np.ndarray) -> Iterator[tuple[slice, torch.Tensor]]:
        step = max(1, _READ_AT_ONCE // math.prod(view.stored.shape[1:]))
        for start in range(0, len(rows), step):
            yield slice(start, start + step), self._bytes(view, rows[start : start + step])

    def _bytes(self, view: _View, rows: np.ndarray) -> torch.Tensor:
        """uint8 [rows, bytes per row]. One read covers all the rows, and a vector counts as one row."""
        stored, part, first = view.stored, self._model.part_of[view.key], int(rows.min())
        data = torch.empty(int(rows.max()) + 1 - first, stored.row_bytes, dtype=torch.uint8)
        try:
            with self._fetch(part).open("rb") as file:
                file.seek(stored.start + first * stored.row_bytes)
                count = file.readinto(data.numpy())
        except OSError as error:
            raise ConfigError(f"The file {part} cannot be read: {error}") from None
        if count < data.numel():
            raise ConfigError(f"The file {part} is cut short: it ends inside {view.key}.")
        return data if (np.diff(rows) == 1).all() else data[torch.from_numpy(rows - first)]

    @staticmethod
    def _numbers(view: _View, data: torch.Tensor) -> torch.Tensor:
        kind = view.stored.type
        if kind.name in _PLAIN:
            numbers = data.view(_PLAIN[kind.name])
        else:
            numbers = torch.from_numpy(gguf.dequantize(data.numpy(), kind))
        return view.change.values(numbers.float()) if view.change.values else numbers

    def _report_expansion(self) -> None:
        types = {view.stored.type.name for view in self._views.values()} - {*_PLAIN, *BLOCK_TYPES}
        if not self._reported:
            logger.info(
                "%r has tensors in %s, which have no kernels. They are expanded to Q8_0 as they load.",
                *(self._model.name, ", ".join(sorted(types))),
            )
        self._reported = True


def loaded_bytes(model: GgufModel, number_bytes: float, in_blocks: bool) -> int:
    """The memory of all tensors once loaded. A weight that does not stay quantised takes `number_bytes`."""
    total = 0.0
    for stored in model.tensors.values():
        if stored.type.name in _PLAIN or not in_blocks:
            total += math.prod(stored.shape) * number_bytes
        else:
            kind = BLOCK_TYPES.get(stored.type.name, Q8_0)
            total += math.prod(stored.shape) * kind.nbytes / kind.size
    return int(total)


def _are_columns(view: _View, index: list[slice | int]) -> bool:
    return len(view.stored.shape) == 2 and any(isinstance(each, slice) and not each.step for each in index)


def _views(model: GgufModel) -> Iterator[tuple[str, _View]]:
    architecture, layers = architecture_of(model), settings.layer_count(model)
    for key, own_key, stored in _separated(model):
        layer = re.fullmatch(r"blk\.(\d+)\.(.*)", own_key)
        if key.startswith("rope_") or (layer and int(layer[1]) >= layers):  # RoPE factors and MTP layers
            continue
        name = architecture.name_of(layer[2]) if layer else _ENDS.get(key) or architecture.names.get(key)
        if name is None:  # Ignoring the tensor would give wrong outputs.
            raise ConfigError(f"Model {model.name!r} has the tensor {key}, whose use is unknown.")
        name = f"model.layers.{layer[1]}.{name}" if layer else name
        change = architecture.change(model, own_key, stored.shape)
        if "{}" not in name:
            yield name, _View(key, replace(stored, shape=change.shape or stored.shape), change)
            continue
        for expert in range(stored.shape[0]):
            own = replace(stored.cut(expert, expert + 1), shape=stored.shape[1:])
            yield name.format(expert), _View(key, own, change)


def _separated(model: GgufModel) -> Iterator[tuple[str, str, TensorInfo]]:
    """Splits fused tensors. Yields the name in the file, the name when stored unfused, and the tensor."""
    joined = architecture_of(model).joined
    for key, stored in model.tensors.items():
        if not (stem := next((stem for stem in joined if f".{stem}." in key), None)):
            yield key, key, stored
            continue
        (first, second, setting), rows = joined[stem], stored.shape[0]
        border = max(0, rows - model.get(setting))
        yield key, key.replace(stem, first), stored.cut(0, border)
        yield key, key.replace(stem, second), stored.cut(border, rows)


def open_gguf(name: str, dtype: torch.dtype) -> GgufTensors:
    model = find_gguf(name)
    assert model
    return GgufTensors(model, dtype)
