"""The forward pass of every supported architecture, in torch, on any device."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from engine.model.attention import PagedAttention
from engine.model.batch import Span, wanted_rows
from engine.model.cache import KVCache
from engine.model.linear import PackedLinear
from engine.model.parallel import Shard
from engine.model.spec import ModelSpec
from engine.model.weights import Layer, Mlp, Weights


class Decoder:
    def __init__(self, spec: ModelSpec, weights: Weights, cache: KVCache, shard: Shard) -> None:
        self.spec, self.weights, self.cache, self.shard = spec, weights, cache, shard
        self.device = weights.embedding.device
        self._heads, self._kv_heads = spec.heads // shard.size, spec.kv_heads // shard.size
        self._frequencies = torch.tensor(spec.frequencies, device=self.device)
        # The CPU kernels compute in float32 whatever the weights are stored in.
        packed = all(isinstance(x, PackedLinear) for layer in weights.layers for x in layer.linears())
        self._dtype = (
            torch.float32 if packed and isinstance(weights.head, PackedLinear) else weights.embedding.dtype
        )

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> torch.Tensor:
        """Writes the spans' keys and values. Returns float32 [wanted rows, vocab]."""
        tokens = torch.tensor([token for span in spans for token in span.tokens], device=self.device)
        logits = self._logits(self.weights.embedding[tokens].to(self._dtype), spans)
        return self.shard.gather_columns(logits.float(), self.spec.vocab_size)

    def _logits(self, x: torch.Tensor, spans: Sequence[Span]) -> torch.Tensor:
        positions = torch.tensor([p for span in spans for p in span.positions()], device=self.device)
        angles = (positions[:, None] * self._frequencies)[:, None]  # [rows, 1, pairs]
        cos, sin = ((part * self.spec.rotary_scale).to(x.dtype) for part in (angles.cos(), angles.sin()))
        attention = PagedAttention(spans, self.cache, self.spec.windows)
        for index, layer in enumerate(self.weights.layers):
            qkv = layer.qkv(self._norm(x, layer.attention_norm)).unflatten(1, (-1, self.spec.head_dim))
            queries, keys, values = qkv.split([self._heads, self._kv_heads, self._kv_heads], dim=1)
            queries = _rotate(self._norm(queries, layer.query_norm), cos, sin)
            keys = _rotate(self._norm(keys, layer.key_norm), cos, sin)
            x = x + self._sum_ranks(layer.out(attention(index, queries, keys, values)))
            x = x + self._sum_ranks(self._feed_forward(layer, self._norm(x, layer.mlp_norm)))
        wanted = wanted_rows(spans)
        if not wanted:
            return x.new_empty(0, self.weights.head.outputs)
        return self.weights.head(self._norm(x[wanted], self.weights.norm))

    def _sum_ranks(self, partial: torch.Tensor) -> torch.Tensor:
        return self.shard.all_reduce(partial.contiguous())

    def _norm(self, x: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
        if weight is None:
            return x
        return F.rms_norm(x.float(), weight.shape, weight, self.spec.epsilon).to(x.dtype)

    def _feed_forward(self, layer: Layer, x: torch.Tensor) -> torch.Tensor:
        if layer.router is None or self.spec.experts is None:
            return _mlp(layer.mlps[0], x)
        shares, chosen = layer.router(x).float().softmax(-1).topk(self.spec.experts.per_token)
        if self.spec.experts.normalise:
            shares = shares / shares.sum(-1, keepdim=True)
        total = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == expert)
            share = shares[rows, ranks, None].to(x.dtype)
            total.index_add_(0, rows, _mlp(layer.mlps[expert], x[rows]) * share)
        return total


def _mlp(mlp: Mlp, x: torch.Tensor) -> torch.Tensor:
    gate, up = mlp.gate_up(x).chunk(2, dim=-1)
    return mlp.down(F.silu(gate) * up)


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    pairs = cos.shape[-1]
    a, b, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)
