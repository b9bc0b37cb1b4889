"""The block types that have kernels, and a matrix of such blocks. GGUF's types have the file's own bytes."""

from dataclasses import dataclass, replace

import torch

from engine.quant import encodings

_EXPANDED_AT_ONCE = 1 << 22  # elements


@dataclass(frozen=True, slots=True)
class BlockType:
    name: str  # as GGUF calls it, if GGUF has it
    size: int  # inputs in a block
    nbytes: int


Q8_0, Q4_0 = BlockType("Q8_0", 32, 34), BlockType("Q4_0", 32, 18)
Q4_K, Q5_K, Q6_K = BlockType("Q4_K", 256, 144), BlockType("Q5_K", 256, 176), BlockType("Q6_K", 256, 210)
MXFP4, FP8 = BlockType("MXFP4", 32, 17), BlockType("FP8", encodings.FP8_INPUTS, encodings.FP8_INPUTS + 4)
INT4_TYPES = {size: BlockType(f"INT4_G{size}", size, size // 2 + 4) for size in (32, 64, 128)}
# The types of published safetensors, each with the function that turns its blocks into float32 weights.
_DECODERS = {MXFP4: encodings.mxfp4_weights, FP8: encodings.fp8_weights}
_DECODERS |= dict.fromkeys(INT4_TYPES.values(), encodings.int4_weights)
PUBLISHED_TYPES = frozenset(_DECODERS)
BLOCK_TYPES = {each.name: each for each in (Q8_0, Q4_0, Q4_K, Q5_K, Q6_K, *_DECODERS)}


@dataclass(frozen=True, slots=True)
class QuantMatrix:
    """A block-quantised matrix. If a rank's inputs begin or end inside a block, it keeps the whole block."""

    type: BlockType
    data: torch.Tensor  # uint8 [outputs, blocks, type.nbytes]
    inputs: int
    lead: int = 0  # how many inputs of the first block belong to an earlier slice

    @classmethod
    def of(cls, type: BlockType, data: torch.Tensor) -> "QuantMatrix":
        """From uint8 [outputs, the bytes of a whole row]."""
        blocks = data.unflatten(1, (-1, type.nbytes))
        return cls(type, blocks, blocks.shape[1] * type.size)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.inputs

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: slice | torch.Tensor) -> "QuantMatrix":
        return replace(self, data=self.data[rows])

    def columns(self, inputs: slice) -> "QuantMatrix":
        own, size = range(self.lead, self.lead + self.inputs)[inputs], self.type.size
        blocks = self.data[:, own.start // size : -(-own.stop // size)]
        return QuantMatrix(self.type, blocks, len(own), own.start % size)

    def expand(self, dtype: torch.dtype) -> torch.Tensor:
        plain, rows = torch.empty(self.shape, dtype=dtype), max(1, _EXPANDED_AT_ONCE // self.inputs)
        for source, result in zip(self.data.split(rows), plain.split(rows), strict=True):
            result.copy_(_weights(self.type, source.cpu())[:, self.lead : self.lead + self.inputs])
        return plain


def _weights(type: BlockType, blocks: torch.Tensor) -> torch.Tensor:
    if type in _DECODERS:
        return _DECODERS[type](blocks).flatten(1)
    import gguf  # It is slow to import, and the kernels need no expanded weights.

    return torch.from_numpy(gguf.dequantize(blocks.flatten(1).numpy(), gguf.GGMLQuantizationType[type.name]))


Matrix = torch.Tensor | QuantMatrix  # [outputs, inputs]


def dequantize(matrix: Matrix, dtype: torch.dtype) -> torch.Tensor:
    return matrix.expand(dtype) if isinstance(matrix, QuantMatrix) else matrix
