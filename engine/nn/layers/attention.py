"""The attention sublayer, over the whole context or a sliding window."""

import torch

from engine.model.kinds import Attention
from engine.nn.forward_pass import ForwardPass
from engine.nn.layers.base import Location, SublayerOp
from engine.nn.norm import Norm, normed
from engine.nn.weight_reader import Rows, WeightReader


class AttentionLayer(SublayerOp):
    """Grouped-query attention. `qkv` outputs the queries, then any keys and values, then any gates."""

    def __init__(self, spec: Attention, reader: WeightReader, at: Location) -> None:
        shard, dim, prefix = reader.shard, spec.head_dim, at.prefix
        self.spec, self.stores = spec, spec.source is None
        self.index = at.index if spec.source is None else spec.source  # the layer whose KV cache is read
        self.heads, self.kv_heads = spec.heads // shard.size, spec.own_kv_heads(shard.size)
        self.qkv = reader.stacked(self._rows(reader, prefix), at.inputs)
        self.out = reader.by_input(f"{prefix}.o_proj", spec.heads * dim)
        self.query_norm = reader.norm(f"{prefix}.q_norm", dim) if spec.query_key_norm else None
        self.key_norm = reader.norm(f"{prefix}.k_norm", dim) if spec.query_key_norm and self.stores else None
        self.value_norm = Norm(None, reader.spec.norms.epsilon) if spec.value_norm else None
        own = shard.part(spec.heads)
        self.sinks = reader.exact(f"{prefix}.sinks", (spec.heads,), own) if spec.sinks else None

    def _rows(self, reader: WeightReader, prefix: str) -> list[Rows]:
        spec, shard, dim = self.spec, reader.shard, self.spec.head_dim
        names = ("k_proj", "k_proj" if spec.keys_as_values else "v_proj") if self.stores else ()
        cached = [(f"{prefix}.{n}", spec.kv_heads * dim, shard.heads(spec.kv_heads, dim)) for n in names]
        if not spec.gated:
            queries = (f"{prefix}.q_proj", spec.heads * dim, shard.heads(spec.heads, dim))
            return reader.unfused(f"{prefix}.qkv_proj", [queries, *cached])
        own = shard.heads(spec.heads, 2 * dim)
        halves = [
            (f"{prefix}.q_proj", 2 * spec.heads * dim, slice(start, start + dim))
            for start in range(own.start, own.stop, dim)
        ]
        return [*halves[::2], *cached, *halves[1::2]]

    def __call__(self, x: torch.Tensor, batch: ForwardPass) -> torch.Tensor:
        projected = batch.project(self.qkv, x)
        attended = batch.attend(self, projected).flatten(1)
        if self.spec.gated:
            attended = batch.times_sigmoid(attended, projected[:, -attended.shape[1] :])
        return batch.sum_ranks(batch.project(self.out, attended))

    def store(self, projected: torch.Tensor, batch: ForwardPass) -> None:
        keys, values = self._by_head(projected)[:, self.heads :].split(self.kv_heads, dim=1)[:2]
        keys = batch.rotate(normed(keys, self.key_norm), self.spec.rotary)
        batch.store(self.index, keys, normed(values, self.value_norm))

    def attend(self, projected: torch.Tensor, batch: ForwardPass) -> torch.Tensor:
        """Stores the new keys and values, if this layer has its own, and returns [rows, heads, dim]."""
        if self.stores:
            self.store(projected, batch)
        spec, queries = self.spec, self._by_head(projected)[:, : self.heads]
        queries = batch.rotate(normed(queries, self.query_norm), spec.rotary)
        return batch.read(self.index, queries, spec.scale, spec.window, self.sinks, spec.always_causal)

    def _by_head(self, projected: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(projected, 1, (-1, self.spec.head_dim))


class KeyValueWriter(AttentionLayer):
    """Only the part of another model's attention that fills the KV cache of the layer `index`."""

    def __init__(self, spec: Attention, reader: WeightReader, prefix: str, index: int) -> None:
        self.spec, self.stores, self.index, self.heads, self.kv_heads = spec, True, index, 0, spec.kv_heads
        self.qkv = reader.stacked(self._rows(reader, prefix)[1:], reader.spec.width)
        self.key_norm = reader.norm(f"{prefix}.k_norm", spec.head_dim) if spec.query_key_norm else None
        self.query_norm = self.key_norm  # The GPU's kernel normalises either both or neither.
        self.value_norm = Norm(None, reader.spec.norms.epsilon) if spec.value_norm else None
