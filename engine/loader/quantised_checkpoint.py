"""Quantises a 16-bit checkpoint's matrices as they are loaded, and caches the results on disk."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import torch

from engine.loader.checkpoint import Shape, Tensors
from engine.loader.overlay import OverlaidTensors
from engine.loader.quantised_cache import QuantisedDiskCache
from engine.logs import logger
from engine.model.kinds import Experts
from engine.model.spec import ModelSpec
from engine.quant.matrix import BlockType, Matrix, QuantMatrix
from engine.quant.quantize import block_type, quantize_to

_READ_AT_ONCE = 1 << 22  # elements
_ALL = slice(None)


class QuantisedOnLoad:
    """Presents a plain checkpoint as a quantised one.

    Whole matrices are quantised, so any tensor-parallel size gets the same weights from the same cache.
    Blocks run along a matrix's inputs, so `matrix` transposes one that is stored as [inputs, outputs].
    """

    def __init__(
        self, plain: Tensors, spec: ModelSpec, quantization: str, device: torch.device, source: str | None
    ) -> None:
        """`source` is the name that the files are read by. Weights that have no files are not cached."""
        self._plain, self._spec, self._quantization, self._device = plain, spec, quantization, device
        self._store = QuantisedDiskCache(spec.name, quantization, source) if source else None
        self._stacks_turned = any(isinstance(kind, Experts) and kind.interleaved for kind in spec.kinds)
        self._last: tuple[str, QuantMatrix] | None = None  # Fused matrices are read once per part.
        self._announced: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self._plain

    def read(
        self, key: str, shape: Shape, *index: slice | int, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        return self._plain.read(key, shape, *index, dtype=dtype)

    def matrix(self, key: str, shape: Shape, *index: slice | int) -> Matrix:
        stack, (outputs, inputs) = index[: len(shape) - 2], (*index[len(shape) - 2 :], _ALL, _ALL)[:2]
        assert isinstance(outputs, slice) and isinstance(inputs, slice) and shape[-1]
        type = block_type(shape[-1], self._quantization, self._is_sensitive(key))
        if type is None:
            return self._part(key, shape, stack, outputs, inputs)
        name = ".".join(map(str, (key, *stack)))
        if self._last is None or self._last[0] != name:
            self._last = None
            whole: QuantMatrix | None
            if not self._store or (isinstance(self._plain, OverlaidTensors) and key in self._plain.learned):
                whole = self._round(key, shape, stack, type)  # The disk cache is for original weights.
            elif (whole := self._store.read(name, type, shape[-2], shape[-1])) is None:
                self._announce("Quantising %r to %s, which later starts will read from %s")
                self._store.write(name, whole := self._round(key, shape, stack, type))
            elif not self._announced:
                self._announce("Reading %r in %s from %s")
            self._last = name, whole
        part = self._last[1][outputs].columns(inputs)
        return replace(part, data=part.data.contiguous())

    def _is_sensitive(self, key: str) -> bool:
        """Q4_K_M's choice: the embedding, the head, and two projections in about half of the layers."""
        if not (layer := re.match(r"model\.layers\.(\d+)\.", key)):
            return True
        index, layers = int(layer[1]), self._spec.layer_count
        chosen = not layers // 8 <= index < 7 * layers // 8 or (index - layers // 8) % 3 == 2
        return chosen and bool(re.search(r"\.(v|down)_proj", key))

    def _round(self, key: str, shape: Shape, stack: Sequence[slice | int], type: BlockType) -> QuantMatrix:
        """Quantises a few rows at a time, so that a large matrix is never in memory as float32."""
        assert shape[-1]
        step, parts = max(1, _READ_AT_ONCE // shape[-1]), []
        for start in count(0, step):
            rows = self._part(key, shape, stack, slice(start, start + step), _ALL, torch.float32)
            parts.append(quantize_to(rows.to(self._device), type).data.cpu())
            if len(rows) < step or start + step == shape[-2]:
                break
        return QuantMatrix(type, torch.cat(parts), shape[-1])

    def _part(
        self,
        key: str,
        shape: Shape,
        stack: Sequence[slice | int],
        outputs: slice,
        inputs: slice,
        dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        is_turned = self._stacks_turned and f"{key}_blocks" not in self
        if not (is_turned if stack else self._spec.transposed and key.startswith("model.layers.")):
            return self.read(key, shape, *stack, outputs, inputs, dtype=dtype)
        stored = (*shape[:-2], shape[-1], shape[-2])
        return self.read(key, stored, *stack, inputs, outputs, dtype=dtype).T

    def _announce(self, message: str) -> None:
        if self._store and message not in self._announced:
            self._announced.add(message)
            logger.info(message, self._spec.name, self._quantization, self._store.folder)
