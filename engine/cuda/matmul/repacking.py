"""Repacks quantised blocks for a GPU, into aligned words that a tile reads contiguously.

A step is 128 inputs. Each tensor here is int32 [steps, outputs, words].
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from engine.quant import encodings
from engine.quant.matrix import FP8, INT4_TYPES, MXFP4, Q4_0, Q4_K, Q5_K, Q6_K, Q8_0, BlockType, QuantMatrix

STEP = 128
_LAID_OUT_AT_ONCE = 1 << 24  # weights, which bounds the temporary memory of repacking


class QuantScheme(NamedTuple):
    """A weight is `scale * (number - zero) - offset`, with a scale and an offset for each group."""

    low_bits: int
    high_bits: int
    zero: int
    group: int  # the number of inputs that share a scale
    factored: bool  # whether a group's scale is a byte times its block's float16 factor, and not a float16
    # For GGUF's integers this is empty. Otherwise it is "int4", "e4m3" or "e2m1", as in `encodings.py`.
    numbers: str = ""
    scale_words: int = 2  # of a step


QUANT_SCHEMES = {
    Q8_0: QuantScheme(8, 0, 128, 32, False),
    Q4_0: QuantScheme(4, 0, 8, 32, False),
    Q4_K: QuantScheme(4, 0, 0, 32, True),
    Q5_K: QuantScheme(4, 1, 0, 32, True),
    Q6_K: QuantScheme(4, 2, 32, 16, True),
    MXFP4: QuantScheme(4, 0, 0, 32, False, "e2m1", 1),
    FP8: QuantScheme(8, 0, 0, STEP, False, "e4m3", 1),
    **{type: QuantScheme(4, 0, 0, size, False, "int4", STEP // size) for size, type in INT4_TYPES.items()},
}


class Planes(NamedTuple):
    """A quantised matrix on a GPU, with a separate tensor for low bits, high bits, scales and factors.

    The words of `low` and `high` hold the weights of pairs of neighbouring inputs, one in each half.
    With `n` words to a step, pair `p` is field `p // n` of word `p % n`. One shift and one mask then give
    two 16-bit numbers, in the thread from which a tensor core takes them.
    """

    low: torch.Tensor
    high: torch.Tensor  # eight words per step, or per two steps if a weight has one high bit; or empty
    scales: torch.Tensor  # in the order of the groups; GGUF's offsets are each beside their scale
    factors: torch.Tensor  # one word for two steps, with the float16 factors of scales and offsets; or empty

    @classmethod
    def of(cls, parts: Sequence[QuantMatrix], device: torch.device) -> "Planes":
        """Repacks matrices of one block type, concatenated along their outputs."""
        type, blocks = parts[0].type, parts[0].data.shape[1]
        coding, steps, outputs = QUANT_SCHEMES[type], -(-blocks * type.size // STEP), sum(map(len, parts))
        words = [
            (steps, 4 * coding.low_bits),
            (steps * coding.high_bits // 2, 8),
            (steps, coding.scale_words),
        ]
        words.append((steps // 2 * coding.factored, 1))
        planes = cls(*(torch.empty(s, outputs, n, dtype=torch.int32, device=device) for s, n in words))
        top, padding = 0, steps * STEP // type.size - blocks
        for part in parts:
            for data in part.data.split(max(1, _LAID_OUT_AT_ONCE // (steps * STEP))):
                numbers, scales, factors = _fields(type, F.pad(data.to(device), (0, 0, 0, padding)))
                own = slice(top, top + len(data))
                planes.low[:, own] = _paired(numbers, coding.low_bits, 4 * coding.low_bits)
                if coding.high_bits:
                    planes.high[:, own] = _paired(numbers >> coding.low_bits, coding.high_bits, 8)
                planes.scales[:, own] = _words(scales, coding.scale_words)
                if factors is not None:
                    planes.factors[:, own] = _words(factors, 1)
                top += len(data)
        return planes

    def expand(self, coding: QuantScheme, outputs: slice | torch.Tensor) -> torch.Tensor:
        """Dequantises some outputs in torch, to float32 [outputs, steps * STEP]."""
        low, high, scales, factors = (plane[:, outputs].transpose(0, 1).contiguous() for plane in self)
        numbers = _unpaired(low, coding.low_bits)
        if coding.high_bits:
            numbers |= _unpaired(high, coding.high_bits) << coding.low_bits
        if coding.numbers:
            return _published_weights(coding, numbers.unflatten(1, (-1, coding.group)), scales).flatten(1)
        weights: torch.Tensor = (numbers - coding.zero).float().unflatten(1, (-1, coding.group))
        if not coding.factored:
            return (weights * scales.view(torch.float16).flatten(1)[..., None]).flatten(1)
        factors = factors.view(torch.float16).float()  # [outputs, blocks, 2]
        own = scales.view(torch.int8).view(*factors.shape[:2], 2 * STEP // coding.group, -1)
        scaled = (own * factors[:, :, None, : own.shape[3]]).flatten(1, 2)  # each group's scale and offset
        weights = weights * scaled[..., :1]
        return (weights if coding.zero else weights - scaled[..., 1:]).flatten(1)


def _published_weights(coding: QuantScheme, numbers: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """`numbers` are [outputs, groups, the inputs of a group]."""
    if coding.numbers == "e2m1":
        return encodings.mxfp4_values(numbers, scales.view(torch.uint8).view(len(scales), -1, 1))
    words = scales.view(len(scales), -1, 1)
    if coding.numbers == "int4":
        return encodings.int4_values(numbers, words)
    return numbers.to(torch.uint8).view(torch.float8_e4m3fn).float() * words.view(torch.float32)


def _fields(type: BlockType, data: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Returns the bytes of each block's integer weights, scales and factors, in the order of the inputs."""
    if type == FP8:
        return data[..., :-4], data[..., -4:], None
    if type == MXFP4:
        return _unpacked(data[..., 1:], 4, 16), data[..., :1], None
    if type in INT4_TYPES.values():
        return _unpacked(data[..., :-4], 4, 16), data[..., -4:], None
    if type == Q8_0:
        return data[..., 2:] ^ 128, data[..., :2], None
    if type == Q4_0:
        return _unpacked(data[..., 2:], 4, 16), data[..., :2], None
    if type == Q6_K:
        numbers = _unpacked(data[..., :128], 4, 64) | _unpacked(data[..., 128:192], 2, 32) << 4
        return numbers, data[..., 192:208], F.pad(data[..., 208:], (0, 2))
    numbers = _unpacked(data[..., -128:], 4, 32)
    if type == Q5_K:
        numbers |= _unpacked(data[..., 16:48], 1, 32) << 4
    # Scales and offsets have six bits each.
    # The last four groups keep their top bits in the bytes of the first four.
    first, nibbles = data[..., 4:12].unflatten(2, (2, 4)), _unpacked(data[..., 12:16], 4, 4)
    both = torch.cat([first & 63, nibbles.unflatten(2, (2, 4)) | first >> 6 << 4], 3)
    return numbers, both.transpose(2, 3), data[..., :4]


def _unpacked(data: torch.Tensor, bits: int, run: int) -> torch.Tensor:
    """Splits bytes into bit fields. In each run of bytes, the lowest field of every byte comes first."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    fields: torch.Tensor = data.unflatten(2, (-1, 1, run)) >> shifts & (1 << bits) - 1
    return fields.flatten(2)


def _paired(numbers: torch.Tensor, bits: int, words: int) -> torch.Tensor:
    fields = (numbers & (1 << bits) - 1).reshape(len(numbers), -1, 16 // bits, 2 * words).short()
    shifts = torch.arange(0, 16, bits, dtype=torch.int16, device=numbers.device)[:, None]
    return (fields << shifts).sum(2, dtype=torch.int16).view(torch.int32).transpose(0, 1)


def _unpaired(words: torch.Tensor, bits: int) -> torch.Tensor:
    shifts = torch.arange(0, 16, bits, dtype=torch.int16, device=words.device)[:, None]
    fields: torch.Tensor = words.view(torch.int16)[:, :, None] >> shifts & (1 << bits) - 1
    return fields.flatten(1)


def _words(data: torch.Tensor, count: int) -> torch.Tensor:
    words = data.clone(memory_format=torch.contiguous_format).view(-1).view(torch.int32)
    return words.view(len(data), -1, count).transpose(0, 1)
