"""Sampling by shared noise: the next token is `argmax(logits / T + g)`.

The Gumbel noise `g` depends only on the seed, the position and the token id. The pick therefore
has exactly the target's distribution, no proposal can change it, and a draft that adds the same
noise to similar logits tends to pick the same token.
"""

import functools
import hashlib
import math
import struct
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from engine.messages import Logprobs, Sampling
from engine.model.memory import to_device

GREEDY_BELOW = 1e-5


class Place(NamedTuple):
    """What decides, with the logits, the token after `text` and then `path`."""

    sampling: Sampling
    text: Sequence[int]
    prompt_length: int
    path: Sequence[int] = ()
    mask: bytes | None = None  # a bit for each token that a grammar allows

    @property
    def position(self) -> int:
        return len(self.text) + len(self.path)


def _mix(x: torch.Tensor) -> torch.Tensor:
    """Scrambles int32 values in place, one to one. The masks make the shifts unsigned."""
    x *= 0x21F0AAAD
    x ^= (x >> 15) & 0x1FFFF
    x *= 0x735A2D97
    return x


@functools.cache
def _token_hashes(vocab_size: int, device: torch.device) -> torch.Tensor:
    hashes = _mix(torch.arange(1, vocab_size + 1, dtype=torch.int32, device=device))
    return hashes ^ ((hashes >> 16) & 0xFFFF)


def noise_keys(seed: int, position: int) -> tuple[int, int]:
    return struct.unpack("<ii", hashlib.blake2b(b"%d,%d" % (seed, position), digest_size=8).digest())


def noise(seed: int, position: int, vocab_size: int, device: torch.device) -> torch.Tensor:
    """[vocab] standard Gumbel noise for the token at `position`."""
    return keyed_noise(*noise_keys(seed, position), vocab_size, device)


def keyed_noise(
    first: int | torch.Tensor, second: int | torch.Tensor, vocab_size: int, device: torch.device
) -> torch.Tensor:
    bits = _mix(_token_hashes(vocab_size, device) ^ first)
    bits ^= ((bits >> 16) & 0xFFFF) ^ second
    bits = _mix(bits) >> 1 & 0x7FFFFFFF
    # Winners come from uniforms near 0, where float32 is fine-grained, and not from those near 1.
    uniform = bits.float().add_(0.5).mul_(2.0**-31).clamp_max_(1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def adjust(logits: torch.Tensor, place: Place) -> torch.Tensor:
    """[vocab] logits after the bias, penalties and masks that follow from the tokens so far."""
    s, device = place.sampling, logits.device
    if place.mask is not None:
        bits = np.unpackbits(np.frombuffer(place.mask, np.uint8), count=len(logits), bitorder="little")
        logits = torch.where(to_device(bits.view(bool), device, torch.bool), logits, -math.inf)
    if not s.adjusts_logits:
        return logits
    logits, tokens = logits.clone(), [*place.text, *place.path]

    def add(amounts: dict[int, float]) -> None:
        known = {token: amount for token, amount in amounts.items() if token < len(logits)}  # to a draft
        if known:
            logits[to_device(list(known), device)] += to_device(list(known.values()), device, logits.dtype)

    add(dict(s.logit_bias))
    if s.repetition_penalty != 1:
        seen = to_device(list(set(tokens)), device)
        values = logits[seen]
        logits[seen] = torch.where(values > 0, values / s.repetition_penalty, values * s.repetition_penalty)
    if s.presence_penalty or s.frequency_penalty:
        said = Counter(tokens[place.prompt_length :])
        add({token: -s.presence_penalty - s.frequency_penalty * count for token, count in said.items()})
    if len(tokens) - place.prompt_length < s.min_tokens:
        add(dict.fromkeys(s.stop_token_ids, -math.inf))
    return logits


def score_at(logits: torch.Tensor, place: Place) -> torch.Tensor:
    return score(adjust(logits, place), place.sampling, place.position)


def score(logits: torch.Tensor, sampling: Sampling, position: int) -> torch.Tensor:
    """[vocab] scores on the scale of the adjusted logits. The highest is the token at `position`."""
    if sampling.temperature < GREEDY_BELOW:
        return logits
    logits = (logits - logits.max()) / sampling.temperature
    if sampling.min_p > 0:
        logits.masked_fill_(logits < math.log(sampling.min_p), -math.inf)
    if 0 < sampling.top_k < len(logits):
        logits.masked_fill_(logits < logits.topk(sampling.top_k).values[-1], -math.inf)
    scores = logits + noise(sampling.seed, position, len(logits), logits.device)
    if sampling.top_p < 1:
        # A token is in the nucleus if the likelier ones fall short of top_p. Testing the winner,
        # and on failure dropping it with all that are no likelier, avoids sorting the vocabulary.
        probabilities = logits.softmax(0)
        while (likelier := logits > logits[argmax(scores)]).any():
            if float((probabilities * likelier).sum()) < sampling.top_p:
                break
            scores.masked_fill_(~likelier, -math.inf)
    return scores.mul_(sampling.temperature)


def argmax(values: torch.Tensor) -> int:
    return int(values.numpy().argmax())  # numpy's is vectorised


def best(scores: torch.Tensor, count: int) -> tuple[list[int], list[float]]:
    """The `count` highest tokens and their scores, highest first."""
    group = math.gcd(len(scores), 128)
    if len(scores) < group * count:
        top = scores.topk(min(count, len(scores)))
        return top.indices.tolist(), top.values.tolist()
    # They lie in the groups with the highest maxima, and maxima are much cheaper than topk.
    groups = scores.view(-1, group)
    chosen = groups.amax(1).topk(count).indices
    top = groups[chosen].flatten().topk(count)
    starts = chosen.tolist()
    return [starts[i // group] * group + i % group for i in top.indices.tolist()], top.values.tolist()


def logprobs_of(logits: torch.Tensor, tokens: Sequence[int], count: int) -> list[Logprobs]:
    """For each of [rows, vocab], its token's log-probability and those of the `count` likeliest."""
    values = logits.log_softmax(1)
    chosen = values.gather(1, to_device(tokens, logits.device)[:, None])[:, 0].tolist()
    top = values.topk(min(count, values.shape[1]))
    rows = zip(chosen, top.indices.tolist(), top.values.tolist(), strict=True)
    return [Logprobs(own, tuple(zip(ids, others, strict=True))) for own, ids, others in rows]
