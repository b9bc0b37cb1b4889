"""MXFP4 as gpt-oss ships it: [outputs, blocks, 16] bytes of two neighbouring inputs, and E8M0 scales."""

import torch

from engine.loader.published.stored import StoredMatrix
from engine.quant.encodings import mxfp4_blocks
from engine.quant.matrix import MXFP4, QuantMatrix


def read(stored: StoredMatrix) -> QuantMatrix:
    pairs, exponents = stored["_blocks"], stored["_scales"]
    expected = (*exponents.shape[:1], stored.inputs // MXFP4.size, MXFP4.size // 2)
    if (pairs.shape, exponents.shape) != (expected, expected[:2]) or stored.inputs % MXFP4.size:
        raise stored.fault(f"has blocks of the shape {tuple(pairs.shape)}, but the config implies {expected}")
    codes = torch.stack([pairs & 15, pairs >> 4], 3).flatten(1)
    return QuantMatrix(MXFP4, mxfp4_blocks(codes, exponents.view(torch.uint8)), stored.inputs)
