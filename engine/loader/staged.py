"""An update's weights in host memory: NumPy arrays, which processes can share without a copy."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from engine.errors import ConfigError
from engine.loader import hub
from engine.loader.checkpoint import Checkpoint, Tensors, download_weights
from engine.loader.published.checkpoint import QuantisedCheckpoint
from engine.loader.published.methods import QuantMethod


class StagedTensor(NamedTuple):
    name: str  # as the checkpoint or the trainer has it
    dtype: str
    shape: tuple[int, ...]
    data: NDArray[np.uint8]

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> "StagedTensor":
        data = tensor.contiguous().view(-1).view(torch.uint8).numpy()
        return cls(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data)

    def tensor(self) -> torch.Tensor:
        with warnings.catch_warnings(action="ignore"):  # The array is read-only, and nothing writes to it.
            return torch.from_numpy(self.data).view(getattr(torch, self.dtype)).view(self.shape)


def read_for_staging(name: str) -> Iterator[StagedTensor]:
    """Yields views of a checkpoint's tensors, for the caller to copy. Raises if a file changes meanwhile."""
    download_weights(name)
    folder = hub.locate(name, hub.WEIGHTS)
    before = _stamps(folder)
    for key, tensor in Checkpoint(name, torch.float32).stored_tensors():
        yield StagedTensor.of(key, tensor)
    if _stamps(folder) != before:
        raise ConfigError(f"The weights of {name!r} were written to while they were being read.")


def open_staged(
    name: str,
    staged: Sequence[StagedTensor],
    dtype: torch.dtype,
    renames: Sequence[tuple[str, str]] = (),
    method: QuantMethod | None = None,
) -> Tensors:
    """As `open_tensors`. `name` is only for messages, and `method` is what the update's config states."""
    stored = Checkpoint(name, dtype, renames=renames, held={each.name: each.tensor() for each in staged})
    return (
        QuantisedCheckpoint(stored, name, method or QuantMethod(), dtype) if stored.is_quantised else stored
    )


def _stamps(folder: Path) -> Mapping[Path, tuple[int, int, int]]:
    statuses = {file: file.stat() for pattern in hub.WEIGHTS for file in folder.glob(pattern)}
    return {file: (each.st_ino, each.st_size, each.st_mtime_ns) for file, each in statuses.items()}
