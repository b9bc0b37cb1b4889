"""A layer's weights on a GPU, as runs of outputs that are stored alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from engine.cuda.matmul.activations import quantise_rows, rounded_rows
from engine.cuda.matmul.repacking import QUANT_SCHEMES, STEP, Planes, QuantScheme
from engine.cuda.tiles import Tile, tiles_for
from engine.quant.matrix import FP8, QuantMatrix


@dataclass(slots=True)
class Section:
    """Consecutive outputs of a layer that are plain, or that have the same block type."""

    matrix: torch.Tensor | Planes
    coding: QuantScheme | None
    lead: int  # how many inputs of the first block belong to another rank
    inputs: int
    start: int
    outputs: int
    activations: str = ""  # how the inputs are scaled to FP8, as in `quantise_rows`, if they are

    @classmethod
    def plain(cls, weight: torch.Tensor) -> "Section":
        return cls(weight.contiguous(), None, 0, weight.shape[1], 0, len(weight))

    @classmethod
    def quantised(
        cls, parts: Sequence[QuantMatrix], device: torch.device, activations: str = ""
    ) -> list["Section"]:
        sections, start = [], 0
        for (type, lead), alike in groupby(parts, lambda part: (part.type, part.lead)):
            planes = Planes.of(list(alike), device)
            sizes = lead, parts[0].inputs, start, planes.low.shape[1]
            sections.append(cls(planes, QUANT_SCHEMES[type], *sizes, activations * (type == FP8)))
            start += sections[-1].outputs
        return sections

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        return tuple(self.matrix) if isinstance(self.matrix, Planes) else (self.matrix,)

    @property
    def operand(self) -> Any:
        """The matrix as a kernel takes it."""
        return self.tensors if self.coding else self.matrix

    @property
    def weight_bytes(self) -> float:
        """The size of one weight, with its share of the scales."""
        coding = self.coding
        if coding is None:
            return self.tensors[0].element_size()
        return (coding.low_bits + coding.high_bits) / 8 + 4 * (coding.scale_words + coding.factored) / STEP

    def input_of(self, x: torch.Tensor) -> torch.Tensor:
        """Contiguous rows as a kernel takes them."""
        return quantise_rows(x, self.lead, self.activations) if self.activations else x

    def rounded(self, x: torch.Tensor) -> torch.Tensor:
        """The numbers that `input_of` stands for."""
        return rounded_rows(x, self.lead, self.activations) if self.activations else x

    def constants(self, tile: Tile) -> dict[str, Any]:
        """The constants and options with which a kernel multiplies by this section."""
        even = not self.lead and self.inputs % tile.depth == 0
        stored = {"LEAD": self.lead, "CODING": self.coding, "EVEN": even}
        shape = {"ROWS": tile.rows, "COLUMNS": tile.columns, "DEPTH": tile.depth}
        return stored | shape | {"num_warps": tile.warps, "num_stages": tile.stages}

    def weights(self, outputs: slice | torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Returns the weights of some outputs as torch computes them, [outputs, inputs]."""
        if not isinstance(self.matrix, Planes):
            return self.matrix[outputs].to(dtype)
        assert self.coding
        return self.matrix.expand(self.coding, outputs)[:, self.lead : self.lead + self.inputs].to(dtype)


def tiles_of(sections: Sequence[Section], rows: int, dtype: torch.dtype) -> list[Tile]:
    """The tiles that may multiply this many rows by all of these sections, the default first."""
    weight_bytes = max(each.weight_bytes for each in sections)
    return tiles_for(rows, dtype, weight_bytes, all(each.activations for each in sections))
