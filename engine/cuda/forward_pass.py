"""Routes a forward pass's attention, experts, norms and activations to the Triton kernels."""

from dataclasses import dataclass

import torch

from engine.cuda import pointwise
from engine.cuda.attention import attend
from engine.cuda.batch_layout import AttentionMetadata, BatchLayout
from engine.cuda.experts import ExpertRouting
from engine.nn.forward_pass import ForwardPass
from engine.nn.layers.attention import AttentionLayer
from engine.nn.layers.experts import ExpertsLayer
from engine.nn.layers.mlp import MlpLayer
from engine.nn.norm import Norm


@dataclass(eq=False)
class TritonPass(ForwardPass):
    """The operations of one pass on a GPU. No operation mixes padding rows into real rows."""

    epsilon: float  # of the query and key norms
    layout: BatchLayout
    indices: AttentionMetadata

    def add_and_norm(
        self, residual: torch.Tensor, delta: torch.Tensor | None, norm: Norm | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if norm is None or norm.weight is None or norm.bias is not None:
            return super().add_and_norm(residual, delta, norm)
        return pointwise.add_and_norm(residual, delta, norm.weight, norm.epsilon)

    def activate(self, layer: MlpLayer, projected: torch.Tensor) -> torch.Tensor:
        if not layer.spec.gated or layer.spec.activation == "clamped":
            return super().activate(layer, projected)
        return pointwise.gate(projected, layer.spec.activation == "gelu_tanh")

    def attend(self, layer: AttentionLayer, projected: torch.Tensor) -> torch.Tensor:
        queries = pointwise.rotate_and_store(projected, layer, self.cache, self.epsilon, self.indices)
        return attend(queries, layer, self.cache, self.layout, self.indices)

    def fused_moe(
        self, layer: ExpertsLayer, x: torch.Tensor, shares: torch.Tensor, chosen: torch.Tensor
    ) -> torch.Tensor:
        choices, (up, down) = ExpertRouting(chosen, len(layer.experts)), layer.stacks
        results = choices.multiply(self.activate(layer.experts[0], choices.multiply(x, up)), down)
        return (shares[:, None] @ results.view(*shares.shape, -1))[:, 0]
