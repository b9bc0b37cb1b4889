"""The weight format of a GPU."""

from collections.abc import Sequence

import torch

from engine.cuda.experts import LinearStack, stack_experts
from engine.cuda.quantised import TritonLinear
from engine.nn.linear import LinearLayer
from engine.nn.weight_format import WeightFormat
from engine.quant.matrix import QuantMatrix


class TritonFormat(WeightFormat):
    """Keeps quantised blocks quantised, and stacks each mixture's experts for one kernel."""

    def stack_experts(self, experts: Sequence[tuple[LinearLayer, LinearLayer]]) -> list[LinearStack]:
        return stack_experts(experts)

    def _blocks(self, parts: Sequence[QuantMatrix], bias: torch.Tensor | None) -> LinearLayer:
        return TritonLinear(parts, bias, self.device, self.dtype)
