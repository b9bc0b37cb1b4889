"""The blocks in which published FP8, 4-bit integer and MXFP4 weights are kept, with no change of value.

- FP8 has 128 numbers in E4M3, and then a float32 scale.
- INT4 has 32, 64 or 128 levels, and then a float32 scale whose lowest byte is replaced by the zero point.
  Scales in 16 bits have nothing in that byte.
- MXFP4 is as in GGUF: a power of two in E8M0, and then 32 numbers in E2M1.

Of each 32 four-bit numbers, the first 16 are the low halves of 16 bytes, and the others are the high halves.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

FP8_INPUTS = 128
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def fp8_blocks(numbers: Tensor, scales: Tensor) -> Tensor:
    """From E4M3 [outputs, inputs] and the scales [outputs, blocks]."""
    padded = F.pad(numbers.view(torch.uint8), (0, -numbers.shape[1] % FP8_INPUTS))
    return torch.cat([padded.unflatten(1, (-1, FP8_INPUTS)), _bytes(scales.float())], 2)


def int4_blocks(levels: Tensor, scales: Tensor, zeros: Tensor, size: int) -> Tensor:
    """From uint8 [outputs, inputs], and a scale and a zero point for each block of `size` inputs."""
    words = (scales.float().contiguous().view(torch.int32) + 0x80) & ~0xFF | zeros.int()
    return torch.cat([_nibbles(levels, size), _bytes(words)], 2)


def mxfp4_blocks(codes: Tensor, exponents: Tensor) -> Tensor:
    """From uint8 [outputs, inputs] and [outputs, blocks]."""
    return torch.cat([exponents[..., None], _nibbles(codes, 32)], 2)


def fp8_weights(blocks: Tensor) -> Tensor:
    return blocks[..., :-4].view(torch.float8_e4m3fn).float() * _last_words(blocks).view(torch.float32)


def int4_weights(blocks: Tensor) -> Tensor:
    return int4_values(split_nibbles(blocks[..., :-4]), _last_words(blocks))


def mxfp4_weights(blocks: Tensor) -> Tensor:
    return mxfp4_values(split_nibbles(blocks[..., 1:]), blocks[..., :1])


def int4_values(levels: Tensor, words: Tensor) -> Tensor:
    return (levels.int() - (words & 0xFF)) * (words & ~0xFF).view(torch.float32)


def mxfp4_values(codes: Tensor, exponents: Tensor) -> Tensor:
    table = torch.tensor([*_E2M1, *[-each for each in _E2M1]], device=codes.device)
    return table[codes.int()] * (exponents.int() << 23).view(torch.float32)


def split_nibbles(data: Tensor) -> Tensor:
    """Turns [..., bytes] into [..., 2 * bytes] numbers, in the order of the inputs."""
    runs = data.unflatten(-1, (-1, 1, 16))
    return torch.cat([runs & 15, runs >> 4], -2).flatten(-3)


def _nibbles(levels: Tensor, size: int) -> Tensor:
    low, high = F.pad(levels, (0, -levels.shape[1] % size)).unflatten(1, (-1, size // 32, 2, 16)).unbind(3)
    packed: Tensor = (low | high << 4).flatten(2)
    return packed


def _bytes(words: Tensor) -> Tensor:
    return words.contiguous().view(-1).view(torch.uint8).view(*words.shape, 4)


def _last_words(blocks: Tensor) -> Tensor:
    return blocks[..., -4:].clone(memory_format=torch.contiguous_format).view(torch.int32)
