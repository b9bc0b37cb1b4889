"""Rounds plain weights to block types."""

import torch

from engine.model.quantised.matrix import Q8_0, Matrix, Quantised

_ROUNDED_AT_ONCE = 1 << 20  # numbers


def rounded(weight: torch.Tensor, quantization: str) -> Matrix:
    """A matrix whose rows are no whole number of blocks stays as it is."""
    if weight.shape[1] % Q8_0.size:
        return weight
    rows = max(1, _ROUNDED_AT_ONCE // weight.shape[1])
    return Quantised.of(Q8_0, torch.cat([_q8_0(part.float()).flatten(1) for part in weight.split(rows)]))


def _q8_0(weight: torch.Tensor) -> torch.Tensor:
    blocks = weight.unflatten(1, (-1, Q8_0.size))
    scales = (blocks.abs().amax(-1, keepdim=True) / 127).half()
    numbers = (blocks / scales.float().clamp_min(1e-20)).round_().clamp_(-127, 127).to(torch.int8)
    return torch.cat([scales.view(torch.uint8), numbers.view(torch.uint8)], -1)
