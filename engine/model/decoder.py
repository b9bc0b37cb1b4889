"""The forward pass of every supported architecture, in torch, on any device."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from engine.model.attention import PagedAttention
from engine.model.batch import Span, new_slots, wanted_rows
from engine.model.cache import KVCache
from engine.model.experts import feed_forward
from engine.model.linear import PackedLinear
from engine.model.memory import to_device, tokens_on_device
from engine.model.parallel import Shard
from engine.model.sampling import Sampler
from engine.model.spec import FINAL, ModelSpec
from engine.model.weights import Layer, Weights

Rotation = tuple[torch.Tensor, torch.Tensor]  # cosines and sines: [rows, 1, pairs]
_LATENT_EPSILON = 1e-6  # whatever the config says


@dataclass(frozen=True, slots=True)
class Result:
    logits: torch.Tensor  # [wanted rows, this rank's part of the vocabulary]
    stream: torch.Tensor  # [rows, width] before the last norm; without taps, right for wanted rows only
    tapped: Sequence[torch.Tensor] = ()  # [rows, width] on entering each tapped layer


class Decoder:
    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        cache: KVCache,
        shard: Shard,
        attention: type[PagedAttention] = PagedAttention,
    ) -> None:
        self.spec, self.weights, self.cache, self.shard = spec, weights, cache, shard
        self.device, self._attention = weights.embedding.device, attention
        self._heads, self._kv_heads = spec.heads // shard.size, spec.cached_heads(shard.size)
        self._frequencies = torch.tensor(spec.frequencies, device=self.device)
        self._taps = cache.taps
        self.sampler = Sampler(self.device)
        # The CPU kernels compute in float32 whatever the weights are stored in.
        packed = all(isinstance(x, PackedLinear) for layer in weights.layers for x in layer.linears())
        self.dtype = (
            torch.float32 if packed and isinstance(weights.head, PackedLinear) else weights.embedding.dtype
        )

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span], guessed: torch.Tensor | None = None) -> torch.Tensor:
        """Writes the spans' keys, values and tapped states. Returns float32 [wanted rows, vocab]."""
        result = self.run(self.embed(spans, guessed), spans)
        if self.cache.states:
            ends = [result.stream] * (self.spec.layer_count in self._taps)
            ends += [self.norm(result.stream, self.weights.norm)] if FINAL in self._taps else []
            self.cache.states.write(to_device(new_slots(spans), self.device), [*result.tapped, *ends])
        return self.shard.gather_columns(result.logits.float(), self.spec.vocab_size)

    def embed(self, spans: Sequence[Span], guessed: torch.Tensor | None = None) -> torch.Tensor:
        tokens = tokens_on_device([token for span in spans for token in span.tokens], self.device, guessed)
        return self.weights.embedding.index_select(0, tokens).to(self.dtype)

    def run(self, x: torch.Tensor, spans: Sequence[Span], first: torch.Tensor | None = None) -> Result:
        """The layers, which may overwrite `x`. `first` replaces the first attention's input."""
        rotation = self._rotation(spans, x.dtype)
        attention, tapped = self._attention(spans, self.cache, self.spec), []
        for index, layer in enumerate(self.weights.layers):
            tapped += [x] * (index in self._taps)
            normed = first if first is not None and index == 0 else self.norm(x, layer.attention_norm)
            attend = self._attend_to_latents if layer.expansion else self._attend
            x = x + self._sum_ranks(layer.out(attend(index, normed, rotation, attention).flatten(1)))
            x = x + self._sum_ranks(feed_forward(layer, self.spec.experts, self.norm(x, layer.mlp_norm)))
        return Result(self._head(x, spans), x, tapped)

    def remember(self, x: torch.Tensor, spans: Sequence[Span]) -> None:
        """Writes the keys and values that every layer would have if `x` were its attention's input."""
        rotation, attention = self._rotation(spans, x.dtype), self._attention(spans, self.cache, self.spec)
        for index, layer in enumerate(self.weights.layers):
            attention.store(index, *self._project(layer, x, rotation)[1:])

    def norm(
        self, x: torch.Tensor, weight: torch.Tensor | None, epsilon: float | None = None
    ) -> torch.Tensor:
        if weight is None:
            return x
        return F.rms_norm(x.float(), weight.shape, weight, epsilon or self.spec.epsilon).to(x.dtype)

    def _head(self, x: torch.Tensor, spans: Sequence[Span]) -> torch.Tensor:
        wanted = wanted_rows(spans)
        if not wanted:
            return x.new_empty(0, self.weights.head.outputs)
        rows = x if len(wanted) == len(x) else x[to_device(wanted, self.device)]
        return self.weights.head(self.norm(rows, self.weights.norm))

    def _rotation(self, spans: Sequence[Span], dtype: torch.dtype) -> Rotation:
        positions = to_device([p for span in spans for p in span.positions()], self.device)
        angles, scale = (positions[:, None] * self._frequencies)[:, None], self.spec.rotary_scale
        return (angles.cos() * scale).to(dtype), (angles.sin() * scale).to(dtype)

    def _project(self, layer: Layer, x: torch.Tensor, rotation: Rotation) -> list[torch.Tensor]:
        """Queries, keys and values: [rows, heads, dim] each."""
        qkv = layer.qkv(x).unflatten(1, (-1, self.spec.head_dim))
        queries, keys, values = qkv.split([self._heads, self._kv_heads, self._kv_heads], dim=1)
        queries = rotate(self.norm(queries, layer.query_norm), rotation)
        return [queries, rotate(self.norm(keys, layer.key_norm), rotation), values]

    def _attend(
        self, index: int, x: torch.Tensor, rotation: Rotation, attention: PagedAttention
    ) -> torch.Tensor:
        queries, keys, values = self._project(self.weights.layers[index], x, rotation)
        attention.store(index, keys, values)
        return attention.attend(index, queries)

    def _attend_to_latents(
        self, index: int, x: torch.Tensor, rotation: Rotation, attention: PagedAttention
    ) -> torch.Tensor:
        """Only the compressed vector is cached: queries are taken into its space, and results out of it."""
        layer, latent = self.weights.layers[index], self.spec.latent
        assert latent and layer.expansion
        expansion = layer.expansion
        queries, keys = layer.qkv(x).tensor_split([-self.spec.head_dim], dim=1)
        if expansion.query:
            queries = expansion.query(self.norm(queries, layer.query_norm, _LATENT_EPSILON))
        queries, query_turns = queries.unflatten(1, (self._heads, -1)).tensor_split([latent.plain_dim], dim=2)
        compressed, key_turns = keys[:, None].tensor_split([latent.rank], dim=2)
        if latent.interleaved:
            query_turns, key_turns = (
                torch.cat([t[..., ::2], t[..., 1::2]], 2) for t in (query_turns, key_turns)
            )
        compressed = self.norm(compressed, layer.key_norm, _LATENT_EPSILON)
        attention.store(index, torch.cat([compressed, rotate(key_turns, rotation)], 2), None)
        queries = torch.einsum("rhp,hpc->rhc", queries, expansion.keys.to(x.dtype))
        attended = attention.attend(index, torch.cat([queries, rotate(query_turns, rotation)], 2))
        return torch.einsum("rhc,hvc->rhv", attended[..., : latent.rank], expansion.values.to(x.dtype))

    def _sum_ranks(self, partial: torch.Tensor) -> torch.Tensor:
        return self.shard.all_reduce(partial.contiguous())


def rotate(x: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    cos, sin = rotation
    pairs = cos.shape[-1]
    a, b, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)
