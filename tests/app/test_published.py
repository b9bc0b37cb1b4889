"""Dry runs on the configs of real models and heads."""

import pytest

from tests.support.folders import dry_run, folder_of, published
from tests.support.models import shared_data

# The length, and for those that go to vLLM a word of the reason.
MODELS = {
    "MiniMaxAI--MiniMax-M2.5": (196608, "MiniMaxM2ForCausalLM"),
    "Qwen--Qwen3-30B-A3B-FP8": (40960, "quantised"),
    "Qwen--Qwen3-8B": (40960, None),
    "Qwen--Qwen3-VL-8B-Instruct": (262144, None),
    "Qwen--Qwen3.5-27B": (262144, None),
    "Qwen--Qwen3.5-35B-A3B": (262144, None),
    "deepseek-ai--DeepSeek-V3": (163840, "quantised"),
    "deepseek-ai--DeepSeek-V3.2": (163840, "DeepseekV32ForCausalLM"),
    "google--gemma-4-26B-A4B": (262144, None),
    "meta-llama--Llama-4-Scout-17B-16E-Instruct": (10485760, "Llama4ForConditionalGeneration"),
    "meta-llama--Meta-Llama-3.1-8B": (131072, None),
    "mistralai--Mixtral-8x7B-v0.1": (32768, None),
    "moonshotai--Kimi-K2.5": (262144, "KimiK25ForConditionalGeneration"),
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (262144, "NemotronHForCausalLM"),
    "openai--gpt-oss-20b": (131072, "quantised"),
    "zai-org--GLM-5": (202752, "GlmMoeDsaForCausalLM"),
}


def test_every_config_is_listed():
    assert {file.stem for file in shared_data("model_configs").glob("*.json")} == MODELS.keys()


@pytest.mark.parametrize("model", MODELS)
def test_a_models_plan(tmp_path, model):
    name, (length, reason) = folder_of(tmp_path, published("model", model)), MODELS[model]
    plan = dry_run(name, tensor_parallel_size=8)
    assert plan["backend"] == ("vllm" if reason else "native")
    assert reason in plan["reason"] if reason else plan["reason"] is None
    assert (plan["dtype"], plan["max_model_len"], plan["gpus"]) == ("bfloat16", length, 8)
    assert dry_run(name, tensor_parallel_size=8, backend="vllm") == plan | {"backend": "vllm", "reason": None}
