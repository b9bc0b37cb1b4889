"""Sampling by shared noise: the next token is `argmax(logits / T + g)`.

The Gumbel noise `g` depends only on the seed, the position and the token id. The pick therefore
has exactly the target's distribution, no proposal can change it, and a draft that adds the same
noise to similar logits tends to pick the same token.
"""

import functools
import hashlib
import math
import struct
from collections.abc import Sequence

import torch

from engine.messages import Logprobs, Sampling

GREEDY_BELOW = 1e-5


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


def noise(seed: int, position: int, vocab_size: int, device: torch.device) -> torch.Tensor:
    """[vocab] standard Gumbel noise for the token at `position`."""
    first, second = struct.unpack("<ii", hashlib.blake2b(b"%d,%d" % (seed, position), digest_size=8).digest())
    bits = _mix(_token_hashes(vocab_size, device) ^ first)
    bits ^= ((bits >> 16) & 0xFFFF) ^ second
    bits = _mix(bits) >> 1 & 0x7FFFFFFF
    # Winners come from uniforms near 0, where float32 is fine-grained, and not from those near 1.
    uniform = bits.float().add_(0.5).mul_(2.0**-31).clamp_max_(1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def adjust(
    logits: torch.Tensor, sampling: Sampling, tokens: Sequence[int], prompt_length: int
) -> torch.Tensor:
    """[vocab] logits after the bias, penalties and masks that follow from `tokens`."""
    if not sampling.adjusts_logits:
        return logits
    s, logits = sampling, logits.clone()
    if bias := [pair for pair in s.logit_bias if pair[0] < len(logits)]:  # a draft may know fewer
        biased, amounts = zip(*bias, strict=True)
        logits[list(biased)] += logits.new_tensor(amounts)
    if s.repetition_penalty != 1:
        seen = torch.tensor(list(set(tokens)), device=logits.device)
        values = logits[seen]
        logits[seen] = torch.where(values > 0, values / s.repetition_penalty, values * s.repetition_penalty)
    if (s.presence_penalty or s.frequency_penalty) and len(tokens) > prompt_length:
        said, counts = torch.tensor(tokens[prompt_length:], device=logits.device).unique(return_counts=True)
        logits[said] -= s.presence_penalty + s.frequency_penalty * counts
    if len(tokens) - prompt_length < s.min_tokens:
        logits[[token for token in s.stop_token_ids if token < len(logits)]] = -math.inf
    return logits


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
    return int(values.numpy().argmax() if values.is_cpu else values.argmax())  # numpy's is vectorised


def best(scores: torch.Tensor, count: int) -> tuple[list[int], list[float]]:
    """The `count` highest tokens and their scores, highest first."""
    group = math.gcd(len(scores), 128)
    if not scores.is_cpu or len(scores) < group * count:
        top = scores.topk(min(count, len(scores)))
        return top.indices.tolist(), top.values.tolist()
    # They lie in the groups with the highest maxima, and maxima are much cheaper than topk.
    groups = scores.view(-1, group)
    chosen = groups.amax(1).topk(count).indices
    top = groups[chosen].flatten().topk(count)
    starts = chosen.tolist()
    return [starts[i // group] * group + i % group for i in top.indices.tolist()], top.values.tolist()


def logprobs_of(logits: torch.Tensor, token: int, count: int) -> Logprobs:
    values = logits.log_softmax(0)
    top = values.topk(min(count, len(values)))
    return Logprobs(float(values[token]), tuple(zip(top.indices.tolist(), top.values.tolist(), strict=True)))
