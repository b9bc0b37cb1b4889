"""Multi-head latent attention. The compressed vectors are on every rank, and the heads are split."""

from dataclasses import replace

import torch

from engine.model.kinds import LatentAttention
from engine.nn.forward_pass import ForwardPass
from engine.nn.layers.base import Location, SublayerOp
from engine.nn.weight_reader import WeightReader
from engine.nn.weight_slice import ALL

_EPSILON = 1e-6  # The latent norms use this, whatever the config says.


class LatentLayer(SublayerOp):
    """MLA in its absorbed form: queries are projected into the cached latent space, and outputs out of it."""

    def __init__(self, spec: LatentAttention, reader: WeightReader, at: Location) -> None:
        self.spec, self.index, prefix, shard = spec, at.index, at.prefix, reader.shard
        queries = spec.heads * (spec.plain_dim + spec.rotary_dim)
        self._query, first = None, (f"{prefix}.q_proj", queries, shard.part(queries))
        if spec.query_rank:
            self._query = reader.stacked([(f"{prefix}.q_b_proj", *first[1:])], spec.query_rank)
            norm = reader.norm(f"{prefix}.q_a_layernorm", spec.query_rank)
            self._query_norm = replace(norm, epsilon=_EPSILON)
            first = (f"{prefix}.q_a_proj", spec.query_rank, ALL)
        self._cached = spec.rank + spec.rotary_dim
        self._down = reader.stacked([first, (f"{prefix}.kv_a_proj_with_mqa", self._cached, ALL)], at.inputs)
        self._key_norm = replace(reader.norm(f"{prefix}.kv_a_layernorm", spec.rank), epsilon=_EPSILON)
        sizes = [spec.plain_dim, spec.value_dim]
        up = reader.checkpoint.read(f"{prefix}.kv_b_proj.weight", (spec.heads * sum(sizes), spec.rank))
        own = up.unflatten(0, (spec.heads, -1))[shard.part(spec.heads)]
        keys, values = own.split(sizes, 1)  # [heads, plain_dim, rank] and [heads, value_dim, rank]
        self.heads, by_head = len(own), reader.format.by_head
        self.into_latent, self.from_latent = by_head(keys.transpose(1, 2)), by_head(values)
        self._out = reader.by_input(f"{prefix}.o_proj", spec.heads * spec.value_dim)

    def __call__(self, x: torch.Tensor, batch: ForwardPass) -> torch.Tensor:
        spec = self.spec
        queries, keys = batch.project(self._down, x).tensor_split([-self._cached], dim=1)
        if self._query:
            queries = batch.project(self._query, batch.norm(queries, self._query_norm))
        queries, query_turns = queries.unflatten(1, (self.heads, -1)).tensor_split([spec.plain_dim], 2)
        compressed, key_turns = keys[:, None].tensor_split([spec.rank], dim=2)
        if spec.interleaved:
            query_turns, key_turns = (
                torch.cat([t[..., ::2], t[..., 1::2]], 2) for t in (query_turns, key_turns)
            )
        compressed = batch.norm(compressed[:, 0], self._key_norm)[:, None]
        keys = torch.cat([compressed, batch.rotate(key_turns, spec.rotary)], 2)
        attended = batch.attend_latent(
            self, self.into_latent(queries), batch.rotate(query_turns, spec.rotary), keys
        )
        return batch.sum_ranks(batch.project(self._out, self.from_latent(attended).flatten(1)))

    def attend(
        self, queries: torch.Tensor, rotated: torch.Tensor, keys: torch.Tensor, batch: ForwardPass
    ) -> torch.Tensor:
        """Stores the [rows, 1, rank + rotary_dim] keys, and attends from the queries' two parts."""
        batch.store(self.index, keys, None)
        return batch.read(self.index, torch.cat([queries, rotated], 2), self.spec.scale)[
            ..., : self.spec.rank
        ]
