"""Packs the target's top-k log-probabilities for online training, and estimates what they cost."""

import functools
import time
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from engine.samples import IMPOSSIBLE, TOP_TOKENS, TOPK_LOGPROBS

_TIMED_ROWS = 16


def pack(tokens: NDArray[Any], logprobs: NDArray[Any], vocab_size: int) -> NDArray[np.void]:
    """One record for each row. Unused entries and padding ids get the log-probability `IMPOSSIBLE`."""
    packed, count = np.zeros(len(tokens), TOPK_LOGPROBS), tokens.shape[1]
    known = tokens < vocab_size
    packed["logprobs"] = IMPOSSIBLE
    packed["tokens"][:, :count] = tokens * known
    np.copyto(packed["logprobs"][:, :count], logprobs, where=known & (logprobs > IMPOSSIBLE))
    return packed


def estimated_seconds(rows: int, vocab_size: int, device: torch.device) -> float:
    """A high estimate of the time that top-k takes, for when it runs asynchronously and cannot be timed."""
    return _timed(vocab_size, device) * max(1.0, rows / _TIMED_ROWS)


@functools.cache
def _timed(vocab_size: int, device: torch.device) -> float:
    logits = torch.arange(_TIMED_ROWS * vocab_size, device=device).view(_TIMED_ROWS, -1).sin()
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        logits.log_softmax(1).topk(min(TOP_TOKENS, vocab_size)).values.cpu()
        seconds.append(time.perf_counter() - began)
    return min(seconds)
