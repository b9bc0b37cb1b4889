"""The weight format of a GPU."""

from collections.abc import Sequence
from typing import cast

import torch

from engine.cuda.choices import KernelChoices
from engine.cuda.matmul.experts import LinearStack
from engine.cuda.matmul.headwise import TritonHeadwise
from engine.cuda.matmul.linear import TritonLinear
from engine.cuda.matmul.section import Section
from engine.errors import ConfigError
from engine.nn.linear import LinearLayer
from engine.nn.weight_format import WeightFormat
from engine.quant.matrix import QuantMatrix


class TritonFormat(WeightFormat):
    """Gives every layer our own matmul, keeps blocks quantised, and stacks each mixture's experts."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        quantization: str | None = None,
        fp8_activations: str = "",
    ) -> None:
        """With `fp8_activations`, layers with FP8 weights quantise their inputs by "token" or by "group"."""
        super().__init__(device, dtype, quantization)
        self.choices, self._fp8_activations = KernelChoices(), fp8_activations

    def stack_experts(self, experts: Sequence[tuple[LinearLayer, LinearLayer]]) -> list[LinearStack]:
        """Returns one stack of the experts' up projections, and one of their down projections."""
        if any(len(up.parts) > 1 for up, _ in experts):
            raise ConfigError(
                "On a GPU, an expert's gate and up projections must be quantised in the same way."
            )
        return [LinearStack(cast(Sequence[TritonLinear], alike)) for alike in zip(*experts, strict=True)]

    def exact(self, weight: torch.Tensor, bias: torch.Tensor | None) -> LinearLayer:
        return self._plain(weight, bias)

    def by_head(self, weights: torch.Tensor) -> TritonHeadwise:
        return TritonHeadwise(weights.contiguous().to(self.device), self.choices)

    def _blocks(self, parts: Sequence[QuantMatrix], bias: torch.Tensor | None) -> LinearLayer:
        sections = Section.quantised(parts, self.device, self._fp8_activations)
        return TritonLinear(sections, bias, self.dtype, self.choices)

    def _plain(self, weight: torch.Tensor, bias: torch.Tensor | None) -> LinearLayer:
        return TritonLinear([Section.plain(weight.to(self.device))], bias, weight.dtype, self.choices)
