"""Compares a sampler with the torch definition, on the sampler's own device and at a model's vocabulary."""

import math

import torch

from engine.messages import Sampling
from engine.sampling.lease import SlotLease
from engine.sampling.logits_processors import SamplingRow
from engine.sampling.sampler import Sampler

_COUNT = 8
_TOLERANCE = 1e-3  # The two samplers' logarithms round differently, so closer scores may change places.

# Each case has a name, its parameters, and the deviation of its logits.
_CASES = {
    "tied logits": (Sampling(), 0.0),
    "a temperature": (Sampling(0.8, seed=1), 4.0),
    "top_k": (Sampling(1.0, top_k=5, seed=2), 4.0),
    "top_p": (Sampling(0.7, top_p=0.8, seed=3), 4.0),
    "top_p on a flat row": (Sampling(1.0, top_p=0.5, seed=4), 0.5),
    "top_k, top_p and min_p together": (Sampling(1.2, top_k=40, top_p=0.9, min_p=0.02, seed=5), 4.0),
    "penalties": (Sampling(presence_penalty=0.3, frequency_penalty=0.2, repetition_penalty=1.05), 1.0),
    "a bias and min_tokens": (
        Sampling(logit_bias=((1, 3.0),), min_tokens=9, stop_token_ids=frozenset({2})),
        1.0,
    ),
    "a grammar's mask": (Sampling(1.0, seed=6), 4.0),
    "a logit that is not a number": (Sampling(1.0, top_p=0.9), 4.0),
}


def disagreement(sampler: Sampler, vocab_size: int) -> str | None:
    """Returns a sentence on the first way in which the sampler fails, or None if it passes."""
    try:
        return _compare(sampler, vocab_size)
    except Exception as error:  # A compiler or a driver may raise anything.
        reason = (str(error).strip().splitlines() or [""])[-1].rstrip(".")
        return f"The sampling kernels could not run ({type(error).__name__}: {reason})."


def _compare(sampler: Sampler, vocab: int) -> str | None:
    device, count, names = sampler.device, min(_COUNT, vocab - 1), list(_CASES)
    logits, guessed = _logits(vocab).to(device), torch.tensor([4, 3], device=device)
    text = [0, 1, 3]
    places = [
        SamplingRow(sampling, text, 2, (3, ~0), b"\xb5" * vocab if "mask" in name else None, 0, SlotLease())
        for name, (sampling, _) in _CASES.items()
    ]
    alone = names.index("top_k, top_p and min_p together")
    sampler.batch(sampler.tables(vocab), places, guessed)
    text += [5, 3, 3]  # These tokens reach the penalty state through `commit`.
    tokens, scores = (each.cpu() for each in sampler.best(logits, places, count, guessed))
    first, score = (each.cpu() for each in sampler.best(logits[alone, None], [places[alone]], 1, guessed))
    wanted_tokens, wanted = (each.cpu() for each in Sampler(device).best(logits, places, count + 1, guessed))

    gaps = wanted[:, :-1] - wanted[:, 1:]
    close = (gaps > 0) & (gaps < _TOLERANCE)
    close[:, 1:] |= close[:, :-1].clone()
    wanted_tokens, wanted = wanted_tokens[:, :-1], wanted[:, :-1]
    right = torch.isclose(scores, wanted, rtol=0, atol=_TOLERANCE)
    right &= (tokens == wanted_tokens) | close | wanted.isinf()
    right[-1] = ~scores[-1, 0].isfinite() & (tokens[-1] >= 0) & (tokens[-1] < vocab)
    for name, own in zip(names, right, strict=True):
        if not own.all():
            return f"The sampling kernels differ from the torch definition with {name}."
    if first[0, 0] != tokens[alone, 0] or score[0, 0] != scores[alone, 0]:
        return "The sampling kernels give a row other bits alone than in a batch."
    return None


def _logits(vocab: int) -> torch.Tensor:
    deviations = torch.tensor([deviation for _, deviation in _CASES.values()])
    logits = torch.randn(len(_CASES), vocab, generator=torch.Generator().manual_seed(0)) * deviations[:, None]
    adjusted = [row for row, (sampling, _) in enumerate(_CASES.values()) if sampling.adjusts_logits]
    logits[adjusted, :6] += 12  # The tokens of the text must be among the best for a penalty to show.
    logits[-1, vocab // 2] = math.nan
    return logits
