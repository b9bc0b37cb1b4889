"""Quantises plain weights to GGUF's block types, on the device that holds the weights.

A group is the weights that share a scale. Tensors here are [group size, groups], so that summing within
every group adds whole vectors.
"""

import torch
from torch import Tensor

from engine.quant.matrix import Q4_0, Q4_K, Q5_K, Q6_K, Q8_0, BlockType, Matrix, QuantMatrix

_ON_CPU, _ON_GPU = 1 << 18, 1 << 24  # elements quantised at once; a CPU keeps that many in its cache
_TINY = 1e-30
# The searches try grids that are this many steps finer than the one that just spans a group.
_OFFSET_TRIALS = (-0.6, -0.2, 0.2, 0.6, 1.0, 1.4)
_CENTRED_TRIALS = {8: (-1.0, -0.5, 0.0, 0.5), 32: (-4.0, -3.0, -2.0, -1.5, -1.0, -0.5, 0.0)}  # by `half`


def block_type(inputs: int, quantization: str, sensitive: bool = False) -> BlockType | None:
    """None if `inputs` is not a multiple of a block's size. A sensitive matrix keeps at least six bits."""
    choices = (Q8_0,) if quantization == "int8" else (Q6_K, Q8_0) if sensitive else (Q4_K, Q4_0)
    return next((each for each in choices if inputs % each.size == 0), None)


def quantize(weight: Tensor, quantization: str, sensitive: bool = False) -> Matrix:
    """Returns `weight` unchanged if its row length is not a multiple of a block's size."""
    type = block_type(weight.shape[1], quantization, sensitive)
    return weight if type is None else quantize_to(weight, type)


def quantize_to(weight: Tensor, type: BlockType) -> QuantMatrix:
    outputs, inputs = weight.shape
    data = torch.empty(outputs, inputs // type.size, type.nbytes, dtype=torch.uint8, device=weight.device)
    rows = max(1, (_ON_CPU if weight.is_cpu else _ON_GPU) // inputs)
    for start in range(0, outputs, rows):
        source, result = weight.detach()[start : start + rows], data[start : start + rows]
        fields = _ENCODERS[type](source.reshape(-1, type.size))
        torch.cat([field.view(torch.uint8) for field in fields], 1, out=result.view(-1, type.nbytes))
    return QuantMatrix(type, data, inputs)


def _q8_0(blocks: Tensor) -> list[Tensor]:
    blocks = blocks.float()
    scales = (blocks.abs().amax(1, keepdim=True) / 127).half()
    return [scales, (blocks * _inverse(scales.float())).round_().clamp_(-127, 127).to(torch.int8)]


def _q4_0(blocks: Tensor) -> list[Tensor]:
    x = _groups(blocks, 32)
    scales = _centred_scales(x, 8).half()
    levels = _by_block(_centred_levels(x, _inverse(scales.float()), 8).add_(8), blocks)
    return [scales[:, None], _packed(levels, 4, run=16)]


def _q6_k(blocks: Tensor) -> list[Tensor]:
    x = _groups(blocks, 16)
    scales = _centred_scales(x, 32).view(-1, 16)
    unit = (_extreme(scales.T) / -128).half()[:, None]
    multiples = (scales * _inverse(unit.float())).round_().clamp_(-128, 127)
    levels = _by_block(_centred_levels(x, _inverse(multiples * unit).flatten(), 32).add_(32), blocks)
    return [_packed(levels & 15, 4, run=64), _packed(levels >> 4, 2, run=32), multiples.to(torch.int8), unit]


def _q4_k(blocks: Tensor) -> list[Tensor]:
    header, levels = _with_offsets(blocks, 15)
    return [*header, _packed(levels, 4, run=32)]


def _q5_k(blocks: Tensor) -> list[Tensor]:
    header, levels = _with_offsets(blocks, 31)
    return [*header, _packed(levels >> 4, 1, run=32), _packed(levels & 15, 4, run=32)]


# Each encoder maps weights [blocks, size] to the fields of the blocks, in stored order.
_ENCODERS = {Q8_0: _q8_0, Q4_0: _q4_0, Q4_K: _q4_k, Q5_K: _q5_k, Q6_K: _q6_k}


def _centred_scales(x: Tensor, half: int) -> Tensor:
    """Fits scales for `weight = scale * level`, with levels from `-half` to `half - 1`, by least squares."""
    inverse, dots, squares = _inverse(_extreme(x)), [], []
    for finer in _CENTRED_TRIALS[half]:
        levels = _centred_levels(x, inverse * -(half + finer), half)
        dots.append((levels * x).sum(0))
        squares.append(levels.square_().sum(0))
    dot = torch.stack(dots)
    scales = dot / torch.stack(squares).clamp_min_(1)
    return scales.gather(0, (scales * dot).max(0, keepdim=True).indices)[0]


def _centred_levels(x: Tensor, inverse: Tensor, half: int) -> Tensor:
    return (x * inverse).round_().clamp_(-half, half - 1)


def _with_offsets(blocks: Tensor, top: int) -> tuple[list[Tensor], Tensor]:
    """Encodes `weight = scale * level - offset`. Scales and offsets are six-bit multiples of two units."""
    x = _groups(blocks, 32)
    wanted = torch.stack(_scales_and_offsets(x, top)).view(2, -1, 8)
    units = (wanted.amax(2, keepdim=True) / 63).half()
    multiples = (wanted * _inverse(units.float())).round_().clamp_(0, 63)
    scales, offsets = (multiples * units).flatten(1)
    levels = (x + offsets).mul_(_inverse(scales)).round_().clamp_(0, top)
    first, last = multiples.to(torch.uint8).split(4, 2)  # the last four groups' bits fill the gaps
    sixes = [*(first | last >> 4 << 6), last[0] & 15 | last[1] << 4]
    return [*units, *sixes], _by_block(levels, blocks)


def _scales_and_offsets(x: Tensor, top: int) -> tuple[Tensor, Tensor]:
    low, mean = x.amin(0).clamp_max_(0), x.mean(0)
    high = x.amax(0)
    spanned, centred = (x - (low + high) / 2).mul_(_inverse(high - low)), x - mean
    sums = []
    for finer in _OFFSET_TRIALS:
        for shift in (-0.25, 0.25):
            levels = (spanned * (top + finer)).add_(top / 2 + shift).round_().clamp_(0, top)
            sums.append(torch.stack([levels.sum(0), (levels * centred).sum(0), levels.square_().sum(0)]))
    total, dot, square = torch.stack(sums, 1)  # each [trials, groups]
    scales = dot / (square - total * total / len(x)).clamp_min_(0.5)  # 0 if the levels are equal
    best = (scales * dot).max(0, keepdim=True).indices
    scale = scales.gather(0, best)[0]
    offset = scale * total.gather(0, best)[0] / len(x) - mean
    # An offset cannot be negative, so a group of positive weights gets a grid that starts at zero.
    return torch.where(offset < 0, high / top, scale), offset.clamp_min(0)


def _groups(blocks: Tensor, size: int) -> Tensor:
    return blocks.reshape(-1, size).T.contiguous().float()


def _by_block(levels: Tensor, blocks: Tensor) -> Tensor:
    return levels.to(torch.int32).to(torch.uint8).T.reshape(blocks.shape)


def _extreme(x: Tensor) -> Tensor:
    """Each column's number that is furthest from zero."""
    low, high = x.amin(0), x.amax(0)
    return torch.where(high > -low, high, low)


def _inverse(x: Tensor) -> Tensor:
    return torch.where(x.abs() > _TINY, x.reciprocal(), 0)


def _packed(levels: Tensor, bits: int, run: int) -> Tensor:
    """Successive runs of levels share `run` bytes, from the low bits up."""
    first, *rest = levels.unflatten(1, (-1, 8 // bits, run)).unbind(2)
    for index, each in enumerate(rest, 1):
        first = first | each << bits * index
    packed: Tensor = first.flatten(1)
    return packed
