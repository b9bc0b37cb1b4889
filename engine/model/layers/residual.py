"""Builds each sublayer from its spec: the module for its kind, and the norms around that module."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from engine.model import kinds
from engine.model.layers.attention import AttentionLayer
from engine.model.layers.base import Inner, Location
from engine.model.layers.embedding import EmbeddingLayer
from engine.model.layers.experts import ExpertsLayer
from engine.model.layers.latent import LatentLayer
from engine.model.layers.linear_attention import LinearAttentionLayer
from engine.model.layers.mlp import MlpLayer
from engine.model.layers.norm import normed
from engine.model.linear import Linear
from engine.model.operations import Pass
from engine.model.reading import WeightReader


class Residual:
    """One sublayer with its weights. The decoder applies `norm` before the call, and `scale` after it."""

    def __init__(self, spec: kinds.Sublayer, reader: WeightReader, at: Location) -> None:
        self.inner = _LAYERS[type(spec.kind)](spec.kind, reader, at)
        self.norm = reader.norm(f"{at.layer}.{spec.norm}") if spec.norm else None
        self.post_norm = reader.norm(f"{at.layer}.{spec.post_norm}") if spec.post_norm else None
        self.scale = float(reader.exact(f"{at.layer}.{spec.scale}", (1,))) if spec.scale else 1.0

    def __call__(self, x: torch.Tensor, batch: Pass) -> torch.Tensor:
        """Returns the term to add to the residual stream. `x` has already been through `norm`."""
        return normed(self.inner(x, batch), self.post_norm)


class BranchesLayer(Inner):
    def __init__(self, spec: kinds.Branches, reader: WeightReader, at: Location) -> None:
        self._branches = [
            Residual(each, reader, Location(at.layer, each.name, at.index, at.inputs))
            for each in spec.branches
        ]
        self.replayable = all(branch.inner.replayable for branch in self._branches)

    def __call__(self, x: torch.Tensor, batch: Pass) -> torch.Tensor:
        first, *rest = (branch(normed(x, branch.norm), batch) for branch in self._branches)
        return sum(rest, first)

    def linears(self) -> Iterable[Linear]:
        return [linear for branch in self._branches for linear in branch.inner.linears()]


_LAYERS: dict[type[kinds.Kind], Callable[[Any, WeightReader, Location], Inner]] = {
    kinds.Attention: AttentionLayer,
    kinds.LatentAttention: LatentLayer,
    kinds.LinearAttention: LinearAttentionLayer,
    kinds.Mlp: MlpLayer.load,
    kinds.Experts: ExpertsLayer,
    kinds.LayerEmbedding: EmbeddingLayer,
    kinds.Branches: BranchesLayer,
}
