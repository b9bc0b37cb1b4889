"""Attention over the paged cache with a tree mask, in portable torch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from engine.model.batch import Span, cache_slot
from engine.model.blocks import BLOCK_TOKENS, blocks_for
from engine.model.cache import KVCache
from engine.tree import ROOT, depths


def visible(span: Span, window: int) -> torch.Tensor:
    """[rows, slots]: which of the sequence's slots each new row attends to."""
    slots = torch.arange(span.end)
    mask = (slots <= slots[span.start :, None]) & (slots < span.trunk)
    rows, columns = [], []
    for slot in range(max(span.start, span.trunk), span.end):
        node = slot - span.trunk
        while node != ROOT:
            rows.append(slot - span.start)
            columns.append(span.trunk + node)
            node = span.parents[node]
    mask[rows, columns] = True
    if window:
        nodes = torch.tensor(depths(span.parents), dtype=torch.long) + span.trunk - 1
        positions = torch.cat([slots[: span.trunk], nodes])[: span.end]
        mask &= positions > positions[span.start :, None] - window
    return mask


class PagedAttention:
    """The attention of one pass. What all layers share is worked out once."""

    def __init__(self, spans: Sequence[Span], cache: KVCache, windows: Sequence[int]) -> None:
        device = cache.keys.device
        self._spans, self._cache, self._windows = spans, cache, windows
        new = [cache_slot(span.blocks, slot) for span in spans for slot in range(span.start, span.end)]
        slots = torch.tensor(new, device=device)
        self._block, self._offset = slots // BLOCK_TOKENS, slots % BLOCK_TOKENS
        self._tables = [torch.tensor(span.blocks[: blocks_for(span.end)], device=device) for span in spans]
        self._masks = {w: [visible(span, w).to(device) for span in spans] for w in set(windows)}

    def __call__(
        self, layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> torch.Tensor:
        """Takes [rows, heads, dim] each, and returns [rows, heads * dim]."""
        stored = self._cache.keys[layer], self._cache.values[layer]
        for paged, new in zip(stored, (keys, values), strict=True):
            paged[self._block, :, self._offset] = new.to(paged.dtype)
        outputs = []
        split = queries.split([len(span.tokens) for span in self._spans])
        for own, table, mask in zip(split, self._tables, self._masks[self._windows[layer]], strict=True):
            k, v = (  # [1, kv_heads, slots, dim]
                paged[table].transpose(0, 1).flatten(1, 2)[None, :, : mask.shape[1]].to(own.dtype)
                for paged in stored
            )
            attended = F.scaled_dot_product_attention(own.transpose(0, 1)[None], k, v, mask, enable_gqa=True)
            outputs.append(attended[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)
