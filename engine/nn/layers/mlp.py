"""A feed-forward sublayer, or one expert."""

import torch
import torch.nn.functional as F

from engine.model.kinds import Mlp
from engine.nn.forward_pass import ForwardPass
from engine.nn.layers.base import Location, SublayerOp
from engine.nn.linear import LinearLayer
from engine.nn.weight_reader import WeightReader

CLAMPED_SLOPE = 1.702


class MlpLayer(SublayerOp):
    """An MLP. If it is gated, `up` is the fused gate and up projection, with the gate first."""

    def __init__(self, spec: Mlp, up: LinearLayer, down: LinearLayer) -> None:
        self.spec, self.up, self.down = spec, up, down

    @classmethod
    def load(cls, spec: Mlp, reader: WeightReader, at: Location) -> "MlpLayer":
        names, own = ("gate_proj", "up_proj")[not spec.gated :], reader.shard.part(spec.width)
        parts = [(f"{at.prefix}.{name}", spec.width, own) for name in names]
        up = reader.stacked(reader.unfused(f"{at.prefix}.gate_up_proj", parts), at.inputs)
        return cls(spec, up, reader.by_input(f"{at.prefix}.down_proj", spec.width))

    def __call__(self, x: torch.Tensor, batch: ForwardPass) -> torch.Tensor:
        return batch.sum_ranks(self.partial(x, batch))

    def partial(self, x: torch.Tensor, batch: ForwardPass) -> torch.Tensor:
        """This rank's partial sum of the output, before the all-reduce."""
        return batch.project(self.down, batch.up_and_activate(self, x))

    def activate(self, projected: torch.Tensor) -> torch.Tensor:
        spec = self.spec
        gate, up = projected.chunk(2, dim=-1) if spec.gated else (projected, None)
        if spec.activation == "clamped":
            assert up is not None
            gate = gate.clamp(max=spec.limit)
            return gate * (CLAMPED_SLOPE * gate).sigmoid() * (up.clamp(-spec.limit, spec.limit) + 1)
        gate = F.silu(gate) if spec.activation == "silu" else F.gelu(gate, approximate="tanh")
        return gate if up is None else gate * up
