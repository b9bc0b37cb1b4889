"""One rank's shard of a decoder's weights.

Query, key, value, gate and up projections and the head are split by output, and the projections
that follow them by input. Every expert is split in the same way.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from engine.model.checkpoint import Checkpoint
from engine.model.linear import Linear, MakeLinear
from engine.model.parallel import Shard
from engine.model.spec import Experts, ModelSpec

_ALL = slice(None)


@dataclass(frozen=True, slots=True)
class Mlp:
    gate_up: Linear
    down: Linear


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: torch.Tensor
    qkv: Linear
    query_norm: torch.Tensor | None
    key_norm: torch.Tensor | None
    out: Linear
    mlp_norm: torch.Tensor
    router: Linear | None
    mlps: list[Mlp]  # one, or with a router one for each expert

    def linears(self) -> Iterator[Linear]:
        yield from (self.qkv, self.out)
        yield from [self.router] if self.router else []
        for mlp in self.mlps:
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
    checkpoint: Checkpoint
    shard: Shard
    device: torch.device
    make_linear: MakeLinear

    def load(self) -> Weights:
        spec, read = self.spec, self.checkpoint.read
        embedding = "model.embed_tokens.weight"
        head = embedding if spec.tied_head and "lm_head.weight" not in self.checkpoint else "lm_head.weight"
        return Weights(
            embedding=read(embedding, (None, spec.width), slice(spec.vocab_size)).to(self.device),
            layers=[self._layer(index) for index in range(spec.layers)],
            norm=self._norm("model.norm", spec.width),
            head=self.make_linear(read(head, (None, spec.width), self.shard.part(spec.vocab_size)), None),
        )

    def _layer(self, index: int) -> Layer:
        spec, prefix = self.spec, f"model.layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        qkv = self._by_output(attention, "qkv_proj", {"q_proj": queries, "k_proj": keys, "v_proj": keys})
        out = self._by_input(f"{attention}.o_proj", queries)
        if spec.experts and index in spec.experts.layers:
            gate = self.checkpoint.read(f"{mlp}.gate.weight", (spec.experts.count, spec.width))
            router = self.make_linear(gate, None)
            mlps = [self._expert(f"{mlp}.experts", e, spec.experts) for e in range(spec.experts.count)]
        else:
            router, mlps = None, [self._mlp(mlp, spec.mlp_width)]
        return Layer(
            attention_norm=self._norm(f"{prefix}.input_layernorm", spec.width),
            qkv=qkv,
            query_norm=self._norm(f"{attention}.q_norm", spec.head_dim) if spec.query_key_norm else None,
            key_norm=self._norm(f"{attention}.k_norm", spec.head_dim) if spec.query_key_norm else None,
            out=out,
            mlp_norm=self._norm(f"{prefix}.post_attention_layernorm", spec.width),
            router=router,
            mlps=mlps,
        )

    def _norm(self, name: str, width: int) -> torch.Tensor:
        return self.checkpoint.read(f"{name}.weight", (width,)).to(self.device, torch.float32)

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

    def _by_output(self, prefix: str, fused: str, sizes: dict[str, int]) -> Linear:
        """Projections of one input as a single layer, whether stored apart or as `fused`."""
        parts, offset = [], 0
        for name, size in sizes.items():
            if f"{prefix}.{fused}.weight" in self.checkpoint:
                parts.append((f"{prefix}.{fused}", sum(sizes.values()), self.shard.part(size, offset)))
            else:
                parts.append((f"{prefix}.{name}", size, self.shard.part(size)))
            offset += size
        read = self.checkpoint.read
        weight = torch.cat(
            [read(f"{key}.weight", (size, self.spec.width), rows) for key, size, rows in parts]
        )
        if f"{parts[0][0]}.bias" not in self.checkpoint:
            return self.make_linear(weight, None)
        return self.make_linear(
            weight, torch.cat([read(f"{key}.bias", (size,), rows) for key, size, rows in parts])
        )

    def _by_input(self, name: str, inputs: int) -> Linear:
        width, read = self.spec.width, self.checkpoint.read
        weight = read(f"{name}.weight", (width, inputs), _ALL, self.shard.part(inputs))
        biased = self.shard.rank == 0 and f"{name}.bias" in self.checkpoint  # the ranks are summed
        return self.make_linear(weight, read(f"{name}.bias", (width,)) if biased else None)
