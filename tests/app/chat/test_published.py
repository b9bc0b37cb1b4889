"""Dry runs on the configs of real models and heads."""

import pytest

from tests.support.folders import dry_run, folder_of, published, refusal
from tests.support.models import shared_data

# The length, and for those that go to vLLM a word of the reason.
MODELS = {
    "MiniMaxAI--MiniMax-M2.5": (196608, "MiniMaxM2ForCausalLM"),
    "Qwen--Qwen3-30B-A3B-FP8": (40960, None),
    "Qwen--Qwen3-8B": (40960, None),
    "Qwen--Qwen3-VL-8B-Instruct": (262144, None),
    "Qwen--Qwen3.5-27B": (262144, None),
    "Qwen--Qwen3.5-35B-A3B": (262144, None),
    "deepseek-ai--DeepSeek-V3": (163840, None),
    "deepseek-ai--DeepSeek-V3.2": (163840, "DeepseekV32ForCausalLM"),
    "google--gemma-4-26B-A4B": (262144, None),
    "meta-llama--Llama-4-Scout-17B-16E-Instruct": (10485760, "Llama4ForConditionalGeneration"),
    "meta-llama--Meta-Llama-3.1-8B": (131072, None),
    "mistralai--Mixtral-8x7B-v0.1": (32768, None),
    "moonshotai--Kimi-K2.5": (262144, "KimiK25ForConditionalGeneration"),
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (262144, "NemotronHForCausalLM"),
    "openai--gpt-oss-20b": (131072, None),
    "zai-org--GLM-5": (202752, "GlmMoeDsaForCausalLM"),
}

# The target and the method. Qwen3.6-27B is not among the models, but has Qwen3.5's sizes.
HEADS = {
    "gpt-oss-20B-eagle3": ("openai--gpt-oss-20b", "eagle3"),
    "llama3-8B-eagle3": ("meta-llama--Meta-Llama-3.1-8B", "eagle3"),
    "qwen3-30B-A3B-eagle3.1": ("Qwen--Qwen3-30B-A3B-FP8", "eagle3"),
    "qwen3-8b-dflash": ("Qwen--Qwen3-8B", "dflash"),
    "qwen3-8b-dspark": ("Qwen--Qwen3-8B", "dspark"),
    "qwen3-8b-eagle3": ("Qwen--Qwen3-8B", "eagle3"),
    "qwen3.5-35b-a3b-dflash": ("Qwen--Qwen3.5-35B-A3B", "dflash"),
    "qwen3.5-35b-a3b-eagle3": ("Qwen--Qwen3.5-35B-A3B", "eagle3"),
    "qwen3.6-27b-dflash": ("Qwen--Qwen3.5-27B", "dflash"),
}


def test_every_config_is_listed():
    assert {file.stem for file in shared_data("head_configs").glob("*.json")} == HEADS.keys()
    assert {file.stem for file in shared_data("model_configs").glob("*.json")} == MODELS.keys()


@pytest.mark.parametrize("model", MODELS)
def test_a_models_plan(tmp_path, model):
    name, (length, reason) = folder_of(tmp_path, published("model", model)), MODELS[model]
    plan = dry_run(name, tensor_parallel_size=8)
    assert plan["backend"] == ("vllm" if reason else "native")
    assert reason in plan["reason"] if reason else plan["reason"] is None
    assert (plan["dtype"], plan["max_model_len"], plan["gpus"]) == ("bfloat16", length, 8)
    assert dry_run(name, tensor_parallel_size=8, backend="vllm") == plan | {"backend": "vllm", "reason": None}


@pytest.mark.parametrize("head", HEADS)
def test_a_heads_plan(tmp_path, head):
    model, method = HEADS[head]
    name = folder_of(tmp_path / "target", published("model", model))
    entry = {"model": folder_of(tmp_path / "head", published("head", head), tokenizer=False)}
    plan = dry_run(name, speculative_config=entry)
    assert (plan["backend"], [each["method"] for each in plan["proposers"]]) == ("native", [method])
    assert plan["gpus"] == 2
    (on_vllm,) = dry_run(name, backend="vllm", speculative_config=entry | {"method": method})["proposers"]
    assert ("backend" in on_vllm) == (method == "dspark")  # vLLM runs DSpark by itself.
    other = folder_of(tmp_path / "other", published("model", "mistralai--Mixtral-8x7B-v0.1"))
    assert "does not fit the target" in refusal(other, speculative_config=entry)


@pytest.mark.parametrize(
    ("model", "backend", "inside_vllm"),
    [
        ("Qwen--Qwen3.5-27B", "native", False),
        ("Qwen--Qwen3.5-35B-A3B", "native", False),
        ("deepseek-ai--DeepSeek-V3", "native", False),
        ("deepseek-ai--DeepSeek-V3.2", "vllm", True),
        ("zai-org--GLM-5", "vllm", True),
    ],
)
def test_the_plan_for_a_models_own_mtp_layer(tmp_path, model, backend, inside_vllm):
    plan = dry_run(folder_of(tmp_path, published("model", model)), speculative_config={"method": "mtp"})
    (proposer,) = plan["proposers"]
    assert (plan["backend"], proposer["method"], "backend" in proposer) == (backend, "mtp", inside_vllm)
    assert plan["gpus"] == (1 if inside_vllm else 2)
