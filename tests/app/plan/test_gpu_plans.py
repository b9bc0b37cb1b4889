"""What a dry run says of a GPU that the machine lacks, and of a model that has no proposer."""

import json
import shlex
from unittest.mock import Mock

import pytest
from click.testing import CliRunner
from safetensors.torch import load_file

from app.cli.main import main
from app.config.server import ServerConfig
from app.plan import cluster_fit
from app.plan.plan import make_plan
from deployments.target.probe import NoFreeGpuError
from engine.logs import logger
from tests.support import heads
from tests.support.folders import LLAMA, dry_run, folder_of, published, refusal
from tests.support.models import SMOL, spec_of


def plan_for(tmp_path, name, *flags):
    model = folder_of(tmp_path, published("model", name))
    result = CliRunner().invoke(main, ["serve", model, "--dry-run", *flags], catch_exceptions=False)
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("name", "layers_gb"),
    [  # The published weights, without the embeddings and the LM head, which the tests' tokenizer shrinks.
        ("Qwen--Qwen3-30B-A3B-FP8", 30.5),
        ("openai--gpt-oss-20b", 11.4),
        ("Qwen--Qwen3.5-27B", 48.7),
        ("google--gemma-4-26B-A4B", 49),
        ("meta-llama--Meta-Llama-3.1-8B", 14),
    ],
)
def test_published_models_fit_an_h100_in_kernels_and_graphs(tmp_path, name, layers_gb):
    plan = plan_for(tmp_path, name, "--gpu", "h100", "--max-model-len", "32768")
    assert (plan["backend"], plan["gpu"]["name"], plan["gpu"]["fits"]) == ("native", "H100", True)
    assert plan["gpu"]["weights_gb"] == pytest.approx(layers_gb, rel=0.05)


def test_weights_or_a_context_that_do_not_fit(tmp_path):
    def fit(name, *flags):
        return plan_for(tmp_path, name, *flags)["gpu"]

    assert fit("mistralai--Mixtral-8x7B-v0.1", "--gpu", "H100")["cache_tokens"] == 0
    assert fit("mistralai--Mixtral-8x7B-v0.1", "--gpu", "H100", "-tp", "2")["fits"]
    small = fit("meta-llama--Meta-Llama-3.1-8B", "--gpu", "L4")
    assert not small["fits"] and 20_000 < small["cache_tokens"] < 40_000


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text", "deepseek_v3", "gemma4_text", "gpt_oss"])
def test_the_layers_count_their_weights(tiny, architecture):
    spec, stored = spec_of(tiny(architecture)), load_file(f"{tiny(architecture)}/model.safetensors")
    real = sum(own.numel() for key, own in stored.items() if ".layers." in key)
    assert 0.96 * real < sum(kind.num_weights(spec.width) for kind in spec.kinds) <= real


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("Qwen--Qwen3-30B-A3B-FP8", "qwen3-30B-A3B-eagle3.1"),
        ("openai--gpt-oss-20b", "gpt-oss-20B-eagle3"),
        ("Qwen--Qwen3.5-27B", "qwen3.6-27b-dflash"),
        ("Qwen--Qwen3.5-35B-A3B", "qwen3.5-35b-a3b-dflash"),
        ("Qwen--Qwen3.5-35B-A3B", "qwen3.5-35b-a3b-eagle3"),
        ("Qwen--Qwen3-8B", "qwen3-8b-dspark"),
    ],
)
def test_published_heads_stay_native_beside_an_installed_vllm(tmp_path, monkeypatch, name, head):
    monkeypatch.setattr("app.plan.backend.find_spec", lambda _: True)
    entry = json.dumps({"model": folder_of(tmp_path / "head", published("head", head), tokenizer=False)})
    plan = plan_for(tmp_path / "target", name, "--gpu", "H100", "--speculative-config", entry)
    assert plan["backend"] == "native" and "backend" not in plan["proposers"][0]
    assert plan["gpu"]["outside_kernels_and_graphs"] == []
    assert "takes vLLM if they fail" in plan["first_start"]


@pytest.mark.parametrize(
    ("found", "has_vllm", "backend", "said"),
    [
        (None, True, "native", ""),
        ("It is slow.", True, "vllm", "The backend is vLLM. It is slow. `backend: native`"),
        ("It is slow.", False, "native", "It is slow. Expect vLLM to be faster."),
        (NoFreeGpuError(), True, "vllm", "No GPU was free"),
        (NoFreeGpuError(), False, "native", ""),
    ],
)
def test_a_cluster_with_gpus_follows_the_probe(tiny, monkeypatch, caplog, found, has_vllm, backend, said):
    monkeypatch.setattr("app.plan.backend.find_spec", lambda _: has_vllm)
    monkeypatch.setattr(logger, "propagate", True)
    monkeypatch.setattr(cluster_fit.ray, "is_initialized", lambda: True)
    monkeypatch.setattr(cluster_fit.internals, "most_resources", lambda: {"GPU": 2})
    monkeypatch.setattr(cluster_fit, "_pop_stored_plan", lambda _: None)
    monkeypatch.setattr(cluster_fit, "plan_to_start", make_plan)  # vLLM need not really be installed.
    monkeypatch.setattr(cluster_fit, "native_fault", probe := Mock(side_effect=[found]))
    for architecture, expected in (("llama", "native"), ("qwen3_5_text", backend)):
        config = ServerConfig(model=tiny(architecture), wait_for_nodes=True, speculative_config=[])
        assert cluster_fit.resolve(config).json()["backend"] == expected
    assert probe.call_count == 1 and said in caplog.text and bool(said) == bool(caplog.text)


def test_a_head_without_kernels_is_named(tiny, tmp_path):
    model = tiny()
    entry = json.dumps({"model": heads.medusa(tmp_path / "own"), "method": "medusa"})
    result = CliRunner().invoke(
        main, ["serve", model, "--dry-run", "--gpu", "L4", "--speculative-config", entry]
    )
    assert json.loads(result.stdout)["gpu"]["outside_kernels_and_graphs"] == ["medusa:own"]


def test_the_flag_needs_a_known_gpu_and_a_dry_run(tmp_path):
    model = folder_of(tmp_path, LLAMA)
    for flags, cause in ((["--gpu", "H100"], "only for --dry-run"), (["--dry-run", "--gpu", "H9"], "H9")):
        result = CliRunner().invoke(main, ["serve", model, *flags])
        assert result.exit_code == 2 and cause in result.stderr
    assert "contradicts" in refusal(model, gpu="H100", device="cpu")


def recommended(plan):
    return json.loads(
        shlex.split(plan["recommendation"].partition("--speculative-config ")[2].partition(". ")[0])[0]
    )


def test_a_model_without_a_proposer_is_told_of_one_that_can_be_served(tmp_path):
    with_head = folder_of(tmp_path, published("model", "Qwen--Qwen3.5-27B"))
    large = SMOL.replace("135M", "1.7B")
    for model, expected in (
        (with_head, {"method": "mtp"}),
        (large, {"model": SMOL}),
        (SMOL, {"method": "suffix"}),
    ):
        assert recommended(dry_run(model)) == expected
        assert "recommendation" not in dry_run(model, speculative_config=expected)
