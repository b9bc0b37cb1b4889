"""The trainable copy of a drafter, and the overlay through which it serves."""

import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace as changed
from safetensors.torch import save_file

from engine.cache.batch import Span
from engine.errors import ConfigError
from engine.loader import overlay
from engine.loader.overlay import save_overlay
from engine.loader.tokenizer import load_tokenizer
from engine.messages import HiddenStates, Sampling
from engine.model.spec import FINAL, DraftSpec, Runtime
from engine.native.loading import load_decoder, load_target
from engine.samples import IMPOSSIBLE, TOP_TOKENS, TrainingSample
from proposers.heads.mtp import MtpHead
from proposers.mtp import TRAINED_FORMAT, TRAINED_VERSION
from proposers.registry import parse_live_config
from proposers.training.losses import TargetTopK, distributions, expected_rejections, kl_divergence, topk_loss
from proposers.training.offline.new_head import initial_weights, layer_config
from proposers.training.online import packing
from proposers.training.online.learnable import check_learnable
from proposers.training.online.stochastic_rounding import round_to_dtype
from proposers.training.online.student import Student
from proposers.training.optimiser import Optimiser
from tests.support import heads
from tests.support.drafts import run_unchanged
from tests.support.engine import Engine
from tests.support.gguf_files import write_gguf
from tests.support.models import SMALL_GEMMA4, VOCAB, random_prompts, spec_of, stock_greedy, stock_logits

EXACT = Runtime(dtype="float32", cpu_kernels=False, kv_cache_tokens=128)
(SHARED,) = random_prompts(1, 15, 15, seed=5)
PROMPTS = tuple(
    sorted([*(SHARED + own for own in random_prompts(2, 3, 8)), *random_prompts(1, 9, 9, seed=1)])
)
ANSWER = 12


def samples_of(target):
    samples = []
    for prompt, answer in zip(PROMPTS, stock_greedy(target, PROMPTS, ANSWER), strict=True):
        tokens = prompt + answer
        top = stock_logits(target, tokens)[len(prompt) - 1 : -1].log_softmax(1).topk(TOP_TOKENS)
        rows = heads.stock_states(target, tokens[:-1], [FINAL])
        states = HiddenStates({"": len(rows)}, "float32", rows.view(torch.uint8).numpy())
        packed = top.indices.int().numpy().tobytes(), top.values.numpy().tobytes()
        samples.append(TrainingSample(tokens, len(prompt), Sampling(), *packed, states))
    return samples


@pytest.fixture(scope="module")
def samples(tiny):
    return samples_of(tiny(seed=1))


def opened(target, config, runtime=EXACT, give_way=lambda: None):
    (options,) = parse_live_config({"speculative_config": config})
    spec = options.describe(spec_of(target), load_tokenizer(target))
    return Student(spec, runtime, give_way), spec


def draft(tiny, model, *args, **options):
    return opened(tiny(seed=1), {"model": str(model)}, *args, **options)


@torch.inference_mode()
def served(spec, samples, runtime):
    """The logits of the drafter that serves, for each lesson by itself."""
    rows, head = [], MtpHead(spec, runtime) if spec.aux_layers else None
    decoder = head.decoder if head else load_decoder(spec.model, runtime)
    for sample in samples:
        tokens = sample.tokens[bool(head) : -1]
        spans = [Span(tokens, range(4), 0, len(tokens), num_logits=ANSWER)]
        states = torch.tensor(sample.states.data).view(torch.float32)[:-1]
        rows.append(head.forward(spans, decoder.embed(spans), states)[0] if head else decoder.forward(spans))
    return torch.cat(rows)


@torch.no_grad()
def learned(student, samples):
    """The logits of the student's averaged weights, with the samples sorted by their tokens."""
    with student._optimiser.averaged():
        states = [student._forward(batch)[0] for batch in student._batches(samples)]
        return torch.cat(list(map(student._model.logits, states)))


def check_serves_as_it_learns(student, spec, samples, folder):
    before = learned(student, samples)
    torch.testing.assert_close(before, served(spec, samples, EXACT), atol=2e-4, rtol=0)
    losses = [student.step(samples) for _ in range(3)]
    assert losses[2] < losses[1] < losses[0]
    save_overlay(student.tensors(), folder)
    after = served(spec, samples, replace(EXACT, overlay=str(folder)))
    torch.testing.assert_close(learned(student, samples), after, atol=2e-4, rtol=0)
    assert not torch.allclose(before, after, atol=0.01)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        *(
            (each, {})
            for each in ("llama", "phi3", "gpt2", "gpt_oss", "mixtral", "deepseek_v3", "gemma4_text")
        ),
        ("gemma3_text", {"tie_word_embeddings": True}),
        ("gemma4_text", SMALL_GEMMA4),
    ],
)
def test_a_draft_and_its_copy_agree_before_and_after_learning(tiny, samples, tmp_path, architecture, changes):
    student, spec = draft(tiny, tiny(architecture, **changes))
    check_serves_as_it_learns(student, spec, samples, tmp_path)
    assert not any(
        part in key for key in student.tensors() for part in ("embed_tokens", "lm_head", ".experts.")
    )


def trained_head(target, folder):
    """In the format of `outrider train`, and knowing every second token."""
    torch.manual_seed(0)
    layer = layer_config(spec_of(target))
    weights = initial_weights(layer, torch.ones(1, heads.WIDTH)) | {"vocabulary": torch.arange(0, VOCAB, 2)}
    folder.mkdir()
    save_file({f"mtp.{key}": value for key, value in weights.items()}, folder / "model.safetensors")
    made_for = {"width": heads.WIDTH, "vocab_size": VOCAB, "layers": 2}
    config = {"format": TRAINED_FORMAT, "version": TRAINED_VERSION, "target": made_for, "layer": layer}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize("kind", ["own", "fp8", "qwen", "trained"])
def test_a_head_and_its_copy_agree_before_and_after_learning(tiny, samples, tmp_path, kind):
    target, config = tiny(seed=1), {"method": "mtp"}
    if kind == "trained":
        config["model"] = trained_head(target, tmp_path / "head")
    elif kind == "qwen":
        hybrid = tiny("qwen3_5_text", layer_types=["linear_attention"] * 2 + ["full_attention"])
        target = heads.with_qwen_mtp(hybrid, hybrid, tmp_path / "target")
    else:
        target = heads.with_mtp(target, tmp_path / "target")
    if kind == "fp8":
        config["model"], _ = heads.in_fp8(target, tmp_path, (32, 32))
    student, spec = opened(target, config)
    check_serves_as_it_learns(student, spec, samples, tmp_path / "version")
    assert all(("mtp." in key or "layers.2." in key) for key in student.tensors())
    assert math.isnan(student.step([changed(samples[0], states=None)]))


@pytest.mark.parametrize("method", ["draft_model", "mtp"])
def test_a_learned_version_is_accepted_more_often_and_changes_no_text(tiny, samples, tmp_path, method):
    target = tiny(seed=1)
    model = heads.with_mtp(target, tmp_path / "head") if method == "mtp" else tiny()
    config = {"method": method, "model": model}
    student, _ = opened(target, config)
    for _ in range(40):
        student.step(samples)
    save_overlay(student.tensors(), tmp_path / "version")
    before = Engine(target, config).run(PROMPTS, 2 * ANSWER, depth=3)
    after = run_unchanged(
        Engine(target, config | {"weights": str(tmp_path / "version")}), PROMPTS, 2 * ANSWER, 3
    )
    was, now = (sum(o.ending.acceptance.accepted_tokens for o in outputs) for outputs in (before, after))
    assert now > was + ANSWER


@pytest.fixture(scope="module")
def version(tiny, samples, tmp_path_factory):
    """A learned version of `tiny()`, and its logits."""
    student, _ = draft(tiny, tiny())
    for _ in range(10):
        student.step(samples)
    save_overlay(student.tensors(), folder := tmp_path_factory.mktemp("version"))
    return str(folder), learned(student, samples)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_rounded_drafts_take_the_overlay_and_keep_it_out_of_their_cache(tiny, samples, version, quantization):
    spec, (folder, learned) = DraftSpec(spec_of(tiny()), spec_of(tiny())), version
    runtime = Runtime(quantization=quantization, kv_cache_tokens=128)
    first, plain, again, plain_again = (
        served(spec, samples, replace(runtime, overlay=each)) for each in (folder, None, folder, None)
    )
    assert torch.equal(first, again) and torch.equal(plain, plain_again)
    assert (first - learned).norm() < 0.5 * (plain - learned).norm()
    assert (plain - served(spec, samples, EXACT)).norm() < 0.5 * (plain - learned).norm()


def test_small_changes_to_a_gguf_draft_survive_its_return_to_blocks(tiny, samples, tmp_path):
    write_gguf(path := tmp_path / "draft.gguf", tiny(), {"_proj": "Q8_0"})
    runtime = Runtime(quantization="auto", kv_cache_tokens=128)
    student, spec = draft(tiny, path, runtime)
    before = learned(student, samples)
    torch.testing.assert_close(before, served(spec, samples, EXACT), atol=2e-4, rtol=0)
    student.step(samples)  # it moves a weight by far less than half a step of int8
    save_overlay(student.tensors(), tmp_path)
    meant = (learned(student, samples) - before).flatten()
    got = served(spec, samples, replace(runtime, overlay=str(tmp_path))) - served(spec, samples, runtime)
    assert 0.8 < got.flatten() @ meant / (meant @ meant) < 1.2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("change", [0.0, 1e-4, -1e-4])
def test_narrowing_keeps_a_small_change_on_average(dtype, change):
    narrow = round_to_dtype(torch.full((100_000,), 0.75 + change), dtype, torch.Generator().manual_seed(0))
    assert narrow.dtype == dtype and len(narrow.unique()) == 1 + bool(change)
    assert narrow.double().mean() - 0.75 == pytest.approx(change, rel=0.1)


def test_a_version_is_no_wider_than_the_drafter_that_serves(tiny):
    tensors = draft(tiny, tiny(), Runtime(dtype="bfloat16"))[0].tensors()
    assert {each.dtype for key, each in tensors.items() if key.startswith("model.")} == {torch.bfloat16}


def test_a_copy_starts_from_a_version_and_can_be_reset(tiny, samples, version, tmp_path):
    student, spec = draft(tiny, tiny(), replace(EXACT, overlay=version[0]))
    with pytest.raises(ConfigError, match="cannot be read"):
        student.reset(str(tmp_path))
    assert torch.equal(learned(student, samples), version[1])
    student.step(samples)
    student.reset(None)
    fresh, _ = draft(tiny, tiny())
    assert [student.step(samples) for _ in range(2)] == [fresh.step(samples) for _ in range(2)]
    as_target = load_target(spec.model, replace(EXACT, overlay=version[0]))
    assert torch.equal(as_target.weights.norm.weight, load_target(spec.model, EXACT).weights.norm.weight)


@pytest.mark.parametrize(
    ("model", "damage", "message"),
    [
        ({}, lambda data: data[:-9], "cannot be read"),
        ({}, lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum is wrong"),
        ({}, lambda data: data.replace(b'"version":"1"', b'"version":"7"'), "version 7"),
        ({"seed": 1}, bytes, "same shape with other weights"),
        ({"intermediate_size": 96}, bytes, "not made for .* has the shape"),
        ({"architecture": "gpt2"}, bytes, "not made for .* which has no"),
    ],
)
def test_a_damaged_or_foreign_overlay_is_refused(tiny, version, tmp_path, model, damage, message):
    (tmp_path / overlay.FILE).write_bytes(damage(Path(version[0], overlay.FILE).read_bytes()))
    with pytest.raises(ConfigError, match=message):
        load_decoder(spec_of(tiny(**model)), replace(EXACT, overlay=str(tmp_path)))


def test_a_shared_prefix_is_read_once_and_several_passes_teach_what_one_does(tiny, samples, monkeypatch):
    def rows():
        return [len(pack.tree) for pack in packing.micro_batches(samples, False, VOCAB, torch.device("cpu"))]

    def losses():
        student, _ = draft(tiny, tiny())
        return [student.step(samples) for _ in range(3)]

    assert rows() == [sum(len(sample.tokens) - 1 for sample in samples) - len(SHARED)]
    together = losses()
    monkeypatch.setattr(packing, "MAX_ROWS", 40)
    assert len(rows()) == 3
    assert losses() == pytest.approx(together, rel=1e-4)


def test_a_head_shares_no_rows_between_lessons_that_were_cut(samples):
    cut = [changed(sample, sampling=Sampling(cut_tokens=3)) for sample in samples]
    (whole,), (apart,) = (
        packing.micro_batches(each, True, VOCAB, torch.device("cpu")) for each in (samples, cut)
    )
    assert len(apart.tree) - len(whole.tree) == len(SHARED) - 1


def test_a_step_that_is_not_finite_changes_nothing(tiny, samples):
    student, _ = draft(tiny, tiny())
    before = learned(student, samples)
    broken = changed(samples[0], packed_logprobs=torch.full((ANSWER, TOP_TOKENS), math.nan).numpy().tobytes())
    assert math.isnan(student.step([broken, *samples])) and math.isnan(student.step([]))
    assert torch.equal(learned(student, samples), before)
    assert student.step(samples) > student.step(samples)


def test_it_gives_way_at_every_product_in_both_directions(tiny, samples):
    calls = []
    student, _ = draft(tiny, tiny(), give_way=lambda: calls.append(torch.is_grad_enabled()))
    calls.clear()
    student.step(samples)
    forward, backward, optimiser = [True] * 2 * 7, [False] * 2 * 7, [True] * 2
    assert calls == forward + [True, False] * 2 + backward + optimiser  # the logits come in two parts


@pytest.mark.parametrize("temperature", [0.7, 1.0, 1.5])
def test_the_loss_is_least_for_the_targets_own_logits(temperature):
    logits = 4 * torch.randn(6, 300, generator=torch.Generator().manual_seed(0))
    logprobs, tokens = logits.log_softmax(1).topk(TOP_TOKENS)
    target_topk = TargetTopK(tokens, logprobs, torch.full((6, 1), temperature))
    assert abs(topk_loss(logits, target_topk)) < 0.02
    assert min(topk_loss(logits * scale, target_topk) for scale in (0.7, 1.4)) > 0.1


@pytest.mark.parametrize("filling", [-math.inf, IMPOSSIBLE])
def test_tokens_that_either_side_lacks_are_left_out_of_the_loss(filling):
    logits = torch.tensor([[0.0, -math.inf, 0.0]] * 2, requires_grad=True)
    tokens, wanted = (
        torch.tensor([[0, 1, 9, 0], [1, 9, 0, 0]]),
        torch.tensor([[0.5, 0.25, 0.25, 0], [0.5, 0.5, 0, 0]]),
    )
    both = distributions(logits, TargetTopK(tokens, wanted.log().clamp_min(filling), torch.ones(2, 1)))
    for part, value, slope in ((kl_divergence, 0.5 * math.log(2), 0.25), (expected_rejections, 0.25, 0.125)):
        assert part(both).item() == pytest.approx(value)
        (gradient,) = torch.autograd.grad(part(both), logits, retain_graph=True)
        torch.testing.assert_close(gradient, torch.tensor([[-slope, 0, slope], [0, 0, 0]]))
    short = TargetTopK(tokens[:1], torch.tensor([[math.log(0.5), *[filling] * 3]]), torch.ones(1, 1))
    assert abs(topk_loss(logits[:1], short)) < 1e-6


@pytest.mark.parametrize("temperature", [0.7, 1.0])
def test_the_expected_misses_are_those_of_sampling_with_shared_noise(temperature):
    generator = torch.Generator().manual_seed(0)
    target, error = 2 * torch.randn(2, 3, TOP_TOKENS, generator=generator)
    own = target + 0.7 * error
    logprobs, tokens = target.log_softmax(1).topk(TOP_TOKENS)
    expected = expected_rejections(
        distributions(own, TargetTopK(tokens, logprobs, torch.full((3, 1), temperature)))
    )
    noise = -torch.empty(50_000, *target.shape).exponential_(generator=generator).log()
    wanted, guessed = ((logits / temperature + noise).argmax(2) for logits in (target, own))
    assert 0.5 < expected.item() == pytest.approx((wanted != guessed).sum().item() / len(noise), abs=0.015)


def test_the_average_smooths_the_steps_and_is_not_trained_from():
    weight = torch.zeros(1, requires_grad=True)
    optimiser = Optimiser([weight], (0.5, 0.98), keep_average=True)
    seen = []
    for step in range(200):
        weight.grad = torch.tensor([(-1.0) ** step])
        optimiser.step(1.0)
        own = weight.item()
        with optimiser.averaged():
            seen.append((own, weight.item()))
        assert weight.item() == own
    own, average = torch.tensor(seen[-20:]).T
    assert average.std() < 0.1 * own.std() and abs(average.mean() - own.mean()) < 0.02


def test_what_cannot_learn_is_refused_without_torch(tiny):
    plain, hybrid = spec_of(tiny()), spec_of(tiny("qwen3_5_text"))
    with pytest.raises(ConfigError, match="linear attention"):
        check_learnable(DraftSpec(hybrid, plain))
    code = "import sys, proposers.training.online.learnable; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[4])
