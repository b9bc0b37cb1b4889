"""Finds a missing or misshapen tensor from the headers alone, by loading a model that has no numbers."""

from collections.abc import Sequence

import numpy as np
import torch

from engine.model.checkpoint import Shape, Tensors
from engine.model.formats import Piece, WeightFormat
from engine.model.gguf_files.model import GgufModel
from engine.model.gguf_files.tensors import GgufTensors
from engine.model.linear import Linear, Table
from engine.model.parallel import Shard
from engine.model.quantised.matrix import Matrix
from engine.model.spec import ModelSpec
from engine.model.weights import WeightLoader


class _Shapes(GgufTensors):
    """torch's meta device would do too, but its first operation imports for seconds."""

    def read(
        self, key: str, shape: Shape, *index: slice | int, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        whole = self.matrix(key, shape, *index)
        return (whole[:1] if whole.dim() > 1 else whole).clone()  # a layer may change it in place

    def matrix(self, key: str, shape: Shape, *index: slice | int) -> torch.Tensor:
        return torch.zeros(()).expand(np.broadcast_to(0, self._view(key, shape).stored.shape)[index].shape)


class _NoFormat(WeightFormat):
    def load(self, tensors: Tensors, pieces: Sequence[Piece]) -> Linear:
        for piece in pieces:
            piece.read_bias(tensors)
        first, *_ = [piece.read(tensors) for piece in pieces]
        return self.convert(first, None)

    def convert(self, weight: Matrix, bias: torch.Tensor | None) -> Linear:
        return Linear(torch.zeros(()).expand(weight.shape), None)

    def table(self, rows: Matrix) -> Table:
        return torch.zeros(()).expand(rows.shape)


def check_tensors(model: GgufModel, spec: ModelSpec) -> None:
    nothing = _NoFormat(torch.device("cpu"), torch.float32)
    WeightLoader(spec, _Shapes(model, torch.float32), Shard(), nothing).load()
