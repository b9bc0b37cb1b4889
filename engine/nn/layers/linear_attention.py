"""Linear attention by the gated delta rule, split over the ranks by key head.

For each token, `state = decay * state + key ⊗ strength * (value - key · decay * state)`, and the result is
`query · state`. A chunk of rows is solved at once. Each row sees its ancestors, so a chunk may be a tree.
"""

import math
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F

from engine.cache.recurrent_plan import Chunk
from engine.cache.state_slots import NO_SNAPSHOT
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
        self.spec, self.index, prefix, shard = spec, at.index, at.prefix, reader.shard
        keys, values = spec.key_heads * spec.key_dim, spec.value_heads * spec.value_dim
        mixed = [shard.part(keys), shard.part(keys, keys), shard.part(values, 2 * keys)]
        self._sizes = [part.stop - part.start for part in mixed]
        self.heads = spec.value_heads // shard.size
        rows = _grouped_rows(spec, reader, prefix) if spec.grouped else _rows(spec, reader, prefix, mixed)
        self._in = reader.stacked(rows, at.inputs)
        self._out = reader.by_input(f"{prefix}.out_proj", values)
        conv = reader.exact(f"{prefix}.conv1d.weight", (2 * keys + values, 1, spec.conv_width))
        self.conv = torch.cat([conv[part, 0] for part in mixed]).T.contiguous()  # [conv_width, channels]
        each = (spec.value_heads,), shard.part(spec.value_heads)
        self.rates = -reader.exact(f"{prefix}.A_log", *each).exp()
        self.decay_bias = reader.exact(f"{prefix}.dt_bias", *each)
        self.norm = Norm(reader.exact(f"{prefix}.norm.weight", (spec.value_dim,)), reader.spec.norms.epsilon)

    def __call__(self, x: torch.Tensor, batch: ForwardPass) -> torch.Tensor:
        attended = batch.attend_linear(self, batch.project(self._in, x))
        return batch.sum_ranks(batch.project(self._out, attended))

    def attend(self, projected: torch.Tensor, batch: ForwardPass) -> torch.Tensor:
        """Advances the cache, and returns the normalised and gated results: [rows, heads * value_dim]."""
        spec, plan, (new, gates) = self.spec, batch.recurrence, projected.tensor_split([-self._sizes[2]], 1)
        cache, results = plan.cache, projected.new_empty(len(new), self.heads, spec.value_dim)
        place, history = cache.layer_places[self.index], cache.spec.history
        rows = plan.exchange(self.index, new)
        states = cache.states[place].unflatten(1, (self.heads, spec.key_dim, spec.value_dim))
        for chunk in plan.chunks:
            mixed, own_gates = rows[chunk.rows].float().tensor_split([cache.spec.channels], 2)
            given = DeltaRuleInput(mixed, own_gates[:, history:], states.index_select(0, chunk.sequences))
            solved, state = batch.gated_delta_rule(self, given, chunk)
            if state is not None:
                states.index_copy_(0, chunk.sequences, state)
                if chunk.snapshot != NO_SNAPSHOT:
                    states[chunk.snapshot] = state[0]
                    cache.histories[place, chunk.snapshot - cache.sequences] = mixed[0, -history:]
            results[chunk.destinations] = solved[chunk.new[0], :, chunk.new[1]].to(results.dtype)
        return self.norm(results).flatten(1) * F.silu(gates)

    def gated_delta_rule(self, given: DeltaRuleInput, chunk: Chunk) -> DeltaRuleOutput:
        spec, heads, (mixed, gates, state) = self.spec, self.heads, given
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
        if not chunk.folds:
            return solved, None
        return solved, kept[:, :, -1:] * state + (k * between[:, :, -1, :, None]).mT @ changes

    def _unit_heads(self, x: torch.Tensor) -> torch.Tensor:
        x = x.unflatten(2, (-1, self.spec.key_dim)).transpose(1, 2)
        x = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        return x.repeat_interleave(self.heads // x.shape[1], dim=1)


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
