"""The losses that distil the target into a drafter.

Offline training has the target's full logits, and uses `soft_cross_entropy`. Online learning has only the
target's top-k logprobs, and uses `topk_loss`. For an MTP head, both add `state_error`.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from engine.samples import IMPOSSIBLE

STATE_WEIGHT = 2.0  # the weight of `state_error` for a head from `outrider train`
_TARGET_TEMPERATURE = 0.7
_MIN_TEMPERATURE = 0.5  # Below this temperature, only the target's first choice would affect the loss.
_MIN_REMAINDER = 1e-6  # the floor of a probability that is found by subtraction
_MIN_PROBABILITY = 1e-12  # This replaces a probability of 0, which has no logarithm.
_MISS_WEIGHT, _DIVERGENCE_WEIGHT = 1.6, 0.2


def soft_cross_entropy(logits: torch.Tensor, target_logits: torch.Tensor) -> torch.Tensor:
    """Returns the cross entropy with the target's sharpened distribution, summed over the positions."""
    return F.cross_entropy(logits, (target_logits / _TARGET_TEMPERATURE).softmax(1), reduction="sum")


def state_error(states: torch.Tensor, target_states: torch.Tensor, typical: torch.Tensor) -> torch.Tensor:
    """Returns the squared error of a head's hidden states, summed over the positions.

    A head drafts deeper tokens from its own hidden states, so these must stay close to the target's. The
    error is relative to the variance of the `typical` hidden states.
    """
    return (states - target_states).square().mean(1).sum() / typical.var(0).mean().clamp_min(1e-12)


class TargetTopK(NamedTuple):
    """The target's top-k logprobs at each position."""

    tokens: torch.Tensor  # [positions, TOP_TOKENS]
    logprobs: torch.Tensor  # [positions, TOP_TOKENS], before temperature
    temperature: torch.Tensor  # [positions, 1]: the request's temperature

    def part(self, rows: slice) -> "TargetTopK":
        return TargetTopK(*(each[rows] for each in self))


class Distributions(NamedTuple):
    """Two distributions, [positions, TOP_TOKENS + 1]. The last column is all tokens outside the top k."""

    target: torch.Tensor  # the target's probabilities, with 0 for a token that either model lacks
    draft: torch.Tensor  # the drafter's logprobs

    @property
    def normalised_target(self) -> torch.Tensor:
        return self.target / self.target.sum(1, keepdim=True).clamp_min(_MIN_REMAINDER)


def topk_loss(logits: torch.Tensor, top: TargetTopK) -> torch.Tensor:
    """Returns the expected number of rejected draft tokens, plus a little KL divergence.

    Rejections are what costs speed, but their gradient vanishes where the two distributions are far apart.
    """
    both = distributions(logits, top)
    return _MISS_WEIGHT * expected_rejections(both) + _DIVERGENCE_WEIGHT * kl_divergence(both)


def distributions(logits: torch.Tensor, top: TargetTopK) -> Distributions:
    """Returns both distributions at the request's temperature, which is where sampling compares them.

    The temperature is clamped to [0.5, 1]. Below that only the first choice matters, so the target's
    distribution is sharpened and the drafter's stays at 1.
    A token that the drafter lacks (its logit is -inf, or is missing) is left out.
    """
    tokens, logprobs, requested = top
    temperature = requested.clamp(_MIN_TEMPERATURE, 1.0)
    listed = ~(logprobs <= IMPOSSIBLE)
    # To apply the temperature, each token outside the top k is assumed to be as likely as the k-th.
    last = logprobs.where(listed, 0.0).amin(1, keepdim=True)
    unlisted = (1 - logprobs.exp().sum(1, keepdim=True)).clamp_min(0).log()
    target = torch.cat([logprobs / temperature, unlisted + last * (1 / temperature - 1)], dim=1).softmax(1)

    inside = tokens.clamp(0, logits.shape[1] - 1)
    draft = (logits / temperature.where(requested >= _MIN_TEMPERATURE, 1.0)).log_softmax(1).gather(1, inside)
    known = listed & (inside == tokens) & ~draft.isneginf()
    draft = draft.where(known, IMPOSSIBLE)
    others = (1 - draft.exp().sum(1, keepdim=True)).clamp_min(_MIN_REMAINDER).log()
    return Distributions(
        torch.cat([target[:, :-1] * known, target[:, -1:]], dim=1), torch.cat([draft, others], dim=1)
    )


def kl_divergence(both: Distributions) -> torch.Tensor:
    """Returns KL(target || drafter), summed over the positions."""
    return (both.target.xlogy(both.normalised_target) - both.target * both.draft).sum()


def expected_rejections(both: Distributions) -> torch.Tensor:
    """Returns the expected number of positions where the target samples a top-k token that the draft misses.

    With shared Gumbel noise, both sample token i with probability 1 / (sum over j of max(p_j/p_i, q_j/q_i)).
    """
    target = both.normalised_target.clamp_min(_MIN_PROBABILITY).log()
    draft = both.draft.clamp_min(math.log(_MIN_PROBABILITY))
    ratios = torch.maximum(target[:, None] - target[:, :-1, None], draft[:, None] - draft[:, :-1, None])
    agreed = (-ratios.logsumexp(2)).exp()
    return (both.target[:, :-1] - both.target.sum(1, keepdim=True) * agreed).sum()
