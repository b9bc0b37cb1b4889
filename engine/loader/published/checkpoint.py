"""Presents a published quantised checkpoint under the names of a plain one, with its weights still packed."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from engine.errors import ConfigError
from engine.loader.checkpoint import Checkpoint, Shape
from engine.loader.published import awq, compressed_tensors, fp8, gptq, mxfp4
from engine.loader.published.methods import QuantMethod
from engine.loader.published.stored import StoredMatrix
from engine.quant.matrix import Matrix, QuantMatrix, dequantize

_ALL = slice(None)

Reader = Callable[[StoredMatrix], Matrix]


class QuantisedCheckpoint:
    """`MatrixTensors` over a checkpoint, any of whose matrices may be plain."""

    def __init__(self, stored: Checkpoint, name: str, method: QuantMethod, dtype: torch.dtype) -> None:
        self._stored, self._name, self._method, self._dtype = stored, name, method, dtype
        self._last: tuple[object, Matrix] | None = None  # A fused matrix is asked for once for each part.

    def __contains__(self, key: str) -> bool:
        return key in self._stored or self._format(key) is not None

    def read(
        self, key: str, shape: Shape, *index: slice | int, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        if self._format(key) is None:
            return self._stored.read(key, shape, *index, dtype=dtype)
        dtype, (first, *rest) = dtype or self._dtype, index or (_ALL,)
        if len(shape) > 2 and isinstance(first, slice):
            experts = range(shape[0] or 0)[first]
            return torch.stack([self.read(key, shape, expert, *rest, dtype=dtype) for expert in experts])
        stack, within = index[: len(shape) - 2], index[len(shape) - 2 :]
        plain = dequantize(self._whole(key, shape, stack), dtype)[within]
        return plain.to(dtype, copy=True, memory_format=torch.contiguous_format)

    def matrix(self, key: str, shape: Shape, *index: slice | int) -> Matrix:
        if self._format(key) is None:
            return self._stored.matrix(key, shape, *index)
        stack, (outputs, inputs) = index[: len(shape) - 2], (*index[len(shape) - 2 :], _ALL, _ALL)[:2]
        assert isinstance(outputs, slice) and isinstance(inputs, slice)
        if not isinstance(whole := self._whole(key, shape, stack), QuantMatrix):
            return whole[outputs, inputs].to(self._dtype)
        part = whole[outputs].columns(inputs)
        return replace(part, data=part.data.contiguous())

    def _format(self, key: str) -> tuple[str, Reader] | None:
        """Returns the start of the names of a quantised matrix's tensors, and its reader."""
        stored, stem = self._stored, key.removesuffix("weight")
        if key in stored:
            is_scaled = any(key + suffix in stored for suffix in fp8.SCALES)
            return (key, fp8.read) if is_scaled and stored.stored_dtype(key).itemsize == 1 else None
        if f"{key}_blocks" in stored:
            return key, mxfp4.read
        if stem != key and f"{stem}weight_packed" in stored:
            return stem, compressed_tensors.read
        if stem != key and f"{stem}qweight" in stored:
            return stem, awq.read if self._method.name == "awq" else gptq.read
        return None

    def _whole(self, key: str, shape: Shape, stack: Sequence[slice | int]) -> Matrix:
        if self._last and self._last[0] == (key, stack):
            return self._last[1]
        found, self._last = self._format(key), None
        assert found and shape[-1]
        stem, read = found
        if read is not fp8.read and (lacking := self._method.unsupported or not self._method.name):
            cause = "a method that its config does not name" if lacking is True else lacking
            raise ConfigError(f"In {self._name!r}, {key} is quantised with {cause}, which is not supported.")

        def find(suffix: str) -> torch.Tensor | None:
            return self._stored.as_stored(stem + suffix, *stack) if stem + suffix in self._stored else None

        whole = read(StoredMatrix(self._name, key, self._method, shape[-1], find))
        if shape[-2] not in (None, len(whole)):
            raise ConfigError(
                f"In {self._name!r}, {key} has {len(whole)} outputs, but the config implies {shape[-2]}."
            )
        self._last = (key, stack), whole
        return whole
