"""The decoder for training: the serving layers, with attention that keeps no KV cache.

Writes to the paged KV cache are in place and carry no gradients, so keys and values stay plain tensors here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from engine.cache.batch import Span
from engine.cache.block_table import blocks_for
from engine.cache.kv_cache import KVCache
from engine.device.parallel import Shard
from engine.model.spec import ModelSpec
from engine.nn.decoder import Decoder
from engine.nn.forward_pass import ForwardPass, attention, attention_mask
from engine.nn.weights import Weights


def tree_span(tokens: Sequence[int], parents: Sequence[int]) -> Span:
    """Returns a span that is only a tree, with no committed tokens before it."""
    return Span(tokens, range(blocks_for(len(tokens))), 0, 0, parents)


class CachelessDecoder(Decoder):
    """A decoder whose `run` is differentiable. It takes `tree_span`s that all have the same parents."""

    def __init__(self, spec: ModelSpec, weights: Weights, cache: KVCache, shard: Shard) -> None:
        super().__init__(spec, weights, cache, shard)
        self.dtype = torch.float32

    def _pass(self, spans: Sequence[Span], x: torch.Tensor, tokens: torch.Tensor | None) -> ForwardPass:
        return _CachelessPass(spans, self.cache, self.shard, x, tokens)


@dataclass(eq=False)
class _CachelessPass(ForwardPass):
    """Each token attends to itself and to its ancestors in its own span."""

    _stored: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict, init=False)

    def store(self, layer: int, keys: torch.Tensor, values: torch.Tensor | None) -> None:
        self._stored[layer] = keys, keys if values is None else values

    def read(
        self,
        layer: int,
        queries: torch.Tensor,
        scale: float,
        window: int = 0,
        sinks: torch.Tensor | None = None,
        causal: bool = False,
    ) -> torch.Tensor:
        if (window, causal) not in self._masks:
            self._masks[window, causal] = [attention_mask(self.spans[0], window).to(self.cache.device)]
        (mask,), count = self._masks[window, causal], len(self.spans)
        # The spans share one mask, so one call attends for all of them: [tokens, spans * heads, dim].
        q, k, v = (
            each.unflatten(0, (count, -1)).transpose(0, 1).flatten(1, 2)
            for each in (queries, *self._stored[layer])
        )
        sinks = None if sinks is None else sinks.repeat(count)
        attended = attention(q, k.transpose(0, 1)[None], v.transpose(0, 1)[None], mask, scale, sinks)
        return torch.unflatten(attended, 1, (count, -1)).transpose(0, 1).flatten(0, 1)
