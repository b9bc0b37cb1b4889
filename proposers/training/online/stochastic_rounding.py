"""Stochastic rounding of trained float32 weights to the format in which they are served.

A weight starts on a value that the format can represent, and training moves most weights by less than half
the gap to the next value. Rounding to nearest would undo those updates. Stochastic rounding keeps their mean.
"""

import torch

from engine.quant.matrix import Q8_0

_INT8_STEPS = 127


def round_to_dtype(weights: torch.Tensor, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    near = weights.to(dtype)
    if dtype == weights.dtype:
        return near
    error = weights - near
    far = near.nextafter(near.new_full((), torch.inf).copysign(error.to(dtype)))
    draws = torch.rand(weights.shape, generator=generator)
    return far.where(draws * (far - near).abs() < error.abs(), near)


def round_to_int8_grid(matrix: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Returns float weights that lie on the Q8_0 grid, so that quantising them later changes nothing."""
    if matrix.dim() != 2 or matrix.shape[1] % Q8_0.size:
        return matrix
    blocks = matrix.unflatten(1, (-1, Q8_0.size))
    step = (blocks.abs().amax(2, keepdim=True) / _INT8_STEPS).clamp_min(torch.finfo(matrix.dtype).tiny)
    steps: torch.Tensor = (blocks / step + torch.rand(blocks.shape, generator=generator)).floor()
    return torch.flatten(steps.clamp(-_INT8_STEPS, _INT8_STEPS) * step, 1)
