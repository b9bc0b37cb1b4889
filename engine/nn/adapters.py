"""One rank's LoRA adapters: all of them on the host, and those of running requests in the device's slots."""

import torch

from engine.device.memory import Arena
from engine.errors import ConfigError
from engine.host.pauses import pause_point
from engine.loader.lora import LoraWeights
from engine.nn.layers.attention import AttentionLayer
from engine.nn.layers.latent_attention import LatentLayer
from engine.nn.layers.linear_attention import LinearAttentionLayer
from engine.nn.layers.mlp import MlpLayer
from engine.nn.layers.residual import operations
from engine.nn.linear import LinearLayer
from engine.nn.lora import LoraShard, LoraTable
from engine.nn.weights import Weights

_ADAPTABLE = AttentionLayer, LatentLayer, LinearAttentionLayer, MlpLayer


def _adaptable_linears(weights: Weights) -> list[LinearLayer]:
    layers = [op for op in operations(weights.sublayers) if isinstance(op, _ADAPTABLE)]
    return [linear for op in layers for linear in op.linears()]


def add_lora_tables(
    weights: Weights, slots: int, max_rank: int, panel_width: int, dtype: torch.dtype
) -> None:
    """Gives each layer that can be adapted its table. A decoder must be built afterwards."""
    arena, device = Arena(), weights.embedding.device
    for linear in _adaptable_linears(weights):
        linear.lora = LoraTable(linear.pieces, slots, max_rank, panel_width, dtype, device, arena)


class AdapterStore:
    """Checks adapters against the model, keeps this rank's part of each, and copies those into slots."""

    def __init__(self, weights: Weights, max_rank: int) -> None:
        self._tables = [linear.lora for linear in _adaptable_linears(weights) if linear.lora]
        self._max_rank = max_rank
        self.shards: dict[str, list[LoraShard | None]] = {}  # by the adapter's id, one for each table

    def add(self, adapter: LoraWeights) -> None:
        """Raises ConfigError, and names the cause, if the adapter does not fit the model."""
        shapes = {key: shape for table in self._tables for key, shape in table.shapes.items()}
        for key, (a, b) in adapter.factors.items():
            module, shape = key.removesuffix(".weight"), (len(b), a.shape[1])
            if key not in shapes:
                raise ConfigError(
                    f"The adapter {adapter.path!r} changes {module}, which the model lacks or cannot adapt. "
                    "The head, routed experts and kv_b_proj cannot be adapted."
                )
            if shape != shapes[key]:
                raise ConfigError(
                    f"The adapter {adapter.path!r} is for another model: its {module} has the shape {shape}, "
                    f"and the model's has {shapes[key]}."
                )
            if len(a) > self._max_rank:
                raise ConfigError(
                    f"The adapter {adapter.path!r} has rank {len(a)}, and max_lora_rank is {self._max_rank}."
                )
        shards = []
        for table in self._tables:
            pause_point()
            shards.append(table.shard(adapter.factors))
        self.shards[adapter.id] = shards

    def load(self, slot: int, adapter: str) -> None:
        for table, shard in zip(self._tables, self.shards[adapter], strict=True):
            table.load(slot, shard)
