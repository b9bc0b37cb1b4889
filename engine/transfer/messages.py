"""What a trainer says of a transfer over HTTP, under vLLM's names."""

from collections.abc import Sequence
from dataclasses import dataclass

PATIENCE_SECONDS = 120.0  # for the trainer to join, and for each of its broadcasts


@dataclass(frozen=True, slots=True)
class TransferGroup:
    """The process group of the trainer's ranks, which come first, and then all of the server's ranks."""

    backend: str
    rank_offset: int
    world_size: int
    master: tuple[str, int] | None  # the host and port of the trainer's store
    unique_id: bytes | None  # NCCL's, which a trainer may send in place of `master`
    chunk_bytes: int | None  # the size of a packed broadcast, or None if each tensor has its own


@dataclass(frozen=True, slots=True)
class TensorSpec:
    name: str
    dtype: str
    shape: Sequence[int]
