"""Saves and loads overlays: tensors from online training that replace some of a draft model's weights."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from engine.errors import ConfigError
from engine.loader.checkpoint import Shape, Tensors, read_matrix
from engine.loader.digests import checksum
from engine.quant.matrix import Matrix

FILE, FORMAT, VERSION = "overlay.safetensors", "outrider-overlay", 1
# Keys with this prefix hold the first rows of an original tensor, to tell models of one shape apart.
ORIGINAL = "original:"


def save_overlay(tensors: Mapping[str, torch.Tensor], folder: str | Path) -> None:
    """Writes atomically, or raises OSError. Tensors have the engine's names and the checkpoint's shapes."""
    stored = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    stamp = {"format": FORMAT, "version": str(VERSION), "checksum": _overlay_checksum(stored)}
    partial = Path(folder, f"{FILE}.partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    try:
        save_file(stored, partial, stamp)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(partial.with_name(FILE))
    except SafetensorError as error:
        raise OSError(str(error)) from None
    finally:
        partial.unlink(missing_ok=True)


def read_overlay(folder: str | Path) -> dict[str, torch.Tensor]:
    try:
        with safe_open(Path(folder, FILE).expanduser(), "pt") as file:
            stamp, keys = file.metadata() or {}, file.keys()
            if (stamp.get("format"), stamp.get("version")) != (FORMAT, str(VERSION)):
                raise ConfigError(
                    f"The learned weights in {folder} have the format {stamp.get('format')}, version "
                    f"{stamp.get('version')}, and this release reads {FORMAT}, version {VERSION}."
                )
            # Without the copy, each tensor would be memory-mapped, and would change with the file.
            tensors = {key: file.get_tensor(key).clone() for key in keys}
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"The learned weights in {folder} cannot be read: {error}") from None
    if stamp.get("checksum") != _overlay_checksum(tensors):
        raise ConfigError(f"The learned weights in {folder} are damaged: their checksum is wrong.")
    return tensors


class OverlaidTensors:
    """The tensors of the model `name`, with an overlay's learned tensors in place of the originals."""

    def __init__(self, own: Tensors, folder: str, name: str, dtype: torch.dtype) -> None:
        stored = read_overlay(folder)
        self._own, self._dtype = own, dtype
        self.learned = {key: tensor for key, tensor in stored.items() if not key.startswith(ORIGINAL)}
        self._misfit = f"The learned weights in {folder} were not made for {name!r}"
        for key, tensor in stored.items():
            self._check(key, tensor)

    def __contains__(self, key: str) -> bool:
        return key in self._own

    def read(
        self, key: str, shape: Shape, *index: slice | int, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        if key not in self.learned:
            return self._own.read(key, shape, *index, dtype=dtype)
        part = self.learned[key][index]
        return part.to(dtype or self._dtype, copy=True, memory_format=torch.contiguous_format)

    def matrix(self, key: str, shape: Shape, *index: slice | int) -> Matrix:
        if key in self.learned:
            return self.read(key, shape, *index)
        return read_matrix(self._own, key, shape, *index)

    def _check(self, stored_as: str, tensor: torch.Tensor) -> None:
        key = stored_as.removeprefix(ORIGINAL)
        if key not in self._own or key not in self.learned:
            raise ConfigError(f"{self._misfit}, which has no {key}.")
        rows = slice(0, 1 if key == stored_as else len(tensor))
        try:
            own = self._own.read(key, tuple(self.learned[key].shape), rows, dtype=torch.float32)
        except ConfigError as error:
            raise ConfigError(f"{self._misfit}. {error}") from None
        if key != stored_as and not torch.equal(own, tensor):
            raise ConfigError(f"{self._misfit}, but for a model of the same shape with other weights.")


def _overlay_checksum(tensors: Mapping[str, torch.Tensor]) -> str:
    total = 0
    for key, tensor in sorted(tensors.items()):
        data = tensor.flatten().view(torch.uint8).numpy().data
        total = checksum(f"{key} {tensor.dtype} {list(tensor.shape)}", data, total)
    return f"{total:08x}"
