"""Sampling by shared noise, for all rows at once: the next token is `argmax(logits / T + g)`.

The Gumbel noise `g` depends only on the seed, the position and the token id. The sampled token
therefore has exactly the target's distribution, and no proposal can change it. A draft that adds the same
noise to similar logits tends to sample the same token.
"""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from engine.device.memory import to_device
from engine.sampling.gumbel_noise import keyed_noise, noise_key
from engine.sampling.logits_processors import SamplingRow, adjust_logits

GREEDY_BELOW = 1e-5
_SORTED_ROWS = 128  # Rows are sorted this many at a time, since a sort takes six times their memory.

Best = tuple[torch.Tensor, torch.Tensor]  # [rows, count] tokens and their scores, highest first


class SamplingMetadata:
    """The sampling parameters of every row in a batch, each packed as a `SamplingRule` of `sampling.h`."""

    _ROW = struct.Struct("<ffff8s")  # temperature, floor, top_k, top_p and the noise's key
    _GREEDY = bytes(_ROW.size)
    FIELDS = _ROW.size // 4

    def __init__(self, places: Sequence[SamplingRow], vocab_size: int) -> None:
        self.greedy, self.truncated = True, []
        rows, pack = [], self._ROW.pack
        for place in places:
            s = place.sampling
            if s.temperature < GREEDY_BELOW:
                rows.append(self._GREEDY)
                continue
            self.greedy = False
            top_k = s.top_k if 0 < s.top_k < vocab_size else vocab_size
            if top_k < vocab_size or s.top_p < 1:
                self.truncated.append(len(rows))
            floor = math.log(s.min_p) if s.min_p else -math.inf
            rows.append(
                pack(s.temperature, floor, top_k, s.top_p, noise_key(s.seed, place.position + s.cut_tokens))
            )
        self.packed = b"".join(rows)

    def on_device(self, device: torch.device) -> torch.Tensor:
        """Returns int32 [rows, FIELDS]. The first four columns hold the bits of floats."""
        table = np.frombuffer(bytearray(self.packed), np.int32).reshape(-1, self.FIELDS)
        return to_device(table, device, torch.int32)


class Sampler:
    """The reference sampler, in torch. Only fetching results to the host waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self.asynchronous = device.type != "cpu"  # whether the host can work on while the device does

    def best(
        self,
        logits: torch.Tensor,
        places: Sequence[SamplingRow],
        count: int,
        guessed: torch.Tensor | None = None,
    ) -> Best:
        """Returns each row's `count` best tokens, the sampled token first, with scores in logit units."""
        vocab = logits.shape[1]
        return self._best(
            adjust_logits(logits, places, guessed), SamplingMetadata(places, vocab), min(count, vocab)
        )

    def fetch(self, tensors: Sequence[torch.Tensor]) -> list[NDArray[Any]]:
        return self.start_fetch(tensors)()

    def start_fetch(self, tensors: Sequence[torch.Tensor]) -> Callable[[], list[NDArray[Any]]]:
        """Starts copying to the host. The returned function waits for the copies, not for later work."""
        if tensors[0].is_cpu:
            return lambda: [tensor.numpy() for tensor in tensors]
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        copied = torch.cuda.current_stream(tensors[0].device).record_event()

        def wait() -> list[NDArray[Any]]:
            copied.synchronize()
            return [copy.numpy() for copy in copies]

        return wait

    def _best(self, logits: torch.Tensor, metadata: SamplingMetadata, count: int) -> Best:
        scores = logits
        if not metadata.greedy:
            table, top = metadata.on_device(logits.device), logits.amax(1)
            if metadata.truncated:
                for rows in to_device(metadata.truncated, logits.device).split(_SORTED_ROWS):
                    floors = _floors(logits[rows], top[rows], table[rows])
                    table[:, 1].index_copy_(0, rows, floors.view(torch.int32))
            scores = self._scores(logits, top, table)
        values, tokens = scores.max(1, keepdim=True) if count == 1 else scores.topk(count)
        return tokens, values

    def _scores(self, logits: torch.Tensor, top: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        temperature, floor = table.view(torch.float32).T[:2, :, None]  # [rows, 1]
        first, second = table.T[4:, :, None]
        scaled = (logits - top[:, None]) / temperature
        scaled.masked_fill_(scaled < floor, -math.inf)
        scaled += keyed_noise(first, second, logits.shape[1], logits.device)
        return torch.where(temperature == 0, logits, scaled.mul_(temperature))


def _floors(logits: torch.Tensor, top: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """[rows]: the lowest scaled logit that `min_p`, `top_k` and `top_p` keep."""
    temperature, floor, top_k, top_p = table.view(torch.float32).T[:4, :, None]
    ranked = ((logits - top[:, None]) / temperature).sort(1, descending=True).values
    floor = floor.maximum(ranked.gather(1, top_k.long() - 1))
    probabilities = ranked.masked_fill(ranked < floor, -math.inf).softmax(1)
    kept = ((probabilities.cumsum(1) - probabilities < top_p) | (top_p == 1)).sum(1, keepdim=True)
    return torch.maximum(floor, ranked.gather(1, (kept - 1).clamp_min(0)))[:, 0]
