"""AWQ's GEMM layout: [inputs, outputs / 8] words, in each of which the even outputs come first."""

import torch

from engine.loader.published.stored import StoredMatrix
from engine.quant.matrix import QuantMatrix


def read(stored: StoredMatrix) -> QuantMatrix:
    levels, zeros = (_by_output(stored.nibbles(suffix, 1)) for suffix in ("qweight", "qzeros"))
    return stored.int4(levels, stored["scales"].T, zeros)


def _by_output(numbers: torch.Tensor) -> torch.Tensor:
    ordered: torch.Tensor = numbers.unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1).T
    return ordered
