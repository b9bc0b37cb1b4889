"""Checks this processor's kernels for quantised weights, and chooses portable ones if they are wrong.

The kernels are compiled for the processor that they run on, with instructions that the tests may never have
met. The check takes a few milliseconds, so it runs at every start.
"""

import functools

import torch
import torch.nn.functional as F

from engine.cpu.library import CpuKernels, load_kernels
from engine.cpu.packed_linear import PackedFormat
from engine.logs import logger
from engine.quant.matrix import BLOCK_TYPES, BlockType
from engine.quant.random_blocks import random_blocks

_PORTABLE = ("-DLANES=4",)  # With vectors this narrow, no kernel uses assembly or intrinsics.
_OUTPUTS, _INPUTS, _ROWS = 64, 256, 7
_MOST_ERROR = 0.03  # Rounding the inputs to 8 bits changes the outputs by about 0.01 of their size.


@functools.cache
def checked_kernels(numbers: str) -> tuple[CpuKernels | None, str | None]:
    """Returns the kernels to use, and a sentence if this processor's own have failed."""
    kernels = load_kernels(numbers)
    if not (kernels and (wrong := wrong_types(kernels, getattr(torch, numbers)))):
        return kernels, None
    fault = f"This processor's kernels are wrong for {', '.join(wrong)}, so slower portable ones run."
    logger.warning("%s", fault)
    return load_kernels(numbers, _PORTABLE), fault


def wrong_types(kernels: CpuKernels, dtype: torch.dtype) -> list[str]:
    """Returns the block types whose product differs from torch's, or changes with the batch."""
    weights = PackedFormat(kernels, dtype)
    return [kind.name for kind in BLOCK_TYPES.values() if not _is_right(weights, kind)]


def _is_right(weights: PackedFormat, kind: BlockType) -> bool:
    matrix = random_blocks(kind, _OUTPUTS, _INPUTS)
    x = torch.randn(_ROWS, _INPUTS, generator=torch.Generator().manual_seed(0))
    layer, expected = weights.convert(matrix, None), F.linear(x, matrix.expand(torch.float32))
    found = layer(x)
    is_close = (found - expected).norm(dim=1) <= _MOST_ERROR * expected.norm(dim=1)
    return bool(is_close.all()) and all(layer(x[:rows]).equal(found[:rows]) for rows in range(1, _ROWS))
