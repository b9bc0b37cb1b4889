"""Holds a faster sampler to the one in torch."""

from itertools import product

import torch

from engine.messages import Sampling
from engine.sampling.logits_processors import SamplingRow
from engine.sampling.sampler import Sampler


def assert_samples_as_torch_does(sampler, vocab, device="cpu"):
    rules = [
        Sampling(temperature=t, top_k=k, top_p=p, min_p=m, seed=seed, frequency_penalty=0.5 * (seed % 2))
        for seed, (t, k, p, m) in enumerate(product([0, 0.7, 1.5], [-1, 5, 9999], [1, 0.6, 1e-9], [0, 0.1]))
    ]
    mask = bytes([0b10110101] * vocab)
    places = [
        SamplingRow(rule, [1, 2, 2], 1, [3] * (n % 3), mask if n % 5 else None)
        for n, rule in enumerate(rules)
    ]
    logits = 3 * torch.randn(len(places), vocab, generator=torch.Generator().manual_seed(0))
    tokens, scores = map(torch.tensor, sampler.fetch(sampler.best(logits.to(device), places, 4)))
    expected_tokens, expected_scores = Sampler(torch.device("cpu")).best(logits, places, 4)
    torch.testing.assert_close(scores, expected_scores, atol=1e-4, rtol=0)
    assert torch.equal(tokens[scores.isfinite()], expected_tokens[scores.isfinite()])
