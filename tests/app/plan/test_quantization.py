"""The target's `quantization` in a plan, and `outrider check` on a quantised target."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from app.cli.main import main
from app.config.server import ServerConfig
from app.config.vllm_arguments import parse_server_config
from app.plan.plan import make_plan
from engine.loader.config import read_config
from engine.native.loading import ModelLoader
from tests.support.folders import LLAMA, dry_run, folder_of, refusal
from tests.support.gguf_files import write_gguf
from tests.support.models import byte_tokenizer, stock_logits

AWQ = {"quantization_config": {"quant_method": "awq"}}
TEXT = "The tide rises twice a day, and falls as often. " * 16


@pytest.mark.parametrize(
    ("value", "shown", "backend"),
    [
        ("int8", "int8", "native"),
        ("int4", "int4", "native"),
        ("none", None, "native"),
        ("fp8", "fp8", "vllm"),
    ],
)
def test_the_value_chooses_the_backend(tmp_path, value, shown, backend):
    name = folder_of(tmp_path, LLAMA)
    plan = json.loads(CliRunner().invoke(main, ["serve", name, "--dry-run", "-q", value]).stdout)
    assert (plan["quantization"], plan["backend"]) == (shown, backend)
    resolved = make_plan(ServerConfig(model=name, quantization=value)).resolved
    if backend == "vllm":
        assert (resolved.vllm.arguments["quantization"], resolved.runtime.quantization) == (value, None)
        assert "quantization: fp8" in plan["reason"]
        assert dry_run(name, quantization=value, engine_args={"quantization": value})["backend"] == "vllm"
    else:
        assert resolved.runtime.quantization == shown


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        (LLAMA, {"quantization": "int3"}, "must be int8, int4"),
        (LLAMA, {"quantization": ["int8"]}, "must be int8, int4"),
        (LLAMA, {"quantization": "fp8", "backend": "native"}, "fp8 is for vLLM"),
        (LLAMA, {"quantization": "int4", "backend": "vllm"}, "needs the native backend"),
        (LLAMA, {"quantization": "fp8", "engine_args": {"quantization": "awq"}}, "in engine_args it is awq"),
        ({"model_type": "opt", "architectures": ["OPTForCausalLM"]}, {"quantization": "int8"}, "OPTFor"),
        (LLAMA | AWQ, {"quantization": "int8"}, "already quantised"),
    ],
)
def test_a_value_that_cannot_apply_is_refused(tmp_path, config, flags, cause):
    assert cause in refusal(folder_of(tmp_path, config), **flags)


@pytest.mark.parametrize(
    ("has_vllm", "flags", "may_change"),
    [(True, {}, True), (True, {"backend": "native"}, False), (False, {}, False)],
)
def test_a_published_format_is_native_until_a_probe_says_otherwise(
    tmp_path, monkeypatch, has_vllm, flags, may_change
):
    monkeypatch.setattr("app.plan.backend.find_spec", lambda _: has_vllm)
    plan = dry_run(folder_of(tmp_path, LLAMA | AWQ), device="cuda", **flags)
    assert (plan["backend"], "first_start" in plan) == ("native", may_change)


@pytest.mark.parametrize(
    ("draft", "expected"),
    [
        ({}, "int8"),
        ({"quantization": "int4"}, "int4"),
        ({"quantization": "none"}, None),
        ({"dtype": "float32"}, None),
    ],
)
def test_a_draft_has_its_own_value(tiny, draft, expected):
    args = {"model": tiny(), "quantization": "int4", "speculative_config": {"model": tiny()} | draft}
    plan = make_plan(parse_server_config(args))
    runtime = plan.proposers[0].runtime(plan.resolved.runtime)
    assert ModelLoader(plan.resolved.spec, runtime).runtime.quantization == expected


def test_by_default_only_the_cpu_kernels_quantise_a_draft(tiny):
    plan = make_plan(
        parse_server_config({"model": tiny(), "cpu_kernels": False, "speculative_config": {"model": tiny()}})
    )
    runtime = plan.proposers[0].runtime(plan.resolved.runtime)
    assert ModelLoader(plan.resolved.spec, runtime).runtime.quantization is None


def check(*arguments):
    return CliRunner().invoke(
        main, ["check", "--device", "cpu", *map(str, arguments)], catch_exceptions=False
    )


def figures(*arguments):
    result = check(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT)
    return path


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_the_figures_are_those_of_transformers(tiny, text, architecture):
    model, original = tiny(architecture, noise=0.1), tiny(architecture)
    tokens, found = byte_tokenizer().encode(TEXT).ids, figures(model, "--original", original, "--text", text)
    passages = tokens[:512], tokens[512:]
    p, q = (
        torch.cat([stock_logits(name, each)[len(each) // 2 - 1 : -1] for each in passages]).log_softmax(1)
        for name in (original, model)
    )
    kl, actual = (p.exp() * (p - q)).sum(1), torch.tensor(tokens[256:512] + tokens[640:])
    expected = {
        "tokens": 384,
        "mean_kl": kl.mean(),
        "standard_error": kl.std() / math.sqrt(384),
        "p99_kl": kl.quantile(0.99),
        "top1_agreement": (p.argmax(1) == q.argmax(1)).float().mean(),
        "perplexity": torch.nn.functional.nll_loss(q, actual).exp(),
        "original_perplexity": torch.nn.functional.nll_loss(p, actual).exp(),
    }
    assert {key: found[key] for key in expected} == pytest.approx(
        {key: float(value) for key, value in expected.items()}, rel=0.01
    )


def test_fewer_bits_cost_more_on_the_originals_own_answers(tiny):
    fine, coarse = (figures(tiny(), "-q", how, "--max-tokens", 16) for how in ("int8", "int4"))
    assert fine["original"] == tiny() and 96 < fine["tokens"] == coarse["tokens"] <= 192
    assert fine["original_perplexity"] == coarse["original_perplexity"]
    assert 0 < 10 * fine["mean_kl"] < coarse["mean_kl"] < 0.1
    assert 1 >= fine["top1_agreement"] > coarse["top1_agreement"] > 0.5
    assert f"{fine['mean_kl']:.5f} ±" in check(tiny(), "-q", "int8", "--max-tokens", 16).stdout


def test_a_gguf_file_is_compared_with_the_original_that_it_names(tiny, tmp_path, text, monkeypatch):
    def written(name, kind, **general):
        metadata = {f"general.{key}": value for key, value in (base | general).items()}
        write_gguf(tmp_path / name, tiny(), {"proj": kind}, metadata)
        return str(tmp_path / name)

    monkeypatch.chdir(tmp_path)  # where a folder stands for the hub's repository
    shutil.copytree(tiny(), "maker/tiny")
    base = {"base_model.count": 1, "base_model.0.repo_url": "https://huggingface.co/maker/tiny"}
    found = figures(file := written("q4.gguf", "Q4_0"), "--text", text)
    assert found["original"] == "maker/tiny" and 1e-3 < found["mean_kl"] < 0.1
    assert "--original" in check(written("tuned.gguf", "Q4_0", finetune="Instruct")).stderr
    assert "already quantised" in refusal(file, quantization="int8")
    assert 1e-3 < figures(written("f16.gguf", "F16"), "-q", "int4", "--text", text)["mean_kl"] < 0.1


def test_what_cannot_be_compared_is_refused(tiny, tmp_path, text):
    renamed = Path(shutil.copytree(tiny(), tmp_path / "renamed"), "tokenizer.json")
    renamed.write_text(renamed.read_text().replace('"A":', '"Aa":'))
    quantised = folder_of(tmp_path / "awq", read_config(tiny()) | AWQ)
    (empty := tmp_path / "empty.txt").write_text("")
    for arguments, cause in [
        ([], "either --url"),
        ([tiny()], "Add --quantization"),
        (["--url", "http://127.0.0.1:8000", "-q", "int8"], "is for a MODEL"),
        ([tiny(), "-q", "int8", "--original", renamed.parent], "another vocabulary"),
        ([tiny(), "-q", "int8", "--original", quantised], "itself quantised"),
        ([tiny(), "-q", "int8", "--text", empty], "too short"),
        ([tiny(), "-q", "int8", "--text", text, "--max-tokens", 8], "cannot be used with --text"),
        ([tiny(), "-q", "int8", "--max-tokens", 1024], "the 1024 that fit"),
    ]:
        result = check(*arguments)
        assert result.exit_code and cause in result.stderr
