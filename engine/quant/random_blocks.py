"""Makes random quantised matrices from random bytes, which is much faster than quantising."""

import numpy as np
import torch

from engine.quant.matrix import Q4_0, Q4_K, Q5_K, Q6_K, Q8_0, BlockType, QuantMatrix

# The byte at which a block has its float16 scale, and the weights' deviation when that scale is one.
_SCALES = {Q8_0: (0, 74), Q4_0: (0, 4.6), Q4_K: (0, 258), Q5_K: (0, 527), Q6_K: (208, 1366)}
_CENTRES = {Q4_K: 7.5, Q5_K: 15.5}  # The offsets' scale is this multiple of the scale, for a mean of 0.


def random_blocks(
    type: BlockType, outputs: int, inputs: int, seed: int = 0, scale: float = 1.0
) -> QuantMatrix:
    """Weights with a mean of zero and a deviation of about `scale`. The inputs may end inside a block."""
    random, blocks, (place, deviation) = np.random.default_rng(seed), -(-inputs // type.size), _SCALES[type]
    size = outputs * blocks * type.nbytes
    data = torch.from_numpy(random.bit_generator.random_raw(-(-size // 8)).view(np.uint8)[:size])
    data = data.view(outputs, blocks, type.nbytes)
    scales = torch.from_numpy(random.random((outputs, blocks), np.float32)).sub_(0.5)
    scales = (0.75 + scales.abs()).copysign_(scales).mul_(scale / deviation)
    halves = data.view(torch.float16)
    halves[..., place // 2] = scales
    if type in _CENTRES:
        halves[..., place // 2 + 1] = scales * _CENTRES[type]
    return QuantMatrix(type, data, inputs)
