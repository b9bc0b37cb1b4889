"""The interface that every kind of sublayer implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from engine.nn.forward_pass import ForwardPass
from engine.nn.linear import LinearLayer


@dataclass(frozen=True, slots=True)
class Location:
    layer: str  # the prefix of the layer's weight names
    name: str
    index: int  # the layer's index, which also selects its KV cache
    inputs: int

    @property
    def prefix(self) -> str:
        return f"{self.layer}.{self.name}"


class SublayerOp(ABC):
    """The computation between a sublayer's norms. It is built from its kind, a reader and a location."""

    @abstractmethod
    def __call__(self, x: torch.Tensor, batch: ForwardPass) -> torch.Tensor:
        """Returns [rows, width], already all-reduced over the ranks."""

    def linears(self) -> Iterable[LinearLayer]:
        """The attributes that are linear layers, in the order in which the constructor set them."""
        return [each for each in vars(self).values() if isinstance(each, LinearLayer)]
