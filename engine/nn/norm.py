"""RMSNorm and LayerNorm, computed in float32."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F


@dataclass(frozen=True, slots=True)
class Norm:
    weight: torch.Tensor | None
    epsilon: float
    bias: torch.Tensor | None = None  # only a layer norm has one

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self.bias is not None:
            return F.layer_norm(x.float(), x.shape[-1:], self.weight, self.bias, self.epsilon).to(x.dtype)
        return F.rms_norm(x.float(), x.shape[-1:], self.weight, self.epsilon).to(x.dtype)


def normed(x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    return norm(x) if norm else x
