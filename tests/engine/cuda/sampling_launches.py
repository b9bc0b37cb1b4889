"""Launches each of the sampler's kernels once, for the test that compiles them."""

import torch

from engine.cuda.sampler.sampling import TritonSampler
from engine.messages import Sampling
from engine.sampling.lease import SlotLease
from engine.sampling.logits_processors import SamplingRow

VOCAB = 128_256


def launch_all(device):
    sampler, sampling = TritonSampler(device), Sampling(0.7, top_p=0.9, repetition_penalty=1.1)
    text, lease = [1, 2], SlotLease()
    sampler.tables(VOCAB).prepare(lease, sampling, text, 1, 1)
    text.append(3)
    sampler.best(torch.zeros(1, VOCAB, device=device), [SamplingRow(sampling, text, 1, (4,), lease=lease)], 8)
