"""The Triton sampler against torch: on a GPU if there is one, else in Triton's interpreter."""

import math

import pytest
import torch

pytest.importorskip("triton")

from engine.cuda.sampler import sampling
from engine.cuda.sampler.sampling import TritonSampler
from engine.messages import Sampling
from engine.sampling.logits_processors import SamplingRow
from engine.sampling.sampler import Sampler
from engine.sampling.self_check import disagreement
from tests.support.sampling import assert_rounds_need_no_host

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from arithmetic on infinite logits

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def best(logits, rules, count):
    places = [SamplingRow(rule, [0], 1) for rule in rules]
    tokens, scores = TritonSampler(DEVICE).best(logits.to(DEVICE), places, count)
    return (tokens.cpu(), scores.cpu()), Sampler(torch.device("cpu")).best(logits, places, count)


def test_the_self_check_passes():
    assert disagreement(TritonSampler(DEVICE), 2100) is None


def test_rounds_need_no_host():
    assert_rounds_need_no_host(TritonSampler(DEVICE), DEVICE)


@pytest.mark.parametrize(
    ("rule", "shape"),
    [
        (Sampling(1.0, top_p=0.7), torch.clone),
        (Sampling(0.1, top_k=70, top_p=0.999), torch.clone),
        (Sampling(2.0, top_k=10, min_p=0.01), torch.clone),
        (Sampling(1.0, top_p=0.6), torch.round),  # Every token that ties with the last one is kept.
        (Sampling(1.0, top_k=3), torch.zeros_like),
        (Sampling(1.0, top_k=100), lambda x: x.masked_fill(x < 1, -math.inf)),  # Fewer are allowed.
    ],
)
def test_truncation_keeps_the_tokens_that_a_sort_keeps(monkeypatch, rule, shape):
    """A small tile makes the search begin in memory, as it does for a flat row of a real vocabulary."""
    monkeypatch.setattr(sampling, "_TILE", 64)
    limits, launch = [], sampling._pick.run
    monkeypatch.setattr(
        sampling._pick, "run", lambda *a, **k: limits.append(a[6][0, 0].int()) or launch(*a, **k)
    )
    logits = shape(torch.randn(1, 300, generator=torch.Generator().manual_seed(0)))
    ours, expected = best(logits, [rule], 2)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
    kept = (logits.max() - logits[0]) / rule.temperature <= limits[0].cpu().view(torch.float32)
    tokens, scores = Sampler(torch.device("cpu")).best(logits, [SamplingRow(rule, [0], 1)], 300)
    assert set(kept.nonzero().flatten().tolist()) == set(tokens[scores.isfinite()].tolist())


def test_ties_and_forbidden_tokens_come_in_the_order_of_their_ids_across_chunks():
    logits = torch.full((2, 2050), -1.0)[:, :2049]  # The last chunk has fewer tokens than are asked for.
    logits[:, [5, 2047, 2048]] = torch.tensor([-0.0, 0.0, 0.0])
    (tokens, _), (expected, _) = best(logits, [Sampling(), Sampling(1.0, top_k=2)], 5)
    assert tokens.tolist() == expected.tolist()
    assert tokens[0].tolist() == [5, 2047, 2048, 0, 1]


@pytest.mark.parametrize("rule", [Sampling(), Sampling(1.0, top_k=4, top_p=0.9)])
def test_logits_that_are_not_finite_give_a_known_token_and_a_score_that_is_not_finite(rule):
    logits = torch.zeros(4, 100)
    logits[0, 37], logits[1, 37], logits[2], logits[3, 37] = math.nan, math.inf, -math.inf, -math.inf
    (tokens, scores), _ = best(logits, [rule] * 4, 1)
    assert scores[:, 0].isfinite().tolist() == [False, False, False, True]
    assert tokens.min() >= 0 and tokens.max() < 100
