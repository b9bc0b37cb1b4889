"""Allocates weights and caches, lazily and on huge pages on the host, and copies inputs to the device."""

import contextlib
import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

_SLAB_BYTES = 256 << 20
_NUMPY_TYPES = {getattr(torch, name): name for name in ("int64", "int32", "uint8", "float32", "bool")}


def _map(size: int) -> torch.Tensor:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


class Arena:
    """Allocates host tensors end to end, so that small tensors share huge pages and are read in sequence."""

    def __init__(self) -> None:
        self._slab = self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            self._slab = self._rest = _map(max(size, _SLAB_BYTES))
        taken, self._rest = self._rest[:size], self._rest[size + -size % 64 :]
        return taken.view(dtype).view(*shape)

    def recycle(self) -> None:
        """Gives out the latest slab again, whose tensors must be out of use. New pages are far slower."""
        self._slab[: len(self._slab) - len(self._rest)].zero_()
        self._rest = self._slab


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return Arena().zeros(shape, dtype)
    return torch.zeros(shape, dtype=dtype, device=device)


def to_device(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> torch.Tensor:
    """Copies through pinned memory, since a copy from pageable memory waits for the GPU's queued work."""
    tensor = torch.from_numpy(np.asarray(values, _NUMPY_TYPES[dtype]))  # numpy reads lists much faster
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def tokens_on_device(tokens: Any, device: torch.device, guessed: torch.Tensor | None) -> torch.Tensor:
    """A negative id `~i` is a placeholder for `guessed[i]`, a sampled token that is still on the device."""
    ids = np.asarray(tokens, np.int64)
    if guessed is None:
        return to_device(ids, device)
    if (ids < 0).all():
        return guessed.index_select(0, to_device(~ids, device))
    on_device = to_device(ids, device)
    return torch.where(on_device < 0, guessed[(~on_device).clamp_min_(0)], on_device)
