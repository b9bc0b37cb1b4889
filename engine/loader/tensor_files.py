"""Opens a model's weights, in whichever format they are stored."""

from collections.abc import Sequence

import torch

from engine.loader.checkpoint import Checkpoint, Tensors
from engine.loader.config import read_config
from engine.loader.gguf.discovery import find_parts
from engine.loader.published.checkpoint import QuantisedCheckpoint
from engine.loader.published.methods import quant_method


def open_tensors(
    name: str, dtype: torch.dtype, others: tuple[str, ...] = (), renames: Sequence[tuple[str, str]] = ()
) -> Tensors:
    """`others` and `renames` are passed to `Checkpoint`."""
    if find_parts(name):
        from engine.loader.gguf.tensors import open_gguf  # The gguf package is slow to import.

        return open_gguf(name, dtype)
    stored = Checkpoint(name, dtype, others, renames)
    if not stored.is_quantised:
        return stored
    return QuantisedCheckpoint(stored, name, quant_method(read_config(name)), dtype)
