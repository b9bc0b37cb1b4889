"""What a plan assumes of vLLM, checked against vLLM."""

import dataclasses

from vllm.config import ModelConfig, SpeculativeConfig

from app.config.server import ServerConfig
from app.config.vllm_arguments import parse_server_config
from app.plan.plan import make_plan
from engine.errors import ConfigError
from tests.support.folders import LLAMA, dry_run, folder_of, refusal

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 300, "max_position_embeddings": 256}
YARN = {"max_position_embeddings": 256, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}}
_SET_BY_VLLM = {f"{role}_{part}_config" for role in ("target", "draft") for part in ("model", "parallel")}


def test_every_key_of_its_speculative_config_is_known():
    keys = {field.name for field in dataclasses.fields(SpeculativeConfig) if field.init} - _SET_BY_VLLM
    assert len(keys) > 30
    for key in keys - {"method"}:
        try:
            parse_server_config({"model": "m", "speculative_config": {"method": "mtp", key: 7}})
        except ConfigError as error:
            assert key in str(error) and "unknown key" not in str(error)


def test_it_is_asked_about_an_architecture_that_transformers_lacks(tmp_path):
    own_code = {"auto_map": {"AutoConfig": "own.Own"}} | SIZES
    glm = {"model_type": "chatglm", "architectures": ["ChatGLMModel"], "num_attention_heads": 4}
    assert dry_run(folder_of(tmp_path, own_code | glm))["backend"] == "vllm"
    intern = {"model_type": "internlm2", "architectures": ["InternLM2ForCausalLM"]}
    assert "Set trust_remote_code" in refusal(folder_of(tmp_path, own_code | intern))
    new = {"model_type": "new", "architectures": ["NewForCausalLM"]}
    assert "neither backend knows" in refusal(folder_of(tmp_path, SIZES | new))


def test_it_takes_the_positions_that_yarn_adds(tmp_path):
    name = folder_of(tmp_path, LLAMA | YARN)
    plan = make_plan(ServerConfig(model=name, backend="vllm", max_model_len=1024))
    theirs = ModelConfig(name, max_model_len=1024, hf_overrides=plan.resolved.vllm.arguments["hf_overrides"])
    rope = theirs.hf_text_config.rope_parameters
    assert (theirs.max_model_len, rope["factor"], rope["original_max_position_embeddings"]) == (1024, 4, 256)
