"""A batch of rows as the device reads it: one record of int32 words for each row of logits."""

import functools
import struct
from collections.abc import Callable

import torch
from msgspec import Struct

from engine.sampling.tables import EVERY_STEP

# These are a record's words. POSITION is that of the token to sample, and MASK is a row of `masks` or -1.
# The words from PATH on are the draft tokens above the row, of which the first DEPTH count.
SLOT, POSITION, MASK, DEPTH, PATH = range(5)


class SamplingBatch(Struct, frozen=True):
    """The input of `Sampler.sample`. Its tensors are contiguous, and a record of zeros is a padding row."""

    records: torch.Tensor  # int32 [rows, PATH + the greatest depth]
    masks: torch.Tensor | None = None  # uint8 [any, ceil(vocab / 8)], with a bit for each allowed token
    guessed: torch.Tensor | None = None  # int64 [any]; a negative token ~i of a path stands for guessed[i]
    needs: int = EVERY_STEP  # A step that no row needs may be left out, which saves its time.


@functools.lru_cache(maxsize=64)
def record_packers(depth: int) -> list[Callable[..., bytes]]:
    """For each length of path, a function that packs a record's words and pads them to `depth`."""
    return [struct.Struct(f"<{PATH + own}i{4 * (depth - own)}x").pack for own in range(depth + 1)]
