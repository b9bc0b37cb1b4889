"""Attention over the paged cache with a tree mask, in portable torch."""

from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F

from engine.model.batch import Span, new_slots
from engine.model.blocks import BLOCK_TOKENS, blocks_for
from engine.model.cache import KVCache
from engine.model.memory import to_device
from engine.model.spec import ModelSpec
from engine.tree import ROOT, depths


def visible(span: Span, window: int) -> torch.Tensor:
    """[rows, slots]: which of the sequence's slots each new row attends to."""
    slots = torch.arange(span.end)
    mask = ((slots <= slots[span.start :, None]) | (not span.causal)) & (slots < span.trunk)
    rows, columns = [], []
    for slot in range(max(span.start, span.trunk), span.end):
        node = slot - span.trunk
        while node != ROOT:
            rows.append(slot - span.start)
            columns.append(span.trunk + node)
            node = span.parents[node]
    mask[rows, columns] = True
    if window:
        nodes = torch.tensor(depths(tuple(span.parents)), dtype=torch.long) + span.trunk - 1
        positions = torch.cat([slots[: span.trunk], nodes])[: span.end]
        mask &= positions > positions[span.start :, None] - window
    return mask


class PagedAttention:
    """The attention of one pass. What all layers share is worked out once."""

    def __init__(self, spans: Sequence[Span], cache: KVCache, spec: ModelSpec) -> None:
        self._spans, self._cache, self._spec = spans, cache, spec
        self._device = cache.keys.device
        slots = to_device(new_slots(spans), self._device)
        self._block, self._offset = slots // BLOCK_TOKENS, slots % BLOCK_TOKENS

    def store(self, layer: int, keys: torch.Tensor, values: torch.Tensor | None) -> None:
        """Takes [rows, heads, dim] each. Latent attention has no values of its own."""
        for paged, new in ((self._cache.keys, keys), (self._cache.values, values)):
            if new is not None:
                paged[layer][self._block, :, self._offset] = new.to(paged.dtype)

    def attend(self, layer: int, queries: torch.Tensor) -> torch.Tensor:
        """Takes and returns [rows, heads, dim]."""
        outputs, scale = [], self._spec.latent.scale if self._spec.latent else None
        split = queries.split([len(span.tokens) for span in self._spans])
        for own, table, mask in zip(split, self._tables, self._masks[self._spec.windows[layer]], strict=True):
            k, v = (  # [1, kv_heads, slots, dim]
                paged[layer][table].transpose(0, 1).flatten(1, 2)[None, :, : mask.shape[1]].to(own.dtype)
                for paged in (self._cache.keys, self._cache.values)
            )
            attended = F.scaled_dot_product_attention(
                own.transpose(0, 1)[None], k, v, mask, scale=scale, enable_gqa=True
            )
            outputs.append(attended[0].transpose(0, 1))
        return torch.cat(outputs)

    @cached_property
    def _tables(self) -> list[torch.Tensor]:
        return [to_device(span.blocks[: blocks_for(span.end)], self._device) for span in self._spans]

    @cached_property
    def _masks(self) -> dict[int, list[torch.Tensor]]:
        return {
            window: [to_device(visible(span, window), self._device, torch.bool) for span in self._spans]
            for window in set(self._spec.windows)
        }
