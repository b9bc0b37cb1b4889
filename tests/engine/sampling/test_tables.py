"""Requests' state in a sampler: that it follows their text, and that it is given back."""

import gc
import random

import numpy as np
import pytest
import torch

from engine.cache.block_pool import BlockPool
from engine.cache.block_table import BLOCK_TOKENS
from engine.cpu.library import load_kernels
from engine.cpu.sampler import CpuSampler
from engine.messages import Ask, Budget, NewRequest, Sampling
from engine.native.scheduler import Scheduler
from engine.native.verification import verify
from engine.sampling.batch import SamplingBatch
from engine.sampling.gumbel_noise import noise
from engine.sampling.lease import MAX_NOISE_POSITIONS, SlotLease
from engine.sampling.logits_processors import SamplingRow
from engine.sampling.sampler import Sampler
from engine.sampling.tables import RING
from engine.tree import EMPTY, Tree
from proposers.drafting.candidates import CandidateBatch
from proposers.drafting.state import DraftState
from tests.support.sampling import adjusted_logits, assert_rounds_need_no_host

CPU, VOCAB = torch.device("cpu"), 21
PENALISED = Sampling(repetition_penalty=1.3)


@pytest.fixture(params=["torch", "kernel"])
def sampler(request):
    return Sampler(CPU) if request.param == "torch" else CpuSampler(load_kernels("float32"))


def one_by_one(logits, place):
    """The penalties from the whole text, with one float32 operation at a time."""
    s, x, tokens = place.sampling, logits.numpy().copy(), [*place.text, *place.path]
    output, repetition = tokens[place.prompt_length :], np.float32(s.repetition_penalty)
    amounts = dict(s.logit_bias) | dict.fromkeys(
        s.stop_token_ids if len(output) < s.min_tokens else (), -np.inf
    )
    for token in amounts.keys() & range(VOCAB):
        x[token] += np.float32(amounts[token])
    for token in set(tokens):
        x[token] = x[token] / repetition if x[token] > 0 else x[token] * repetition
    for token in set(output):
        x[token] -= np.float32(s.presence_penalty)
    for token in output:
        x[token] -= np.float32(s.frequency_penalty)
    return x.tolist()


def test_penalties_from_state_have_the_bits_of_penalties_from_the_whole_text(sampler):
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)

    def tokens(most):
        return rng.choices(range(VOCAB), k=rng.randint(0, most))

    def request():
        sampling = Sampling(
            presence_penalty=rng.choice([0, 0.3]),
            frequency_penalty=rng.choice([0, 0.1, -0.7]),
            repetition_penalty=rng.choice([1, 1.1, 0.9]),
            logit_bias=tuple((token, rng.gauss(0, 1)) for token in rng.choice([[], [*tokens(3), VOCAB]])),
            min_tokens=rng.choice([0, 12]),
            stop_token_ids=frozenset([*tokens(2), VOCAB + 1]),
        )
        return sampling, [0, 1, 2, *tokens(9)], SlotLease()

    requests = [request()]
    for _ in range(60):
        places = [
            SamplingRow(sampling, text, 3, tokens(4), lease=lease)
            for sampling, text, lease in rng.sample(requests, min(4, len(requests)))
            for _ in range(2)
        ]
        logits = 3 * torch.randn(len(places), VOCAB, generator=generator)
        assert adjusted_logits(sampler, logits, places).tolist() == list(map(one_by_one, logits, places))
        for _, text, _ in requests:
            text += tokens(4)
        rng.choice(requests)[2].release()
        requests = [*rng.sample(requests, min(6, len(requests))), request()]


def test_the_noise_follows_a_text_around_the_ring_and_across_jumps(sampler):
    sampling, text, lease = Sampling(1.0, seed=3, cut_tokens=5), [0], SlotLease()
    for new in [1, 14, 1, 3, RING - 25, 4, 9, 3 * RING, 2]:
        text += [0] * new
        places = [SamplingRow(sampling, text, 1, skipped=n, lease=lease) for n in (0, 1, MAX_NOISE_POSITIONS)]
        expected = [noise(3, place.position + 5, VOCAB, CPU).topk(4).indices.tolist() for place in places]
        assert sampler.best(torch.zeros(3, VOCAB), places, 4)[0].tolist() == expected


def test_rounds_need_no_host(sampler):
    assert_rounds_need_no_host(sampler)


def test_the_definition_off_a_cpu_gives_the_same_picks_and_reads_no_tensor():
    class OffCpu(torch.Tensor):
        is_cpu = False

    sampler, mask = Sampler(CPU), b"\xf7" * 3
    rule = Sampling(0.9, 0.8, 9, 0.01, 1, 0.2, 0.3, 1.2, ((4, 2.0),), 5, frozenset({5}))
    places = [SamplingRow(rule, [1, 2, 2], 1, [2, ~0], mask), SamplingRow(Sampling(), [1], 1)]
    tables, logits = sampler.tables(VOCAB), torch.linspace(2, 0, VOCAB).repeat(2, 1)
    batch = sampler.batch(tables, places, torch.tensor([6]))
    picks = sampler.sample(logits.as_subclass(OffCpu), tables, batch, 8)
    torch.testing.assert_close(picks, sampler.sample(logits, tables, batch, 8))

    # A tensor on the meta device has no contents, so reading it or taking a shape from it raises.
    tables.slots, tables.state = tables.slots.to("meta"), tables.state.to("meta")
    batch = SamplingBatch(batch.records.to("meta"), batch.masks.to("meta"), batch.guessed.to("meta"))
    tokens, _ = sampler.sample(logits.to("meta"), tables, batch, 8)
    sampler.commit(tables, batch.records[:, 0], tokens, batch.records[:, 3])
    assert tokens.shape == (2, 8)


def test_memory_is_taken_only_for_penalties_and_the_generation_tells_when_it_moves():
    sampler = Sampler(CPU)
    tables, leases = sampler.tables(VOCAB), [SlotLease() for _ in range(100)]
    sampler.best(torch.zeros(1, VOCAB), [SamplingRow(Sampling(1.0, top_p=0.5), [1], 1)], 1)
    assert len(tables.state) == 0
    seen = set()
    for lease in leases:
        tables.prepare(lease, PENALISED, [1], 1, 0)
        seen.add((tables.generation, len(tables.slots), len(tables.state)))
    assert len({generation for generation, *_ in seen}) == len(seen)
    assert len(tables.state) == 128
    generation = tables.generation
    leases.clear()
    for _ in range(100):
        leases.append(SlotLease())
        tables.prepare(leases[-1], PENALISED, [1], 1, 0)
    assert tables.generation == generation


def test_tokens_staged_for_a_released_slot_do_not_reach_its_next_request():
    sampler, lease = Sampler(CPU), SlotLease()
    for text in ([1], [1, 2]):
        sampler.tables(VOCAB).prepare(lease, PENALISED, text, 1, 0)
    lease.release()
    place, logits = SamplingRow(PENALISED, [3], 1), torch.ones(1, VOCAB)
    assert adjusted_logits(sampler, logits, [place]).tolist() == [one_by_one(logits[0], place)]


def test_the_target_gives_back_the_state_of_preempted_and_dropped_requests():
    sampler, scheduler = Sampler(CPU), Scheduler(BlockPool(3, False), 256, 4, 1000)

    def step():
        works, preempted = scheduler.schedule(dict.fromkeys("ab", EMPTY))
        outputs = verify(works, torch.zeros(len(works), VOCAB), sampler, lambda picks: None)
        for work, output in zip(works, outputs, strict=True):
            work.request.tokens += output.tokens
            scheduler.commit(work, output.path)
        return preempted

    for name in "ab":
        scheduler.add(NewRequest(name, (1,) * BLOCK_TOKENS, BLOCK_TOKENS, PENALISED))
    first, second = scheduler.waiting.values()
    assert not step() and first.lease.taken and second.lease.taken
    assert step() == ["b"] and first.lease.taken and not second.lease.taken
    scheduler.drop("a")
    assert not first.lease.taken


def test_a_chain_that_is_deeper_than_the_ring_is_cut():
    scheduler = Scheduler(BlockPool(40, False), 1024, 4, 1000)
    scheduler.add(NewRequest("a", (1,), 1, Sampling(1.0)))
    ((prefill,), _) = scheduler.schedule({})
    prefill.request.tokens.append(1)
    scheduler.commit(prefill, ())
    works, _ = scheduler.schedule({"a": Tree.chain([3] * RING)})
    logits = torch.zeros(works[0].span.num_logits, VOCAB).index_fill_(1, torch.tensor([3]), 100)
    (output,) = verify(works, logits, Sampler(CPU), lambda picks: None)
    assert output.tokens == [3] * (MAX_NOISE_POSITIONS + 1)


def test_a_forgotten_draft_gives_back_its_state_with_no_garbage_collection():
    sampler, pool = Sampler(CPU), BlockPool(4, False)

    def draft_once():
        draft = DraftState(Ask("r", 0, (1, 2), 2, PENALISED, Budget(2)), None, pool, False)
        candidates = CandidateBatch(sampler)
        candidates.add([(draft, draft.root)], torch.zeros(1, VOCAB))
        candidates.synchronize()
        assert draft.lease.taken and draft.root.at(0).parent is draft.root

    gc.disable()
    try:
        for _ in range(3):
            draft_once()
    finally:
        gc.enable()
    assert len(sampler.tables(VOCAB).state) == 1
