"""Holds a faster sampler to the one in torch."""

from itertools import product

import torch

from engine.messages import Sampling
from engine.sampling.batch import POSITION, SLOT, SamplingBatch
from engine.sampling.lease import SlotLease
from engine.sampling.logits_processors import SamplingRow
from engine.sampling.sampler import Sampler
from engine.sampling.tables import COUNT_BITS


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


def adjusted_logits(sampler, logits, places, guessed=None):
    """The logits after masks, biases and penalties, which are the scores of greedy rows."""
    tokens, scores = sampler.best(logits, places, logits.shape[1], guessed)
    return torch.full_like(logits, -torch.inf).scatter_reduce_(1, tokens, scores, "amax")


def assert_rounds_need_no_host(sampler, device="cpu"):
    """Rounds that only `sample` and `commit` give the text that `best` gives from the host's own text."""
    vocab, rounds, reference = 50, 4, Sampler(torch.device("cpu"))
    logits = torch.randn(3, vocab, generator=torch.Generator().manual_seed(0))
    rules = [Sampling(0.5, top_p=0.9, seed=1, frequency_penalty=2.0), Sampling(1.0, seed=2)]
    texts, leases, tables = [[1] * 14, [2, 3]], [SlotLease(), SlotLease()], sampler.tables(vocab)
    slots = [tables.prepare(*each, 2, 2 * rounds) for each in zip(leases, rules, texts, strict=True)]
    sampler.flush(tables)
    # Each row has token 7 on its path and padding after it. The last row is padding too.
    records = [[slot, len(text) + 1, -1, 1, 7, 9] for slot, text in zip(slots, texts, strict=True)]
    records = torch.tensor([*records, [0] * 6], dtype=torch.int32, device=device)
    counts = torch.tensor([2, 2, 0], dtype=torch.int32, device=device)
    for _ in range(rounds):
        picks = sampler.sample(logits.to(device), tables, SamplingBatch(records), 1)[0]
        accepted = torch.cat([torch.full_like(picks, 7), picks, picks], 1).int()
        sampler.commit(tables, records[:, SLOT].contiguous(), accepted, counts)
        records[:, POSITION] += counts
        places = [SamplingRow(rule, text, 2, [7]) for rule, text in zip(rules, texts, strict=True)]
        assert picks[:2].tolist() == reference.best(logits[:2], places, 1)[0].tolist()
        for text, own in zip(texts, accepted.tolist(), strict=False):
            text += own[:2]
    leases[0].mark_counted(len(texts[0]))
    texts[0].append(7)
    tables.prepare(leases[0], rules[0], texts[0], 2, 0)
    sampler.flush(tables)
    assert torch.equal(
        tables.state[0].cpu() & COUNT_BITS, torch.tensor(texts[0][2:]).bincount(minlength=vocab)
    )
