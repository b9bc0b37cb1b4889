"""Finds a missing or misshapen tensor from the headers alone, by loading a model that has no numbers."""

import numpy as np
import torch

from engine.model.checkpoint import Shape
from engine.model.formats import WeightFormat
from engine.model.gguf_files.model import GgufModel
from engine.model.gguf_files.tensors import GgufTensors
from engine.model.parallel import Shard
from engine.model.spec import ModelSpec
from engine.model.weights import WeightLoader

_NOWHERE = torch.device("meta")


class _Shapes(GgufTensors):
    def read(
        self, key: str, shape: Shape, *index: slice | int, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        sizes = np.broadcast_to(0, self._view(key, shape).stored.shape)[index].shape
        return torch.empty(sizes, device=_NOWHERE)

    def matrix(self, key: str, shape: Shape, *index: slice | int) -> torch.Tensor:
        return self.read(key, shape, *index)


def check_tensors(model: GgufModel, spec: ModelSpec) -> None:
    with _NOWHERE:
        WeightLoader(
            spec, _Shapes(model, torch.float32), Shard(), WeightFormat(_NOWHERE, torch.float32)
        ).load()
