"""Makes random quantised matrices from random bytes, which is much faster than quantising."""

import numpy as np
import torch

from engine.quant.matrix import (
    FP8,
    MXFP4,
    PUBLISHED_TYPES,
    Q4_0,
    Q4_K,
    Q5_K,
    Q6_K,
    Q8_0,
    BlockType,
    QuantMatrix,
)

# The byte at which a block has its float16 scale, and the weights' deviation when that scale is one.
_SCALES = {Q8_0: (0, 74), Q4_0: (0, 4.6), Q4_K: (0, 258), Q5_K: (0, 527), Q6_K: (208, 1366)}
_CENTRES = {Q4_K: 7.5, Q5_K: 15.5}  # The offsets' scale is this multiple of the scale, for a mean of 0.


def random_blocks(
    type: BlockType, outputs: int, inputs: int, seed: int = 0, scale: float = 1.0
) -> QuantMatrix:
    """Weights with a mean of zero and a deviation of about `scale`. The inputs may end inside a block."""
    random, blocks = np.random.default_rng(seed), -(-inputs // type.size)
    size = outputs * blocks * type.nbytes
    data = torch.from_numpy(random.bit_generator.random_raw(-(-size // 8)).view(np.uint8)[:size])
    data = data.view(outputs, blocks, type.nbytes)
    scales = torch.from_numpy(random.random((outputs, blocks), np.float32)).sub_(0.5)
    scales = (0.75 + scales.abs()).copysign_(scales).mul_(scale)
    if type in PUBLISHED_TYPES:
        _set_published_scales(type, data, scales.abs())
        return QuantMatrix(type, data, inputs)
    (place, deviation), halves = _SCALES[type], data.view(torch.float16)
    scales /= deviation
    halves[..., place // 2] = scales
    if type in _CENTRES:
        halves[..., place // 2 + 1] = scales * _CENTRES[type]
    return QuantMatrix(type, data, inputs)


def _set_published_scales(type: BlockType, data: torch.Tensor, deviations: torch.Tensor) -> None:
    if type == MXFP4:
        data[..., 0] = (deviations / 2.9).log2_().round_().add_(127)
        return
    words = data.view(torch.int32)
    if type == FP8:
        data[(data & 0x7F) == 0x7F] = 0  # NaN
        words[..., -1] = (deviations / 100).view(torch.int32)
    else:
        words[..., -1] = (deviations / 4.7).view(torch.int32) & ~0xFF | 6 + (words[..., -1] & 3)
