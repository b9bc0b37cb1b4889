"""Reads one tensor-parallel rank's shard of the projections and norms that sublayers are made of.

A sublayer's first projections are column-parallel and its last is row-parallel, so ranks' results add up.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from engine.device.parallel import Shard
from engine.loader.checkpoint import Tensors
from engine.model.spec import ModelSpec
from engine.nn.linear import LinearLayer
from engine.nn.norm import Norm
from engine.nn.weight_format import WeightFormat
from engine.nn.weight_slice import ALL, WeightSlice

Rows = tuple[str, int, slice]  # a stored projection's name, its number of outputs, and the outputs to read


@dataclass(frozen=True, slots=True)
class WeightReader:
    """What a sublayer's constructor calls to load its weights, for this rank and in this weight format."""

    spec: ModelSpec
    checkpoint: Tensors
    shard: Shard
    format: WeightFormat
    # True if the checkpoint cannot change, and is quick to read again.
    is_in_memory: bool = field(default=False, kw_only=True)

    @property
    def device(self) -> torch.device:
        return self.format.device

    def exact(self, key: str, shape: tuple[int, ...], *index: slice | int) -> torch.Tensor:
        """A small tensor, in float32 whatever the model runs in."""
        return self.checkpoint.read(key, shape, *index, dtype=torch.float32).to(self.device)

    def norm(self, name: str, width: int | None = None) -> Norm:
        norms, shape = self.spec.norms, (width or self.spec.width,)
        weight = self.checkpoint.read(f"{name}.weight", shape).to(self.device, torch.float32) + norms.offset
        return Norm(weight, norms.epsilon, self.exact(f"{name}.bias", shape) if norms.centred else None)

    def linear(self, name: str, outputs: int, inputs: int) -> LinearLayer:
        """A layer that is not split over the ranks."""
        return self.stacked([(name, outputs, ALL)], inputs)

    def stacked(self, parts: Sequence[Rows], inputs: int) -> LinearLayer:
        """Fuses rows of several projections of one input into a single layer, as for QKV."""
        pieces = [
            WeightSlice(
                f"{name}.weight", (size, inputs), rows, transposed=self.spec.transposed, bias=f"{name}.bias"
            )
            for name, size, rows in parts
        ]
        return self.format.load(self.checkpoint, pieces)

    def unfused(self, fused: str, parts: Sequence[Rows]) -> list[Rows]:
        """Maps the rows into the tensor `fused`, if the checkpoint stores these projections fused."""
        if f"{fused}.weight" not in self.checkpoint:
            return list(parts)
        found, offset, total = [], 0, sum(size for _, size, _ in parts)
        for _, size, rows in parts:
            found.append((fused, total, slice(offset + rows.start, offset + rows.stop)))
            offset += size
        return found

    def by_input(self, name: str, inputs: int) -> LinearLayer:
        shape, transposed = (self.spec.width, inputs), self.spec.transposed
        return self.summed(
            WeightSlice(f"{name}.weight", shape, transposed=transposed, bias=f"{name}.bias"), inputs
        )

    def summed(self, whole: WeightSlice, inputs: int) -> LinearLayer:
        """A row-parallel layer: this rank's share of a matrix's inputs. Only rank 0 adds the bias."""
        own = whole._replace(inputs=self.shard.part(inputs), bias=None if self.shard.rank else whole.bias)
        return self.format.load(self.checkpoint, [own])
