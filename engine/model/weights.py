"""One rank's shard of a decoder's weights.

Query, key, value, gate and up projections and the head are split by output, and the projections
that follow them by input. Every expert is split in the same way.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from engine.errors import ConfigError
from engine.model.checkpoint import Tensors
from engine.model.linear import Linear, MakeLinear
from engine.model.parallel import Shard
from engine.model.spec import Experts, Latent, ModelSpec

_ALL = slice(None)
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True, slots=True)
class Mlp:
    gate_up: Linear
    down: Linear


@dataclass(frozen=True, slots=True)
class Routing:
    gate: torch.Tensor  # [experts, width], float32
    bias: torch.Tensor | None  # sways which experts are chosen, but not their shares
    shared: Mlp | None


@dataclass(frozen=True, slots=True)
class Expansion:
    """What latent attention needs to get from its compressed vectors to heads."""

    query: Linear | None  # None where queries are not compressed
    keys: torch.Tensor  # [heads, plain_dim, rank]
    values: torch.Tensor  # [heads, value_dim, rank]


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: torch.Tensor
    qkv: Linear
    query_norm: torch.Tensor | None
    key_norm: torch.Tensor | None
    expansion: Expansion | None
    out: Linear
    mlp_norm: torch.Tensor
    routing: Routing | None
    mlps: list[Mlp]  # one, or with routing one for each expert

    def linears(self) -> Iterator[Linear]:
        yield from (self.qkv, self.out)
        yield from [self.expansion.query] if self.expansion and self.expansion.query else []
        for mlp in [*self.mlps, *([self.routing.shared] if self.routing and self.routing.shared else [])]:
            yield from (mlp.gate_up, mlp.down)


@dataclass(frozen=True, slots=True)
class Weights:
    embedding: torch.Tensor
    layers: list[Layer]
    norm: torch.Tensor
    head: Linear

    @property
    def layer_bytes(self) -> int:
        return sum(linear.nbytes for layer in self.layers for linear in layer.linears())


@dataclass(frozen=True, slots=True)
class WeightLoader:
    spec: ModelSpec
    checkpoint: Tensors
    shard: Shard
    device: torch.device
    make_linear: MakeLinear

    def load(self) -> Weights:
        spec = self.spec
        return Weights(
            embedding=self.embedding(),
            layers=[
                self.layer(f"model.layers.{index}", bool(spec.experts and index in spec.experts.layers))
                for index in range(spec.layer_count)
            ],
            norm=self.norm("model.norm"),
            head=self.make_linear(self.head_rows(), None),
        )

    def embedding(self, key: str = _EMBEDDING) -> torch.Tensor:
        return self._by_token(key, slice(0, self.spec.vocab_size)).to(self.device)

    def head_rows(self, key: str = _HEAD) -> torch.Tensor:
        tied = key == _HEAD and self.spec.tied_head and key not in self.checkpoint
        return self._by_token(_EMBEDDING if tied else key, self.shard.part(self.spec.vocab_size))

    def norm(self, name: str, width: int | None = None) -> torch.Tensor:
        weight = self.checkpoint.read(f"{name}.weight", (width or self.spec.width,))
        return weight.to(self.device, torch.float32)

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        """A layer that is not split over the ranks."""
        return self._stacked([(name, outputs, _ALL)], inputs)

    def layer(self, prefix: str, sparse: bool = False, inputs: int | None = None) -> Layer:
        """`inputs` is the width of the attention's input, if that is not the model's."""
        spec, attention, mlp = self.spec, f"{prefix}.self_attn", f"{prefix}.mlp"
        expansion = query_norm = key_norm = None
        if latent := spec.latent:
            qkv, expansion = self._latent(attention, latent)
            query_norm = (
                self.norm(f"{attention}.q_a_layernorm", latent.query_rank) if expansion.query else None
            )
            key_norm = self.norm(f"{attention}.kv_a_layernorm", latent.rank)
        else:
            queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
            sizes = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
            qkv = self._by_output(attention, "qkv_proj", sizes, inputs)
            if spec.query_key_norm:
                query_norm, key_norm = (self.norm(f"{attention}.{x}_norm", spec.head_dim) for x in "qk")
        out = self._by_input(
            f"{attention}.o_proj", spec.heads * (latent.value_dim if latent else spec.head_dim)
        )
        if sparse and spec.experts:
            routing = self._routing(mlp, spec.experts)
            mlps = [self._expert(f"{mlp}.experts", e, spec.experts) for e in range(spec.experts.count)]
        else:
            routing, mlps = None, [self._mlp(mlp, spec.mlp_width)]
        return Layer(
            attention_norm=self.norm(f"{prefix}.input_layernorm"),
            qkv=qkv,
            query_norm=query_norm,
            key_norm=key_norm,
            expansion=expansion,
            out=out,
            mlp_norm=self.norm(f"{prefix}.post_attention_layernorm"),
            routing=routing,
            mlps=mlps,
        )

    def _by_token(self, key: str, rows: slice) -> torch.Tensor:
        part = self.checkpoint.read(key, (None, self.spec.width), rows)
        if len(part) < rows.stop - rows.start:
            raise ConfigError(
                f"In {self.spec.name!r}, {key} is too short for the vocabulary of {self.spec.vocab_size}."
            )
        return part

    def _latent(self, prefix: str, latent: Latent) -> tuple[Linear, Expansion]:
        """The compressed vectors are on every rank, and the heads are split."""
        heads, own = self.spec.heads, self.shard.part(self.spec.heads)
        queries = heads * (latent.plain_dim + latent.rotary_dim)
        query, first = None, (f"{prefix}.q_proj", queries, self.shard.part(queries))
        if latent.query_rank:
            query = self._stacked([(f"{prefix}.q_b_proj", *first[1:])], latent.query_rank)
            first = (f"{prefix}.q_a_proj", latent.query_rank, _ALL)
        down = self._stacked(
            [first, (f"{prefix}.kv_a_proj_with_mqa", self.spec.head_dim, _ALL)], self.spec.width
        )
        sizes = [latent.plain_dim, latent.value_dim]
        up = self.checkpoint.read(f"{prefix}.kv_b_proj.weight", (heads * sum(sizes), latent.rank))
        keys, values = (
            x.contiguous().to(self.device) for x in up.unflatten(0, (heads, -1))[own].split(sizes, 1)
        )
        return down, Expansion(query, keys, values)

    def _routing(self, prefix: str, experts: Experts) -> Routing:
        def exact(key: str, *shape: int) -> torch.Tensor:
            return self.checkpoint.read(f"{prefix}.gate.{key}", shape, dtype=torch.float32).to(self.device)

        return Routing(
            exact("weight", experts.count, self.spec.width),
            exact("e_score_correction_bias", experts.count) if experts.groups else None,
            self._mlp(f"{prefix}.shared_experts", experts.shared_width) if experts.shared_width else None,
        )

    def _mlp(self, prefix: str, width: int) -> Mlp:
        gate_up = self._by_output(prefix, "gate_up_proj", {"gate_proj": width, "up_proj": width})
        return Mlp(gate_up, self._by_input(f"{prefix}.down_proj", width))

    def _expert(self, prefix: str, index: int, experts: Experts) -> Mlp:
        count, width, hidden = experts.count, experts.width, self.spec.width
        if f"{prefix}.gate_up_proj" not in self.checkpoint:
            return self._mlp(f"{prefix}.{index}", width)
        read, part = self.checkpoint.read, self.shard.part
        halves = [
            read(f"{prefix}.gate_up_proj", (count, 2 * width, hidden), index, part(width, offset))
            for offset in (0, width)
        ]
        down = read(f"{prefix}.down_proj", (count, hidden, width), index, _ALL, part(width))
        return Mlp(self.make_linear(torch.cat(halves), None), self.make_linear(down, None))

    def _by_output(self, prefix: str, fused: str, sizes: dict[str, int], inputs: int | None = None) -> Linear:
        """Projections of one input as a single layer, whether stored apart or as `fused`."""
        parts, offset = [], 0
        for name, size in sizes.items():
            if f"{prefix}.{fused}.weight" in self.checkpoint:
                parts.append((f"{prefix}.{fused}", sum(sizes.values()), self.shard.part(size, offset)))
            else:
                parts.append((f"{prefix}.{name}", size, self.shard.part(size)))
            offset += size
        return self._stacked(parts, inputs or self.spec.width)

    def _stacked(self, parts: list[tuple[str, int, slice]], inputs: int) -> Linear:
        """Some rows of each (name, outputs, rows), one below the other."""
        read = self.checkpoint.read
        weights = [read(f"{key}.weight", (size, inputs), rows) for key, size, rows in parts]
        if not any(f"{key}.bias" in self.checkpoint for key, _, _ in parts):
            return self.make_linear(torch.cat(weights), None)
        biases = [
            read(f"{key}.bias", (size,), rows)
            if f"{key}.bias" in self.checkpoint
            else own.new_zeros(len(own))
            for (key, size, rows), own in zip(parts, weights, strict=True)
        ]
        return self.make_linear(torch.cat(weights), torch.cat(biases))

    def _by_input(self, name: str, inputs: int) -> Linear:
        width, read = self.spec.width, self.checkpoint.read
        weight = read(f"{name}.weight", (width, inputs), _ALL, self.shard.part(inputs))
        biased = self.shard.rank == 0 and f"{name}.bias" in self.checkpoint  # the ranks are summed
        return self.make_linear(weight, read(f"{name}.bias", (width,)) if biased else None)
