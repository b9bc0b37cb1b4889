"""A whole resident round on the Triton kernels: its text, and that one CUDA graph can hold it."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from engine.cache.batch import UniformRows
from engine.cpu.library import load_kernels
from engine.cpu.tree_walk import CpuTreeWalk
from engine.cuda import graphs
from engine.cuda.decoder import GraphDecoder
from engine.cuda.rounds.tree_walk import TritonTreeWalk
from engine.cuda.sampler.sampling import TritonSampler
from engine.cuda.weight_format import TritonFormat
from engine.lookahead import lookahead_of
from engine.messages import Ask, Budget, NewRequest, Sampling, Step
from engine.model.spec import FINAL, Runtime
from engine.native import loading
from engine.native.resident.draft import DraftProgram
from engine.native.resident.draft_model import ResidentModel
from engine.native.resident.fused import fused_round
from engine.native.resident.tree_lookup import TreeLookup
from engine.native.resident.verify import VerifyProgram
from engine.native.target import NativeTarget
from engine.nn.decoder import Decoder
from engine.sampling.tables import EVERY_STEP
from engine.sampling.tree_walk import TreeWalk
from engine.tree import EMPTY
from engine.tree_shape import TreeShape, paying_shape
from proposers.drafting import drafter
from proposers.heads.autoregressive import ResidentHead
from proposers.heads.mtp import MtpHead
from proposers.heads.vocabulary import DraftLMHead
from tests.engine.cuda import shapes
from tests.engine.cuda.fake_gpu import CapturedRegion
from tests.engine.cuda.small_models import DENSE, DEVICE, ON_A_GPU, model_parts
from tests.engine.cuda.test_without_a_gpu import fake_gpu  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from what padding rows hold

SHAPE = TreeShape((-1, -1, 0, 1, 3), (0, 1, 0, 0, 0))
RUNTIME = Runtime(max_num_batched_tokens=64)


def decoder_of(blocks=8):
    decoder = GraphDecoder(*model_parts(replace(DENSE, max_model_len=128), blocks), 64)
    decoder.sampler = TritonSampler(DEVICE)
    if ON_A_GPU:
        decoder.capture()
    return decoder


@pytest.mark.parametrize(
    "rows",
    [UniformRows(1, SHAPE.parents, 0, 6), UniformRows(3, num_logits=1), UniformRows(0, (-1, -1, 1), 2, 1)],
)
@torch.inference_mode()
def test_a_pass_from_inputs_on_the_device_has_the_bits_of_one_from_spans(rows):
    decoder = decoder_of()
    for stored in decoder.cache.paged:
        stored.normal_()
    lengths, tables = (
        torch.tensor([30, 5], device=DEVICE),
        torch.tensor([[3, 1, 0], [2, 0, 0]], device=DEVICE),
    )
    tokens = torch.arange(2 * len(rows), device=DEVICE).view(2, -1)
    in_a_bucket = decoder.uniform_pass(rows, 2, 3)(tokens, lengths, tables.int()).clone()
    with graphs.recording():
        unpadded = decoder.uniform_pass(rows, 2, 3)(tokens, lengths, tables.int())
    expected = Decoder.uniform_pass(decoder, rows, 2, 3)(tokens, lengths, tables)
    assert torch.equal(in_a_bucket, expected) and torch.equal(unpadded, expected)


@pytest.mark.parametrize("shape", [SHAPE, TreeShape.chain(2), paying_shape(0.6, [0.01] * 31, 5)], ids=len)
def test_the_walk_finds_what_its_definition_does(shape):
    """Siblings differ, and with three picks to choose from, many guesses are right."""
    requests, random = 24, torch.Generator().manual_seed(0)
    picks = torch.randint(3, (requests, 1 + len(shape)), generator=random)
    scores = torch.where(torch.rand(picks.shape, generator=random) < 0.1, -torch.inf, 1.0)
    nodes = (torch.tensor(shape.ranks) + torch.randint(2, (requests, 1), generator=random)) % 5
    trees = torch.cat([torch.randint(1 + shape.depth + 3, (requests, 1), generator=random), nodes], 1)
    lengths = torch.randint(20, 60, (requests,), generator=random)
    max_lengths = lengths + torch.randint(-1, 12, (requests,), generator=random)
    tables = torch.randperm(3 * requests, generator=random).view(-1, 3).int()
    inputs = [each.to(DEVICE) for each in (picks, scores, trees, lengths, max_lengths, tables)]
    ours, expected = (kind(shape, DEVICE)(*inputs) for kind in (TritonTreeWalk, TreeWalk))
    assert all(own is theirs or torch.equal(own, theirs) for own, theirs in zip(ours, expected, strict=True))
    in_c = CpuTreeWalk(shape, load_kernels("float32"))(*(each.cpu() for each in inputs))
    assert all(
        own is theirs or torch.equal(own, theirs.cpu()) for own, theirs in zip(in_c, expected, strict=True)
    )
    assert {0, 1, 2} <= set(expected.counts.tolist()) and not expected.finite.all()


def test_a_fused_round_gives_the_plain_text_and_accepts_a_second_branch(monkeypatch):
    """The draft has the target's weights, but at first a bias misleads it. The last trees are given."""
    monkeypatch.setattr(drafter, "time_passes", lambda *_: {1: 1.0})
    monkeypatch.setattr(loading, "_TIMED_ROWS", (1,))
    sampling, prompt = Sampling(0.7, top_p=0.9, seed=1, presence_penalty=0.1), tuple(range(1, 30))
    target, draft = NativeTarget(decoder_of(), RUNTIME), drafter.Drafter(decoder_of(), RUNTIME)
    target.reset()
    added = Step(tuple(NewRequest(name, prompt, len(prompt), sampling) for name in ("plain", "drafted")))
    plain = [*prompt, *target.step(added).verdicts["plain"].tokens]
    for _ in range(8):
        plain += target.step(Step(trees={"plain": EMPTY})).verdicts["plain"].tokens

    text = plain[:30]
    misled = replace(sampling, logit_bias=((plain[30], -1e4),))
    for own, accepted in ((misled, 0), (sampling, 3)):
        draft.propose([Ask("drafted", 0, tuple(text), len(prompt), own, Budget(0))])
        resident = draft.open_resident(
            [Ask("drafted", len(text), (), len(prompt), own, Budget(0))], TreeShape.chain(3)
        )
        run = target.open_resident(["drafted"], TreeShape.chain(3), [3], [99])
        run.fuse(resident)
        run.launch(None)
        run.wait()
        text += (tokens := run.commit()[0].verdicts["drafted"].tokens)
        assert len(tokens) == 1 + accepted
        run.close()
        resident.close()

    run = target.open_resident(["drafted"], SHAPE, [3], [99])
    right, wrong = plain[35], (plain[35] + 1) % DENSE.vocab_size
    for nodes in (
        [wrong, right, 0, (plain[36] + 1) % DENSE.vocab_size, 0],
        [(plain[37] + 1) % DENSE.vocab_size] * 5,
    ):
        run.launch(np.array([nodes]))
        run.wait()
        text += run.commit()[0].verdicts["drafted"].tokens
    assert text[:38] == plain[:38] and len(text) == 38


def test_work_is_captured_only_once_the_gpu_has_often_waited_for_it(monkeypatch):
    pool, calls, was_idle = object.__new__(graphs.GraphPool), [], iter([True, False, False, False, True])
    graph = SimpleNamespace(replay=lambda: calls.append("replayed"))
    pool.capture = lambda work: (graph, calls.append("captured"))
    monkeypatch.setattr(torch.cuda, "Event", lambda: SimpleNamespace(query=was_idle.__next__, record=bool))
    monkeypatch.setattr(graphs, "_LATE_CALLS_BEFORE_CAPTURE", 2)
    run = pool.replayable(lambda: calls.append("launched"))
    for _ in range(8):
        run()
    assert calls == [*["launched"] * 5, "captured", "replayed", "replayed"]


def head_of(decoder):
    """An MTP head on this decoder, which has a reduced vocabulary and the target's final states."""
    head, norm = object.__new__(MtpHead), decoder.weights.norm
    head.decoder, head._norms, head.vocabulary = decoder, (norm, norm), object.__new__(DraftLMHead)
    head._mix = TritonFormat(decoder.device, decoder.dtype).convert(norm.weight.new_empty(2048, 4096), None)
    head.combine_states = lambda states: states[:, :2048]
    tokens = torch.empty(decoder.spec.vocab_size, dtype=torch.long, device=decoder.device)
    vars(head.vocabulary).update(_size=len(tokens), _scale=2.0, _cap=30.0, _tokens=tokens)
    return ResidentHead(head, [FINAL], shapes.LLAMA.width)


@pytest.mark.parametrize("shape", [SHAPE, TreeShape.chain(3)], ids=["tree", "chain"])
@pytest.mark.parametrize("model_of", [ResidentModel, head_of], ids=["draft model", "head"])
def test_a_whole_round_stays_on_the_device(fake_gpu, monkeypatch, shape, model_of):  # noqa: F811
    device = torch.device("cuda")
    for module in (
        "native.resident.batch",
        "native.resident.passes",
        "native.resident.verify",
        "cuda.rounds.uniform_inputs",
        "native.resident.fused",
        "native.resident.tree_lookup",
        "sampling.tree_walk",
        "cache.hidden_states",
    ):
        monkeypatch.setattr(f"engine.{module}.to_device", _fake_upload)
    target, draft = (
        shapes.empty_decoder(shapes.LLAMA, device),
        shapes.empty_decoder(shapes.DRAFT, device, aux_layers=()),
    )
    for decoder in (target, draft):
        decoder.sampler = TritonSampler(device)
        decoder.sampler.tables(decoder.spec.vocab_size).reserve(0, 1)
    verifying, drafting = VerifyProgram(target, 4, shape), DraftProgram(model_of(draft), 4, shape)
    verifying.batch.needs = drafting.batch.needs = EVERY_STEP
    run_round = fused_round(verifying, drafting, np.arange(3))
    lookup = TreeLookup(lookahead_of(shape, 4), 4, device)
    with graphs.recording():
        run_round()  # as before a capture
    fake_gpu.clear()
    with CapturedRegion(), graphs.recording():
        run_round()
        lookup(verifying.outcome[:, : shape.depth + 3], verifying.trees)
    assert fake_gpu.count("_write_inputs") == 4 and fake_gpu.count("_walk") == 1
    assert fake_gpu.count("_move") == (0 if shape.is_chain else 3)  # keys, values and hidden states
    assert fake_gpu.count("_attend") == fake_gpu.count("_pick") == 4 and fake_gpu.count("count_tokens") == 2


def _fake_upload(values, device, dtype=torch.long):
    return torch.empty(np.shape(values), dtype=dtype, device=device)
