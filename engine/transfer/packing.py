"""vLLM's packed layout: the tensors lie end to end at aligned offsets, and that stream is cut into chunks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

ALIGNMENT = 16


class Piece(NamedTuple):
    """The part of one tensor that is in one chunk, in bytes."""

    tensor: int  # its index
    start: int  # in the tensor
    offset: int  # in the chunk
    size: int


def chunks(sizes: Sequence[int], chunk_bytes: int | None) -> Iterator[list[Piece]]:
    """Yields the pieces of each broadcast, which ends with its last piece. Empty tensors have no piece."""
    if chunk_bytes is None:
        yield from ([Piece(index, 0, 0, size)] for index, size in enumerate(sizes) if size)
        return
    capacity, pieces, offset = chunk_bytes - chunk_bytes % ALIGNMENT, [], 0
    for index, size in enumerate(sizes):
        start = 0
        while start < size:
            pieces.append(piece := Piece(index, start, offset, min(size - start, capacity - offset)))
            start, offset = start + piece.size, offset + piece.size + -piece.size % ALIGNMENT
            if offset == capacity:
                yield pieces
                pieces, offset = [], 0
    if pieces:
        yield pieces
