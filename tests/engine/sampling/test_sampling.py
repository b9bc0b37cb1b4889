import hashlib
import math

import pytest
import torch
from scipy import stats
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from engine.cpu.library import load_kernels
from engine.cpu.sampler import CpuSampler
from engine.messages import Sampling
from engine.sampling.gumbel_noise import noise, noise_keys
from engine.sampling.logits_processors import SamplingRow
from engine.sampling.sampler import Sampler
from engine.sampling.self_check import disagreement
from tests.support.sampling import adjusted_logits, assert_samples_as_torch_does

CPU = torch.device("cpu")


@pytest.fixture(params=["torch", "kernel"])
def sampler(request):
    return Sampler(CPU) if request.param == "torch" else CpuSampler(load_kernels("float32"))


def test_noise_is_gumbel_and_independent_across_seeds_positions_and_tokens():
    rows = torch.stack([noise(seed, position, 20000, CPU) for seed in (0, 1, -1) for position in (7, 8)])
    assert stats.kstest(rows.flatten(), "gumbel_r").pvalue > 0.01
    shifted = torch.cat([rows[:, 1:], rows[:1, :-1]])
    assert (torch.corrcoef(shifted) - torch.eye(7)).abs().max() < 0.03
    assert torch.equal(noise(1, 8, 500, CPU), rows[3, :500])  # whatever the padding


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
def test_picks_have_the_distribution_that_transformers_samples_from(sampler, options, warpers):
    logits = torch.linspace(0, 2, 12)[torch.randperm(12, generator=torch.Generator().manual_seed(0))]
    warped = logits[None] / 0.7
    for warper in warpers:
        warped = warper(None, warped)
    expected = warped[0].double().softmax(0) * 3000
    places = [SamplingRow(Sampling(0.7, seed=seed, **options), [0] * 3, 3) for seed in range(3000)]
    counts = torch.bincount(sampler.best(logits.repeat(3000, 1), places, 1)[0][:, 0], minlength=12)
    assert counts[expected == 0].sum() == 0
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.001


def test_penalties_bias_and_min_tokens(sampler):
    options = Sampling(
        presence_penalty=0.5,
        frequency_penalty=0.25,
        repetition_penalty=2,
        logit_bias=((3, 1.0),),
        min_tokens=3,
        stop_token_ids=frozenset({4}),
    )
    logits = torch.tensor([[-1.0, 4, 1, 1, 1]] * 3)
    places = [
        SamplingRow(options, [0, 1], 1, [1]),
        SamplingRow(Sampling(), [0, 1], 1, mask=bytes([0b00101])),
        SamplingRow(options, [0, 1], 1, [~1, ~0]),  # placeholders for 1 and 2
    ]
    assert adjusted_logits(sampler, logits, places, torch.tensor([2, 1])).tolist() == [
        [-2, 1, 1, 2, -math.inf],
        [-1, -math.inf, 1, -math.inf, -math.inf],
        [-2, 1, -0.25, 2, 1],
    ]


def test_a_pick_is_the_highest_logit_plus_the_seeds_noise(sampler):
    logits = torch.randn(40, 1000, generator=torch.Generator().manual_seed(0))
    places = [SamplingRow(Sampling(0.8, seed=row), [0] * 5, 2, [1] * (row % 3)) for row in range(40)]
    noisy = [logits[row] / 0.8 + noise(row, 5 + row % 3, 1000, CPU) for row in range(40)]
    assert torch.equal(sampler.best(logits, places, 3)[0], torch.stack(noisy).topk(3).indices)


@pytest.mark.parametrize("flags", [(), ("-DLANES=4",)], ids=["native", "portable"])
@pytest.mark.parametrize("vocab", [5, 258, 49152])
def test_the_kernel_samples_as_torch_does(vocab, flags):
    assert_samples_as_torch_does(CpuSampler(load_kernels("float32", flags)), vocab)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("broken", [math.nan, math.inf])
def test_logits_that_are_not_finite_show_in_their_own_rows_score(sampler, temperature, broken):
    logits = torch.zeros(2, 100)
    logits[0, 37] = broken
    _, scores = sampler.best(logits, [SamplingRow(Sampling(temperature, top_p=0.9), [0], 1)] * 2, 1)
    assert scores[:, 0].isfinite().tolist() == [False, True]


def test_a_noise_key_is_the_hash_of_its_seed_and_position():
    hashes = [hashlib.blake2b(text, digest_size=8).digest() for text in (b"-7,99", b"-7,100")]
    assert noise_keys(-7, 99, 2) == b"".join(hashes)


@pytest.mark.parametrize(("count", "expected"), [(1, [4]), (5, [4, 90, 0, 1, 2])])
def test_a_tie_goes_to_the_lowest_token(sampler, count, expected):
    logits = torch.zeros(1, 100)
    logits[0, [0, 4, 90]] = torch.tensor([-0.0, 1, 1])
    assert sampler.best(logits, [SamplingRow(Sampling(), [0], 1)], count)[0].tolist() == [expected]


def test_the_self_check_passes_a_sound_sampler(sampler):
    assert disagreement(sampler, 1000) is None


def test_the_self_check_says_what_is_wrong():
    class Forgetful(Sampler):
        def commit(self, tables, slots, tokens, counts):
            pass

    class Broken(Sampler):
        def sample(self, logits, tables, batch, count):
            raise RuntimeError("at 3:1\nout of shared memory")

    assert disagreement(Forgetful(CPU), 1000).endswith("differ from the torch definition with penalties.")
    assert disagreement(Broken(CPU), 1000).endswith("could not run (RuntimeError: out of shared memory).")
