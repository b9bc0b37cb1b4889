"""DFlash 2's short convolutions over the rows of a block, before and after a sublayer."""

import torch
import torch.nn.functional as F

from engine.model.kinds import BlockConvolution
from engine.nn.weight_reader import WeightReader


class BlockConvolutionLayer:
    """Each row changes the two kernels for itself, by one number for each tap and group of channels."""

    def __init__(self, spec: BlockConvolution, reader: WeightReader, layer: str) -> None:
        width, prefix = reader.spec.width, f"{layer}.{spec.name}"
        self.spec, self.kernels = spec, reader.exact(f"{prefix}.base_kernel", (2, spec.taps, width))
        self.projection = reader.linear(
            f"{prefix}.kernel_projection", 2 * spec.taps * width // spec.group, width
        )

    def convolve(self, x: torch.Tensor, changes: torch.Tensor, side: int) -> torch.Tensor:
        """`changes` is the projection of the sublayer's input. Side 0 is before the sublayer, and 1 after."""
        spec, total = self.spec, torch.zeros_like(x, dtype=torch.float32)
        own = changes.unflatten(1, (2, spec.taps, -1))[:, side].repeat_interleave(spec.group, 2)
        place = torch.arange(len(x), device=x.device)[:, None] % spec.block_size
        for tap in range(spec.taps):
            earlier = F.pad(x, (0, 0, tap, 0))[: len(x)].where(place >= tap, 0)
            total += (self.kernels[side, tap] + own[:, tap]) * earlier
        return total.to(x.dtype)
