from itertools import product

import pytest
import torch
from scipy import stats
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from engine.messages import Sampling
from engine.model import sampling
from engine.model.batch_sampling import best_of_rows

CPU = torch.device("cpu")


def test_noise_is_gumbel_and_independent_across_seeds_positions_and_tokens():
    rows = torch.stack(
        [sampling.noise(seed, position, 20000, CPU) for seed in (0, 1, -1) for position in (7, 8)]
    )
    assert stats.kstest(rows.flatten(), "gumbel_r").pvalue > 0.01
    shifted = torch.cat([rows[:, 1:], rows[:1, :-1]])
    assert (torch.corrcoef(shifted) - torch.eye(7)).abs().max() < 0.03
    assert torch.equal(sampling.noise(1, 8, 500, CPU), rows[3, :500])  # whatever the padding


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({}, []),
        ({"top_k": 5}, [TopKLogitsWarper(5)]),
        ({"top_p": 0.6}, [TopPLogitsWarper(0.6)]),
        ({"top_p": 0.8, "top_k": 6}, [TopKLogitsWarper(6), TopPLogitsWarper(0.8)]),
        ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
    ],
)
def test_picks_have_the_distribution_that_transformers_samples_from(options, warpers):
    logits = torch.linspace(0, 2, 12)[torch.randperm(12, generator=torch.Generator().manual_seed(0))]
    warped = logits[None] / 0.7
    for warper in warpers:
        warped = warper(None, warped)
    expected = warped[0].double().softmax(0) * 3000
    picks = [
        sampling.argmax(sampling.score(logits, Sampling(0.7, seed=s, **options), 3)) for s in range(3000)
    ]
    counts = torch.bincount(torch.tensor(picks), minlength=12)
    assert counts[expected == 0].sum() == 0
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.001


def test_penalties_bias_and_min_tokens():
    options = Sampling(
        presence_penalty=0.5,
        frequency_penalty=0.25,
        repetition_penalty=2,
        logit_bias=((3, 1.0),),
        min_tokens=3,
        stop_token_ids=frozenset({4}),
    )
    adjusted = sampling.adjust(torch.tensor([-1.0, 4, 1, 1, 1]), sampling.Place(options, [0, 1], 1, [1]))
    assert adjusted.tolist() == [-2, 1, 1, 2, -float("inf")]


@pytest.mark.parametrize("size", [5, 258, 49152])
def test_best_is_topk(size):
    scores = torch.randn(size, generator=torch.Generator().manual_seed(0))
    top = scores.topk(min(8, size))
    assert sampling.best(scores, 8) == (top.indices.tolist(), top.values.tolist())


def test_many_rows_at_once_follow_the_rule_for_one():
    torch.manual_seed(0)
    rules = [
        Sampling(temperature=t, top_k=k, top_p=p, min_p=m, seed=seed, frequency_penalty=0.5 * (seed % 2))
        for seed, (t, k, p, m) in enumerate(product([0, 0.7, 1.5], [-1, 5, 9999], [1, 0.6, 1e-9], [0, 0.1]))
    ]
    mask = bytes([0b10110101] * 64)
    places = [
        sampling.Place(rule, [1, 2, 2], 1, [7] * (n % 3), mask if n % 5 else None)
        for n, rule in enumerate(rules)
    ]
    logits = 3 * torch.randn(len(places), 512)
    for row, place, (tokens, scores) in zip(logits, places, best_of_rows(logits, places, 2), strict=True):
        alone = sampling.score_at(row, place)
        assert (tokens[0], scores[0]) == (sampling.argmax(alone), pytest.approx(float(alone.max()), abs=1e-4))
