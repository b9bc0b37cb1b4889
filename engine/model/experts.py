"""The feed-forward half of a layer: one MLP, or a mixture of experts."""

import math

import torch
import torch.nn.functional as F

from engine.model.spec import Experts
from engine.model.weights import Layer, Mlp, Routing


def feed_forward(layer: Layer, experts: Experts | None, x: torch.Tensor) -> torch.Tensor:
    if layer.routing is None or experts is None:
        return _mlp(layer.mlps[0], x)
    shares, chosen = _route(layer.routing, experts, x)
    total = _mlp(layer.routing.shared, x) if layer.routing.shared else torch.zeros_like(x)
    order = chosen.flatten().argsort(stable=True)
    counts = chosen.flatten().bincount(minlength=experts.count).tolist()
    for mlp, picks in zip(layer.mlps, order.split(counts), strict=True):
        if len(picks):
            rows = picks // experts.per_token
            total.index_add_(0, rows, _mlp(mlp, x[rows]) * shares.flatten()[picks, None].to(x.dtype))
    return total


def _route(routing: Routing, experts: Experts, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's experts, after their shares: both [rows, per_token]."""
    logits = F.linear(x.float(), routing.gate)
    if routing.bias is None:
        shares, chosen = logits.softmax(-1).topk(experts.per_token)
    else:
        scores = logits.sigmoid()
        grouped = (scores + routing.bias).unflatten(1, (experts.groups, -1))
        losers = grouped.topk(2).values.sum(-1).topk(experts.groups - experts.kept_groups, largest=False)
        grouped.scatter_(1, losers.indices[..., None].expand(-1, -1, grouped.shape[2]), -math.inf)
        chosen = grouped.flatten(1).topk(experts.per_token).indices
        shares = scores.gather(1, chosen)
    if experts.normalise:
        shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
    return shares * experts.scale, chosen


def _mlp(mlp: Mlp, x: torch.Tensor) -> torch.Tensor:
    gate, up = mlp.gate_up(x).chunk(2, dim=-1)
    return mlp.down(F.silu(gate) * up)
