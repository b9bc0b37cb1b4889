"""Gemma 4's per-layer embedding. It is small, so it is not split over the ranks."""

import torch
import torch.nn.functional as F

from engine.model.kinds import LayerEmbedding
from engine.nn.forward_pass import ForwardPass
from engine.nn.layers.base import Location, SublayerOp
from engine.nn.weight_reader import WeightReader


class EmbeddingLayer(SublayerOp):
    def __init__(self, spec: LayerEmbedding, reader: WeightReader, at: Location) -> None:
        width, own = at.inputs, slice(at.index * spec.width, (at.index + 1) * spec.width)
        total, tokens = reader.spec.layer_count * spec.width, slice(0, reader.spec.vocab_size)
        table = reader.checkpoint.read("model.embed_tokens_per_layer.weight", (None, total), tokens, own)
        self._table = table.mul_(table.new_tensor(spec.width**0.5)).to(reader.device)
        self._mix = reader.stacked([("model.per_layer_model_projection", total, own)], width)
        self._norm = reader.norm("model.per_layer_projection_norm", spec.width)
        self._gate = reader.linear(f"{at.prefix}_input_gate", spec.width, width)
        self._out = reader.linear(f"{at.prefix}_projection", width, spec.width)

    def __call__(self, x: torch.Tensor, batch: ForwardPass) -> torch.Tensor:
        assert batch.tokens is not None
        mixed = batch.norm(self._mix(batch.embedded) * x.shape[1] ** -0.5, self._norm)
        own = (mixed + self._table.index_select(0, batch.tokens).to(x.dtype)) * 0.5**0.5
        return self._out(F.gelu(self._gate(x), approximate="tanh") * own)
