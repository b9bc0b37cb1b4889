"""A mixture of experts. Every expert is split over the ranks as a dense MLP is."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch

from engine.loader.quantised_checkpoint import QuantisedOnLoad
from engine.model.kinds import Experts
from engine.nn.forward_pass import ForwardPass
from engine.nn.layers.base import Location, SublayerOp
from engine.nn.layers.mlp import MlpLayer
from engine.nn.linear import LinearLayer
from engine.nn.norm import Norm
from engine.nn.weight_reader import WeightReader
from engine.nn.weight_slice import WeightSlice


class ExpertsLayer(SublayerOp):
    def __init__(self, spec: Experts, reader: WeightReader, at: Location) -> None:
        self.router = ExpertRouter(spec, reader, f"{at.prefix}.gate")
        self._norm = reader.norm(f"{at.layer}.{spec.norm}") if spec.norm else None
        self.experts = [_expert(spec, reader, at, index) for index in range(spec.count)]
        self.shared, self._shared_gate = None, None
        if spec.shared:
            self.shared = MlpLayer.load(spec.shared, reader, replace(at, name=f"{at.name}.shared_experts"))
        if spec.shared_gate:
            weight = reader.exact(f"{at.prefix}.shared_expert_gate.weight", (1, at.inputs))
            self._shared_gate = reader.format.exact(weight, None)
        # Stacking needs memory for a copy, so a format that stacks experts does it while loading.
        self.stacks = reader.format.stack_experts([(each.up, each.down) for each in self.experts])

    def __call__(self, x: torch.Tensor, batch: ForwardPass) -> torch.Tensor:
        (shares, chosen), x = self.router(x, batch), batch.norm(x, self._norm)
        total = batch.fused_moe(self, x, shares.to(x.dtype), chosen)
        if self.shared:
            shared = self.shared.partial(x, batch)
            if self._shared_gate is not None:
                shared = batch.times_sigmoid(shared, batch.project_in_float32(self._shared_gate, x))
            total += shared
        return batch.sum_ranks(total)

    def fused_moe(
        self, x: torch.Tensor, shares: torch.Tensor, chosen: torch.Tensor, batch: ForwardPass
    ) -> torch.Tensor:
        """This rank's partial sum of the chosen experts' outputs, weighted by `shares`."""
        total, order = torch.zeros_like(x), chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=len(self.experts)).tolist()
        rows, shares, start = order // chosen.shape[1], shares.flatten()[order, None], 0
        for expert, count in zip(self.experts, counts, strict=True):
            if count:
                own, start = slice(start, start + count), start + count
                total.index_add_(0, rows[own], expert.partial(x[rows[own]], batch) * shares[own])
        return total

    def linears(self) -> Iterable[LinearLayer]:
        mlps = [*self.experts, *([self.shared] if self.shared else [])]
        return [linear for mlp in mlps for linear in mlp.linears()]


class ExpertRouter:
    """Chooses each row's experts, in float32."""

    def __init__(self, spec: Experts, reader: WeightReader, prefix: str) -> None:
        width, each = reader.spec.width, (spec.count,)
        bias = reader.exact(f"{prefix}.bias", each) if f"{prefix}.bias" in reader.checkpoint else None
        self.spec = spec
        self.linear = reader.format.exact(reader.exact(f"{prefix}.weight", (spec.count, width)), bias)
        # This bias affects which experts are chosen, but not their routing weights.
        self.sway = reader.exact(f"{prefix}.e_score_correction_bias", each) if spec.groups else None
        self._norm, self.scales = None, None
        if spec.norm:
            weight = reader.exact(f"{prefix}.scale", (width,)) * width**-0.5
            self._norm = Norm(weight, reader.spec.norms.epsilon)
            self.scales = reader.exact(f"{prefix}.per_expert_scale", each)

    def __call__(self, x: torch.Tensor, batch: ForwardPass) -> tuple[torch.Tensor, torch.Tensor]:
        x = batch.norm(x.float(), self._norm) if self._norm else x
        return batch.route(self, batch.project_in_float32(self.linear, x))

    def route(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each row's routing weights and expert ids, both [rows, per_token]."""
        spec = self.spec
        if self.sway is None:
            shares, chosen = logits.softmax(-1).topk(spec.per_token)
        else:
            scores = logits.sigmoid()
            grouped = (scores + self.sway).unflatten(1, (spec.groups, -1))
            losers = grouped.topk(2).values.sum(-1).topk(spec.groups - spec.kept_groups, largest=False)
            grouped.scatter_(1, losers.indices[..., None].expand(-1, -1, grouped.shape[2]), -math.inf)
            chosen = grouped.flatten(1).topk(spec.per_token).indices
            shares = scores.gather(1, chosen)
        if spec.normalise:
            shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
        return shares * (spec.scale if self.scales is None else self.scales[chosen]), chosen


def _expert(spec: Experts, reader: WeightReader, at: Location, index: int) -> MlpLayer:
    """Loads one expert. A checkpoint stores experts one by one, or stacked in two tensors."""
    tensors = reader.checkpoint
    up, down = f"{at.prefix}.experts.gate_up_proj", f"{at.prefix}.experts.down_proj"
    if up not in tensors:
        return MlpLayer.load(spec.mlp, reader, replace(at, name=f"{at.name}.experts.{index}"))
    count, width, own = spec.count, spec.mlp.width, reader.shard.part(spec.mlp.width)
    halves = [
        slice(2 * own.start + half, 2 * own.stop, 2)
        if spec.interleaved
        else reader.shard.part(width, half * width)
        for half in (0, 1)
    ]
    # Quantised blocks always run along the inputs.
    turned = spec.interleaved and not (isinstance(tensors, QuantisedOnLoad) or f"{up}_blocks" in tensors)
    both = WeightSlice(up, (count, 2 * width, at.inputs), expert=index, transposed=turned, bias=f"{up}_bias")
    return MlpLayer(
        spec.mlp,
        reader.format.load(tensors, [both._replace(outputs=half) for half in halves]),
        reader.summed(both._replace(key=down, shape=(count, at.inputs, width), bias=f"{down}_bias"), width),
    )
