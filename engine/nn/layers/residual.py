"""Builds each sublayer from its spec: the module for its kind, and the norms around that module."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from engine.model import kinds
from engine.nn.forward_pass import ForwardPass
from engine.nn.layers.attention import AttentionLayer
from engine.nn.layers.base import Location, SublayerOp
from engine.nn.layers.block_convolution import BlockConvolutionLayer
from engine.nn.layers.experts import ExpertsLayer
from engine.nn.layers.latent_attention import LatentLayer
from engine.nn.layers.linear_attention import LinearAttentionLayer
from engine.nn.layers.mlp import MlpLayer
from engine.nn.layers.per_layer_embedding import EmbeddingLayer
from engine.nn.linear import LinearLayer
from engine.nn.weight_reader import WeightReader


class ResidualBlock:
    """One sublayer with its weights. The decoder applies `norm` before the call, and `scale` after it."""

    def __init__(self, spec: kinds.SublayerSpec, reader: WeightReader, at: Location) -> None:
        self.inner = _LAYERS[type(spec.kind)](spec.kind, reader, at)
        self.norm = reader.norm(f"{at.layer}.{spec.norm}") if spec.norm else None
        self.post_norm = reader.norm(f"{at.layer}.{spec.post_norm}") if spec.post_norm else None
        self.scale = 1.0
        if spec.scale:
            self.scale = float(reader.checkpoint.read(f"{at.layer}.{spec.scale}", (1,), dtype=torch.float32))
        self.convolution = (
            BlockConvolutionLayer(spec.convolution, reader, at.layer) if spec.convolution else None
        )

    def __call__(self, x: torch.Tensor, batch: ForwardPass) -> torch.Tensor:
        """Returns the term to add to the residual stream. `x` has already been through `norm`."""
        if not (convolution := self.convolution):
            return batch.norm(self.inner(x, batch), self.post_norm)
        changes = convolution.projection(x)
        result = self.inner(batch.convolve(convolution, x, changes, 0), batch)
        return batch.norm(batch.convolve(convolution, result, changes, 1), self.post_norm)


class BranchesLayer(SublayerOp):
    def __init__(self, spec: kinds.Branches, reader: WeightReader, at: Location) -> None:
        self.branches = [
            ResidualBlock(each, reader, Location(at.layer, each.name, at.index, at.inputs))
            for each in spec.branches
        ]

    def __call__(self, x: torch.Tensor, batch: ForwardPass) -> torch.Tensor:
        first, *rest = (branch(batch.norm(x, branch.norm), batch) for branch in self.branches)
        return sum(rest, first)

    def linears(self) -> Iterable[LinearLayer]:
        return [linear for branch in self.branches for linear in branch.inner.linears()]


def operations(sublayers: Sequence[ResidualBlock]) -> Iterator[SublayerOp]:
    """Each sublayer's computation, with parallel branches and shared experts as computations of their own."""
    for op in (sublayer.inner for sublayer in sublayers):
        inner: Iterable[SublayerOp] = [op]
        if isinstance(op, BranchesLayer):
            inner = operations(op.branches)
        elif isinstance(op, ExpertsLayer) and op.shared:
            inner = [op, op.shared]
        yield from inner


_LAYERS: dict[type[kinds.LayerKind], Callable[[Any, WeightReader, Location], SublayerOp]] = {
    kinds.Attention: AttentionLayer,
    kinds.LatentAttention: LatentLayer,
    kinds.LinearAttention: LinearAttentionLayer,
    kinds.Mlp: MlpLayer.load,
    kinds.Experts: ExpertsLayer,
    kinds.LayerEmbedding: EmbeddingLayer,
    kinds.Branches: BranchesLayer,
}
