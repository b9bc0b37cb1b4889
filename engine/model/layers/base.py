"""What every kind of sublayer offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from engine.model.linear import Linear

if TYPE_CHECKING:
    from engine.model.operations import Pass


@dataclass(frozen=True, slots=True)
class Location:
    layer: str  # how the names of its layer's weights begin
    name: str
    index: int  # of the layer, and so of its cache
    inputs: int

    @property
    def prefix(self) -> str:
        return f"{self.layer}.{self.name}"


class Inner(ABC):
    """The part of a sublayer between its norms. It is made from its kind, a reader and a location."""

    replayable = False  # whether a pass's number of rows alone decides its shapes, as a CUDA graph needs

    @abstractmethod
    def __call__(self, x: torch.Tensor, batch: "Pass") -> torch.Tensor:
        """[rows, width], summed over the ranks."""

    @abstractmethod
    def linears(self) -> Iterable[Linear]: ...
