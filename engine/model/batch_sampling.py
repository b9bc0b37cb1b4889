"""The rule of `sampling.py` for many rows at once, with one wait for the device."""

import math
from collections.abc import Sequence

import torch

from engine.model import sampling
from engine.model.memory import to_device
from engine.model.sampling import GREEDY_BELOW, Place

Best = tuple[list[int], list[float]]  # tokens and their scores, highest first


def best_of_rows(logits: torch.Tensor, places: Sequence[Place], count: int) -> list[Best]:
    if not places:
        return []
    scores = score_rows(logits, places)
    values, tokens = scores.max(1, keepdim=True) if count == 1 else scores.topk(min(count, scores.shape[1]))
    both = torch.stack([tokens.float(), values], dim=1).tolist()  # float32 holds any token id exactly
    return [(list(map(int, ids)), own) for ids, own in both]


def score_rows(logits: torch.Tensor, places: Sequence[Place]) -> torch.Tensor:
    if any(place.mask is not None or place.sampling.adjusts_logits for place in places):
        logits = torch.stack([sampling.adjust(row, place) for row, place in zip(logits, places, strict=True)])
    rules, vocab, device = [place.sampling for place in places], logits.shape[1], logits.device
    if all(rule.temperature < GREEDY_BELOW for rule in rules):
        return logits
    settings = [
        (
            s.temperature,
            math.log(s.min_p) if s.min_p else -math.inf,
            min(s.top_k, vocab) if s.top_k > 0 else vocab,
            s.top_p if s.top_p < 1 else 2,
        )
        for s in rules
    ]
    temperature, least, top_k, top_p = to_device(settings, device, torch.float32).T[..., None]  # [rows, 1]
    scaled = (logits - logits.amax(1, keepdim=True)) / temperature.clamp_min(GREEDY_BELOW)
    if any(0 < rule.top_k < vocab or rule.top_p < 1 for rule in rules):
        ranked = scaled.sort(1, descending=True).values
        least = least.maximum(ranked.gather(1, top_k.long() - 1))
        probabilities = ranked.masked_fill(ranked < least, -math.inf).softmax(1)
        kept = (probabilities.cumsum(1) - probabilities < top_p).sum(1, keepdim=True)
        least = least.maximum(ranked.gather(1, (kept - 1).clamp_min(0)))
    keys = [sampling.noise_keys(place.sampling.seed, place.position) for place in places]
    first, second = to_device(keys, device, torch.int32).T[..., None]
    noisy = scaled.masked_fill(scaled < least, -math.inf) + sampling.keyed_noise(first, second, vocab, device)
    return torch.where(temperature < GREEDY_BELOW, logits, noisy * temperature)
