"""The context that layers get in a forward pass, with the operations that devices can override."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F

from engine.cache.batch import Span, new_slots
from engine.cache.block_table import BLOCK_TOKENS, blocks_for
from engine.cache.kv_cache import KVCache
from engine.cache.recurrent_plan import Chunk, RecurrentPlan
from engine.device.memory import to_device
from engine.device.parallel import Shard
from engine.model.kinds import Rotary
from engine.nn.linear import LinearLayer
from engine.nn.lora import LoraTable
from engine.nn.norm import Norm, normed
from engine.tree import ROOT, depths

# The outputs [sequences, heads, slots, value_dim], and the final state if the chunk `folds`.
DeltaRuleOutput = tuple[torch.Tensor, torch.Tensor | None]
Rotation = tuple[torch.Tensor, torch.Tensor]  # cosines and sines: [rows, 1, pairs]


def attention_mask(span: Span, window: int, causal: bool = False) -> torch.Tensor:
    """The attention mask [rows, slots]: which of the sequence's slots each new row attends to."""
    slots = torch.arange(span.end)
    mask = ((slots <= slots[span.start :, None]) | (not (causal or span.causal))) & (
        slots < span.committed_len
    )
    ancestors = np.eye(max(0, span.end - span.committed_len), dtype=bool)  # [nodes, nodes]
    for node, parent in enumerate(span.parents[: len(ancestors)]):
        if parent != ROOT:
            ancestors[node] |= ancestors[parent]
    new_nodes = torch.from_numpy(ancestors[max(0, span.start - span.committed_len) :])
    mask[len(mask) - len(new_nodes) :, span.committed_len :] = new_nodes
    if window:
        nodes = torch.tensor(depths(tuple(span.parents)), dtype=torch.long) + span.committed_len - 1
        positions = torch.cat([slots[: span.committed_len], nodes])[: span.end]
        mask &= positions > positions[span.start :, None] - window
    return mask


def rotate(x: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    cos, sin = rotation
    pairs = cos.shape[-1]
    a, b, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)


def attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor,
    scale: float,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Queries and the result are [rows, heads, dim]. Keys and values are [1, kv_heads, slots, dim]."""
    if sinks is not None:  # A sink is one more slot, whose key and value are 0.
        keys, values = F.pad(keys, (0, 0, 0, 1)), F.pad(values, (0, 0, 0, 1))
        mask = F.pad(torch.where(mask, 0.0, -math.inf), (0, 1)).repeat(len(sinks), 1, 1).to(queries.dtype)
        mask[..., -1] = sinks[:, None]
    attended = F.scaled_dot_product_attention(
        queries.transpose(0, 1)[None], keys, values, mask, scale=scale, enable_gqa=True
    )
    return attended[0].transpose(0, 1)


@functools.cache
def frequencies(rotary: Rotary, device: torch.device) -> torch.Tensor:
    return torch.tensor(rotary.frequencies, device=device)


@dataclass(eq=False)
class ForwardPass:
    """One forward pass in torch: its batch, cache, masks and rotary tables, each computed on first use.

    Layers call attention, MoE and the like through this object, so that subclasses can use kernels.
    """

    spans: Sequence[Span]
    cache: KVCache
    shard: Shard
    embedded: torch.Tensor
    tokens: torch.Tensor | None
    _rotations: dict[Rotary, Rotation] = field(default_factory=dict, init=False)
    _masks: dict[tuple[int, bool], list[torch.Tensor]] = field(default_factory=dict, init=False)

    def norm(self, x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
        return normed(x, norm)

    def add_and_norm(
        self, residual: torch.Tensor, delta: torch.Tensor | None, norm: Norm | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        residual = residual if delta is None else residual + delta
        return residual, normed(residual, norm)

    def project(self, layer: LinearLayer, x: torch.Tensor) -> torch.Tensor:
        """Applies a linear layer to all rows of the pass, each with its own LoRA adapter or with none."""
        y = layer(x)
        if layer.lora:
            self.add_lora(layer.lora, x, y)
        return y

    def project_in_float32(self, linear: LinearLayer, x: torch.Tensor) -> torch.Tensor:
        """Applies a small float32 layer, such as a router, to inputs of any dtype."""
        return linear(x.float())

    def add_lora(self, table: LoraTable, x: torch.Tensor, y: torch.Tensor) -> None:
        table.add(x, y, self._lora_slots)

    def times_sigmoid(self, x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        """`gate` has the shape of `x`, or one column."""
        return x * gate.sigmoid().to(x.dtype)

    # A layer calls these, which call the layer's own torch code. A subclass runs a kernel instead.

    def up_and_activate(self, layer: Any, x: torch.Tensor) -> torch.Tensor:
        return cast(torch.Tensor, layer.activate(self.project(layer.up, x)))

    def route(self, router: Any, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return cast(tuple[torch.Tensor, torch.Tensor], router.route(logits))

    def attend(self, layer: Any, projected: torch.Tensor) -> torch.Tensor:
        return cast(torch.Tensor, layer.attend(projected, self))

    def store_kv(self, layer: Any, projected: torch.Tensor) -> None:
        layer.store(projected, self)

    def convolve(self, layer: Any, x: torch.Tensor, changes: torch.Tensor, side: int) -> torch.Tensor:
        return cast(torch.Tensor, layer.convolve(x, changes, side))

    def attend_latent(
        self, layer: Any, queries: torch.Tensor, rotated: torch.Tensor, keys: torch.Tensor
    ) -> torch.Tensor:
        return cast(torch.Tensor, layer.attend(queries, rotated, keys, self))

    def attend_linear(self, layer: Any, projected: torch.Tensor) -> torch.Tensor:
        return cast(torch.Tensor, layer.attend(projected, self))

    def fused_moe(
        self, layer: Any, x: torch.Tensor, shares: torch.Tensor, chosen: torch.Tensor
    ) -> torch.Tensor:
        return cast(torch.Tensor, layer.fused_moe(x, shares, chosen, self))

    def gated_delta_rule(self, layer: Any, given: Any, chunk: Chunk) -> DeltaRuleOutput:
        return cast(DeltaRuleOutput, layer.gated_delta_rule(given, chunk))

    def sum_ranks(self, partial: torch.Tensor) -> torch.Tensor:
        return self.shard.all_reduce(partial.contiguous())

    def rotate(self, x: torch.Tensor, rotary: Rotary | None) -> torch.Tensor:
        if rotary is None:
            return x
        if rotary not in self._rotations:
            angles = (self._positions[:, None] * frequencies(rotary, self.cache.device))[:, None]
            cos, sin = ((each * rotary.scale).to(x.dtype) for each in (angles.cos(), angles.sin()))
            self._rotations[rotary] = cos, sin
        return rotate(x, self._rotations[rotary])

    def store(self, layer: int, keys: torch.Tensor, values: torch.Tensor | None) -> None:
        """Writes keys and values [rows, heads, dim] to a layer's KV cache. MLA passes no values."""
        (block, offset), pages = self._slots, self.cache.pages[layer]
        block = block if pages is None else pages[block]
        for paged, new in ((self.cache.keys[layer], keys), (self.cache.values[layer], values)):
            if new is not None:
                paged[block, :, offset] = new.to(paged.dtype)

    def read(
        self,
        layer: int,
        queries: torch.Tensor,
        scale: float,
        window: int = 0,
        sinks: torch.Tensor | None = None,
        causal: bool = False,
    ) -> torch.Tensor:
        """Computes paged attention over a layer's KV cache. Queries and the result are [rows, heads, dim]."""
        if (kind := (window, causal)) not in self._masks:
            self._masks[kind] = [
                to_device(attention_mask(s, *kind), self.cache.device, torch.bool) for s in self.spans
            ]
        outputs, split = [], queries.split([len(span.tokens) for span in self.spans])
        pages = self.cache.pages[layer]
        for own, span, table, mask in zip(split, self.spans, self._tables, self._masks[kind], strict=True):
            # Blocks before the window may have no pages.
            first = max(0, min(span.start, span.committed_len) - window) // BLOCK_TOKENS if window else 0
            table, mask = (
                table[first:] if pages is None else pages[table[first:]],
                mask[:, first * BLOCK_TOKENS :],
            )
            k, v = (  # [1, kv_heads, slots, dim]
                paged[layer][table].transpose(0, 1).flatten(1, 2)[None, :, : mask.shape[1]].to(own.dtype)
                for paged in (self.cache.keys, self.cache.values)
            )
            outputs.append(attention(own, k, v, mask, scale, sinks))
        return torch.cat(outputs)

    @functools.cached_property
    def recurrence(self) -> RecurrentPlan:
        assert self.cache.recurrent
        return RecurrentPlan(self.spans, self.cache.recurrent)

    @functools.cached_property
    def _positions(self) -> torch.Tensor:
        return to_device([p for span in self.spans for p in span.positions()], self.cache.device)

    @functools.cached_property
    def _slots(self) -> tuple[torch.Tensor, torch.Tensor]:
        slots = to_device(new_slots(self.spans), self.cache.device)
        return slots // BLOCK_TOKENS, slots % BLOCK_TOKENS

    @functools.cached_property
    def _lora_slots(self) -> torch.Tensor:
        assert self.cache.lora_slots
        return self.cache.lora_slots.on_device[self._slots[0]]

    @functools.cached_property
    def _tables(self) -> list[torch.Tensor]:
        return [to_device(span.blocks[: blocks_for(span.end)], self.cache.device) for span in self.spans]
