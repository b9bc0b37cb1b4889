"""`quantization` for a target: its weights, their cache, and speculation on them."""

import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.cache.batch import Span
from engine.loader import quantised_checkpoint
from engine.loader.checkpoint import Checkpoint
from engine.logs import logger
from engine.model.spec import Runtime
from engine.native.loading import ModelLoader, load_decoder, load_target
from engine.quant.matrix import Q4_0, Q4_K, Q6_K
from engine.quant.quantize import quantize_to
from tests.support.disks import small_disk
from tests.support.engine import Engine
from tests.support.models import VOCAB, random_prompts, spec_of, stock_logits

WIDE = {"hidden_size": 256, "intermediate_size": 256}  # so that two ranks share a block
(TOKENS,) = random_prompts(1)


@pytest.fixture
def log(caplog):
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, logger.name):
        yield caplog
    logger.removeHandler(caplog.handler)


def logits(model, quantization="int4", load=load_target, **runtime):
    runtime = Runtime(dtype="float32", quantization=quantization, kv_cache_tokens=64, **runtime)
    span = Span(TOKENS, range(4), 0, len(TOKENS), num_logits=len(TOKENS))
    return load(spec_of(model), runtime).forward([span])


def kept(cache):
    return {path: path.stat().st_ino for path in cache.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "architecture", ["llama", "phi3", "gpt2", "gpt_oss", "qwen3_5_moe_text", "deepseek_v3"]
)
def test_any_layout_stays_near_the_original_and_is_kept(tiny, architecture, weight_cache):
    model = tiny(architecture)
    exact = stock_logits(model, TOKENS)
    fine, coarse = (
        float(((logits(model, how) - exact).norm(dim=1) / exact.norm(dim=1)).median())
        for how in ("int8", "int4")
    )
    assert 1e-3 < fine < 0.06 and 2 * fine < coarse < 0.6
    assert any(".mlp." in path.name and path.suffix == ".Q4_0" for path in kept(weight_cache))


def test_whole_matrices_are_rounded_a_few_rows_at_a_time(tiny, monkeypatch):
    monkeypatch.setattr(
        quantised_checkpoint, "_READ_AT_ONCE", 129 * 256
    )  # the vocabulary is twice that many rows
    model = tiny(hidden_size=256, intermediate_size=96)
    spec, stored = spec_of(model), load_file(Path(model, "model.safetensors"))
    tensors = ModelLoader(spec, Runtime(quantization="int4")).open(spec).checkpoint
    for key, shape, type in [
        ("lm_head.weight", (None, 256), Q6_K),
        ("model.layers.0.mlp.up_proj.weight", (96, 256), Q4_K),
        ("model.layers.1.self_attn.v_proj.weight", (64, 256), Q6_K),
        ("model.layers.0.self_attn.o_proj.weight", (256, 128), Q4_0),
    ]:
        part = tensors.matrix(key, shape, slice(5, VOCAB), slice(40, 90))
        whole = quantize_to(stored[key], type).expand(torch.float32)
        assert part.type == type and torch.equal(part.expand(torch.float32), whole[5:, 40:90])


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_a_second_start_reads_no_matrix_of_the_checkpoint(tiny, quantization, monkeypatch, log):
    first, read, shapes = logits(tiny(), quantization), Checkpoint.read, []
    assert log.text.count("Quantising") == 1
    log.clear()
    monkeypatch.setattr(
        Checkpoint, "read", lambda *args, **more: shapes.append(args[2]) or read(*args, **more)
    )
    assert torch.equal(logits(tiny(), quantization), first)
    assert {len(shape) for shape in shapes} == {1}
    assert "quantised-v1" in log.text and "Quantising" not in log.text


def test_damaged_files_are_made_again(tiny, weight_cache, log):
    first, before = logits(tiny()), kept(weight_cache)
    flipped, short, empty, missing, *sound = before
    contents = {path: path.read_bytes() for path in before}
    flipped.write_bytes(bytes([contents[flipped][0] ^ 1]) + contents[flipped][1:])
    short.write_bytes(contents[short][: len(contents[short]) // 2])
    empty.write_bytes(b"")
    missing.unlink()
    assert torch.equal(logits(tiny()), first)
    assert {path: path.read_bytes() for path in kept(weight_cache)} == contents
    assert log.text.count("is damaged") == 3
    assert all(path.stat().st_ino == before[path] for path in sound)


def test_changed_weights_replace_what_was_kept(tiny, tmp_path, weight_cache):
    model = str(shutil.copytree(tiny(), tmp_path / "model"))
    first, before, file = logits(model), kept(weight_cache), Path(model, "model.safetensors")
    status = file.stat()
    save_file(load_file(Path(tiny(seed=1), file.name)), file, {"format": "pt"})
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert file.stat().st_size == status.st_size
    changed = logits(model)
    assert len(kept(weight_cache)) == len(before) and not kept(weight_cache).keys() & before.keys()
    assert torch.equal(changed, logits(tiny(seed=1))) and not torch.equal(changed, first)


def test_starts_at_the_same_time_agree(tiny, weight_cache, log):
    model = tiny(**WIDE)
    spec_of(model)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(logits, [model] * 3))
    assert all(torch.allclose(each, logits(model), atol=1e-4) for each in results)
    assert "WARNING" not in log.text and not list(weight_cache.rglob("*.part"))


def test_a_cache_that_cannot_be_written_only_costs_time(tiny, weight_cache, log):
    first = logits(tiny())
    shutil.rmtree(weight_cache)
    weight_cache.write_text("not a folder")
    assert torch.equal(logits(tiny()), first)
    assert log.text.count("cannot be kept") == 1


def test_a_full_disk_is_named_and_keeps_the_matrices_that_fit(tiny, weight_cache, log):
    with small_disk(weight_cache, "size=48k"):
        first = logits(tiny())
        assert kept(weight_cache) and not list(weight_cache.rglob("*.part"))
        assert torch.equal(logits(tiny()), first)
    assert f"cannot be kept in {weight_cache}/" in log.text and "(No space left on device)" in log.text
    assert torch.equal(logits(tiny()), first)


def test_without_kernels_it_warns_that_nothing_is_saved(tiny, log):
    assert not torch.allclose(logits(tiny(), cpu_kernels=False), stock_logits(tiny(), TOKENS), atol=0.01)
    assert "saves neither memory nor time" in log.text


def test_a_draft_keeps_int4_but_not_int8(tiny, weight_cache):
    logits(tiny(), "int8", load_decoder)
    assert not kept(weight_cache)
    assert torch.equal(logits(tiny(), "int4", load_decoder), logits(tiny()))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_one_seed_gives_one_text_with_any_proposer(tiny, quantization, ranks, request):
    second = request.getfixturevalue("second_rank") if ranks == 2 else None
    sizes = WIDE | {"initializer_range": 0.04}
    proposers = [{"model": tiny(noise=0.1, **sizes)}, {"method": "ngram", "prompt_lookup_min": 1}]
    proposers[0] |= {"method": "draft_model"}
    engine = Engine(tiny(**sizes), proposers, second, quantization=quantization).favour_speculation()
    prompts, sampling = random_prompts(6), {"temperature": 0.2, "seed": 7}
    plain = [engine.tokens([prompt], 32, depth=0, **sampling)[0] for prompt in prompts]
    for method, depth in [("draft_model", 3), ("ngram", 3), (None, "auto")]:
        outputs = engine.run(prompts, 32, method=method, depth=depth, **sampling)
        assert [output.tokens for output in outputs] == plain
        counts = [output.ending.acceptance for output in outputs]
        assert 0 < sum(each.accepted_tokens for each in counts) < sum(each.draft_tokens for each in counts)


def test_two_ranks_read_what_one_has_kept(tiny, second_rank, weight_cache):
    prompts, options = random_prompts(4), {"quantization": "int4", "cpu_kernels": False}
    alone, before = Engine(tiny(**WIDE), **options).tokens(prompts, 16), kept(weight_cache)
    assert Engine(tiny(**WIDE), None, second_rank, **options).tokens(prompts, 16) == alone
    assert kept(weight_cache) == before
