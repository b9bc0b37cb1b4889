"""Finds missing, misshapen or unused tensors in a GGUF file, by a dry run of loading on its headers."""

from collections.abc import Sequence

import numpy as np
import torch

from engine.device.parallel import Shard
from engine.errors import ConfigError
from engine.loader.checkpoint import Shape, Tensors
from engine.loader.gguf.model import GgufModel
from engine.loader.gguf.tensors import GgufTensors
from engine.model.spec import ModelSpec
from engine.nn.linear import EmbeddingTable, LinearLayer
from engine.nn.weight_format import WeightFormat
from engine.nn.weight_slice import WeightSlice
from engine.nn.weights import WeightLoader
from engine.quant.matrix import Matrix


class _Shapes(GgufTensors):
    """Returns zeros of the right shapes. torch's meta device would too, but it takes seconds to import."""

    def __init__(self, model: GgufModel) -> None:
        super().__init__(model, torch.float32)
        self.unused = {ours: view.key for ours, view in self._views.items()}

    def read(
        self, key: str, shape: Shape, *index: slice | int, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        whole = self.matrix(key, shape, *index)
        return (whole[:1] if whole.dim() > 1 else whole).clone()  # a layer may change it in place

    def matrix(self, key: str, shape: Shape, *index: slice | int) -> torch.Tensor:
        self.unused.pop(key, None)
        return torch.zeros(()).expand(np.broadcast_to(0, self._view(key, shape).stored.shape)[index].shape)


class _NoFormat(WeightFormat):
    def load(self, tensors: Tensors, pieces: Sequence[WeightSlice]) -> LinearLayer:
        for piece in pieces:
            piece.read_bias(tensors)
        first, *_ = [piece.read(tensors) for piece in pieces]
        return self.convert(first, None)

    def convert(self, weight: Matrix, bias: torch.Tensor | None) -> LinearLayer:
        return LinearLayer(torch.zeros(()).expand(weight.shape), None)

    def table(self, rows: Matrix) -> EmbeddingTable:
        return torch.zeros(()).expand(rows.shape)


def check_tensors(model: GgufModel, spec: ModelSpec) -> None:
    nothing = _NoFormat(torch.device("cpu"), torch.float32)
    WeightLoader(spec, shapes := _Shapes(model), Shard(), nothing).load()
    # A layer that reads the keys and values of an earlier one may still have projections of its own.
    sharing = range(spec.layer_count - model.get("attention.shared_kv_layers", 0), spec.layer_count)
    spare = tuple(f"blk.{index}.attn_{each}" for index in sharing for each in "kv")
    if unused := [key for key in shapes.unused.values() if not key.startswith(spare)]:
        raise ConfigError(
            f"Model {model.name!r} has the tensor {unused[0]}, which its metadata leaves unused."
        )
