"""A whole resident round on the Triton kernels: its text, and that one CUDA graph can hold it."""

from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from engine.cache.batch import UniformRows
from engine.cuda.decoder import GraphDecoder
from engine.cuda.sampler.sampling import TritonSampler
from engine.messages import Ask, Budget, NewRequest, Sampling, Step
from engine.model.spec import Runtime
from engine.native import loading
from engine.native.resident.draft import DraftProgram
from engine.native.resident.verify import VerifyProgram
from engine.native.target import NativeTarget
from engine.nn.decoder import Decoder
from engine.sampling.tables import EVERY_STEP
from engine.tree import EMPTY
from engine.tree_shape import TreeShape
from proposers.drafting import drafter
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
    ours = decoder.uniform_pass(rows, 2, 3)(tokens, lengths, tables.int())
    assert torch.equal(ours, Decoder.uniform_pass(decoder, rows, 2, 3)(tokens, lengths, tables))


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


@pytest.mark.parametrize("shape", [SHAPE, TreeShape.chain(3)], ids=["tree", "chain"])
def test_a_whole_round_stays_on_the_device(fake_gpu, monkeypatch, shape):  # noqa: F811
    device = torch.device("cuda")
    for module in (
        "native.resident.batch",
        "native.resident.passes",
        "native.resident.verify",
        "cuda.uniform_inputs",
    ):
        monkeypatch.setattr(f"engine.{module}.to_device", _fake_upload)
    target, draft = (
        shapes.empty_decoder(spec, device, aux_layers=()) for spec in (shapes.LLAMA, shapes.DRAFT)
    )
    for decoder in (target, draft):
        decoder.sampler = TritonSampler(device)
        decoder.sampler.tables(decoder.spec.vocab_size).reserve(0, 1)
    verifying, drafting = VerifyProgram(target, 4, shape), DraftProgram(draft, 4, shape)
    verifying.batch.needs = drafting.batch.needs = EVERY_STEP

    def run_round():
        verifying.nodes[:] = drafting.passes.run()
        drafting.advance(*verifying.verify())

    run_round()  # as before a capture
    fake_gpu.clear()
    with CapturedRegion():
        run_round()
    assert fake_gpu.count("_attend") == fake_gpu.count("_pick") == 4 and fake_gpu.count("count_tokens") == 2


def _fake_upload(values, device, dtype=torch.long):
    return torch.empty(np.shape(values), dtype=dtype, device=device)
