"""Linear attention by the gated delta rule, split over the ranks by key head.

For each token, `state = decay * state + key ⊗ strength * (value - key · decay * state)`, and the result is
`query · state`. A chunk of rows is solved at once. Each row sees its ancestors, so a chunk may be a tree.
"""

import math
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F

from engine.cache.recurrent import Chunk
from engine.model.kinds import LinearAttention
from engine.nn.forward_pass import DeltaRuleOutput, ForwardPass
from engine.nn.layers.base import Location, SublayerOp
from engine.nn.norm import Norm
from engine.nn.weight_reader import Rows, WeightReader

_FORGOTTEN = -60.0  # the log of a decay that counts as 0, so that no slow subnormal number arises


class DeltaRuleInput(NamedTuple):
    mixed: torch.Tensor  # [sequences, history + slots, channels]: queries, keys and values
    gates: torch.Tensor  # [sequences, slots, 2 * heads]: strengths and decays
    state: torch.Tensor  # [sequences, heads, key_dim, value_dim]


class LinearAttentionLayer(SublayerOp):
    """Gated DeltaNet. A projected row has queries, keys, values, strengths, decays, and uncached gates."""

    def __init__(self, spec: LinearAttention, reader: WeightReader, at: Location) -> None:
        self.spec, self._index, prefix, shard = spec, at.index, at.prefix, reader.shard
        keys, values = spec.key_heads * spec.key_dim, spec.value_heads * spec.value_dim
        mixed = [shard.part(keys), shard.part(keys, keys), shard.part(values, 2 * keys)]
        self._sizes = [part.stop - part.start for part in mixed]
        self._heads = spec.value_heads // shard.size
        rows = _grouped_rows(spec, reader, prefix) if spec.grouped else _rows(spec, reader, prefix, mixed)
        self._in = reader.stacked(rows, at.inputs)
        self._out = reader.by_input(f"{prefix}.out_proj", values)
        conv = reader.exact(f"{prefix}.conv1d.weight", (2 * keys + values, 1, spec.conv_width))
        self.conv = torch.cat([conv[part, 0] for part in mixed]).T.contiguous()  # [conv_width, channels]
        each = (spec.value_heads,), shard.part(spec.value_heads)
        self.rates = -reader.exact(f"{prefix}.A_log", *each).exp()
        self.decay_bias = reader.exact(f"{prefix}.dt_bias", *each)
        self._norm = Norm(reader.exact(f"{prefix}.norm.weight", (spec.value_dim,)), reader.spec.norms.epsilon)

    def __call__(self, x: torch.Tensor, batch: ForwardPass) -> torch.Tensor:
        new, gates = self._in(x).tensor_split([-self._sizes[2]], dim=1)
        plan, results = batch.recurrence, x.new_empty(len(x), self._heads, self.spec.value_dim)
        rows = plan.exchange(self._index, new)
        for chunk in plan.chunks:
            given = self._gather(rows[chunk.rows].float(), chunk)
            solved, state = batch.gated_delta_rule(self, given, chunk)
            if chunk.closing is not None and state is not None:
                chunk.closing[self._index] = state[0], given.mixed[0, chunk.rows.shape[1] :].clone()
            results[chunk.destinations] = solved[chunk.new[0], :, chunk.new[1]].to(x.dtype)
        return batch.sum_ranks(self._out(self._norm(results).flatten(1) * F.silu(gates)))

    def gated_delta_rule(self, given: DeltaRuleInput, chunk: Chunk) -> DeltaRuleOutput:
        spec, heads, (mixed, gates, state) = self.spec, self._heads, given
        strength, decay = gates.chunk(2, dim=2)
        convolved = mixed[:, spec.conv_width - 1 :] * self.conv[-1]
        for weights, sources in zip(self.conv, chunk.earlier, strict=False):
            convolved.addcmul_(mixed.flatten(0, 1)[sources], weights)
        q, k, v = F.silu(convolved).split(self._sizes, dim=2)
        q, k = (self._unit_heads(each) for each in (q, k))
        v = v.unflatten(2, (heads, -1)).transpose(1, 2)

        strength, sees = strength.sigmoid().mT[..., None], chunk.sees
        total = (sees.float() @ (self.rates * F.softplus(decay + self.decay_bias))).mT[..., None]
        kept = _exp(total)  # how much of the initial state remains at each row
        between = _exp((total - total.mT).masked_fill(~sees[:, None], -math.inf))
        changes = torch.linalg.solve_triangular(
            k @ k.mT * between * strength,
            strength * (v - kept * (k @ state)),
            upper=False,
            unitriangular=True,
        )
        solved = (kept * (q @ state) + (q @ k.mT * between) @ changes) / math.sqrt(spec.key_dim)
        if chunk.closing is None:
            return solved, None
        return solved, kept[:, :, -1:] * state + (k * between[:, :, -1, :, None]).mT @ changes

    def _gather(self, rows: torch.Tensor, chunk: Chunk) -> DeltaRuleInput:
        """Joins each sequence's rows to its initial state and to its convolution's history."""
        spec, zero, (mixed, gates) = self.spec, rows.new_zeros(()), rows.tensor_split([sum(self._sizes)], 2)
        blank = (
            zero.expand(self._heads, spec.key_dim, spec.value_dim),
            zero.expand(spec.conv_width - 1, mixed.shape[2]),
        )
        states, before = zip(*(each.get(self._index, blank) for each in chunk.initial_states), strict=True)
        state = states[0][None] if len(states) == 1 else torch.stack(states)
        return DeltaRuleInput(torch.cat([torch.stack(before), mixed], dim=1), gates, state)

    def _unit_heads(self, x: torch.Tensor) -> torch.Tensor:
        x = x.unflatten(2, (-1, self.spec.key_dim)).transpose(1, 2)
        x = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        return x.repeat_interleave(self._heads // x.shape[1], dim=1)


def _exp(logs: torch.Tensor) -> torch.Tensor:
    return F.threshold(logs, _FORGOTTEN, -math.inf).exp()


def _rows(spec: LinearAttention, reader: WeightReader, prefix: str, mixed: list[slice]) -> list[Rows]:
    heads, values = spec.value_heads, spec.value_heads * spec.value_dim
    channels = 2 * spec.key_heads * spec.key_dim + values
    rest = (("b", heads), ("a", heads), ("z", values))
    return [
        *((f"{prefix}.in_proj_qkv", channels, part) for part in mixed),
        *((f"{prefix}.in_proj_{name}", size, reader.shard.part(size)) for name, size in rest),
    ]


def _grouped_rows(spec: LinearAttention, reader: WeightReader, prefix: str) -> list[Rows]:
    own, group = range(spec.key_heads)[reader.shard.part(spec.key_heads)], spec.value_heads // spec.key_heads

    def ungroup(name: str, *sizes: int) -> list[list[Rows]]:
        step = sum(sizes)
        return [
            [(f"{prefix}.{name}", spec.key_heads * step, slice(h * step + a, h * step + b)) for h in own]
            for a, b in pairwise(accumulate(sizes, initial=0))
        ]

    q, k, v, z = ungroup("in_proj_qkvz", spec.key_dim, spec.key_dim, *[group * spec.value_dim] * 2)
    b, a = ungroup("in_proj_ba", group, group)
    return [*q, *k, *v, *b, *a, *z]
