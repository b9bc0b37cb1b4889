import codecs
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from engine.errors import ConfigError
from engine.loader.config import check_length, is_quantised, load_config, outline, read_config
from engine.loader.tokenizer import load_tokenizer
from tests.support.folders import LLAMA, folder_of, published

END = 257  # the tokenizer's own
SIZES = {"hidden_size": 48, "num_hidden_layers": 3, "vocab_size": 300, "max_position_embeddings": 500}


def outlined(name, max_model_len=None, trust_remote_code=False):
    return outline(name, load_tokenizer(name, trust_remote_code), max_model_len, trust_remote_code)


def llava(top, text):
    return {"model_type": "llava", "text_config": {"model_type": "llama"} | text} | top


@pytest.mark.parametrize(
    ("model", "width", "layers", "tied", "ends"),
    [
        ("google--gemma-4-26B-A4B", 2816, 30, True, {1}),
        ("Qwen--Qwen3.5-27B", 5120, 64, False, {248044}),
        ("moonshotai--Kimi-K2.5", 7168, 61, False, {163585}),
        ("meta-llama--Llama-4-Scout-17B-16E-Instruct", 5120, 48, False, set()),  # its class says 2
    ],
)
def test_a_published_multimodal_config_is_outlined(tmp_path, model, width, layers, tied, ends):
    spec = outlined(folder_of(tmp_path, published("model", model)))
    assert (spec.width, spec.layer_count, spec.tied_head) == (width, layers, tied)
    assert spec.eos_token_ids == ends | {END}


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        (llava({"torch_dtype": "float16"}, {}), "float16"),
        (llava({}, {"dtype": "bfloat16"}), "bfloat16"),
        (llava({"dtype": "float16"}, {"dtype": "float32"}), "float16"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "fp8"}}, "bfloat16"),
        ({"model_type": "gpt2"}, "float32"),
    ],
)
def test_the_dtype_is_found_wherever_it_is_stated(tmp_path, config, dtype):
    assert outlined(folder_of(tmp_path, config)).dtype == dtype


def test_with_no_dtype_stated_the_weights_decide(tmp_path):
    name = folder_of(tmp_path, {"model_type": "llama"})
    weights = {"a_norm": torch.ones(4), "matrix": torch.ones(4, 4, dtype=torch.bfloat16)}
    save_file(weights, tmp_path / "model.safetensors")
    assert outlined(name).dtype == "bfloat16"


def test_end_tokens_come_from_both_levels_unless_the_generation_config_has_them(tmp_path):
    config = llava({"eos_token_id": [1, 106]}, {"eos_token_id": 7})
    assert outlined(folder_of(tmp_path, config)).eos_token_ids == {1, 106, 7, END}
    name = folder_of(tmp_path, config, generation_config={"eos_token_id": 0})
    assert outlined(name).eos_token_ids == {0, END}


def test_an_untied_text_model_stays_so_under_a_class_that_ties_by_default(tmp_path):
    config = {"model_type": "mistral3", "text_config": {"model_type": "mistral"}}
    assert not outlined(folder_of(tmp_path, config)).tied_head
    assert outlined(folder_of(tmp_path, config | {"tie_word_embeddings": True})).tied_head


@pytest.mark.parametrize("multimodal", [False, True])
@pytest.mark.parametrize(
    ("rope", "most"),
    [
        (None, 256),
        ({"rope_type": "yarn", "factor": 4.0}, 1024),
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}, 1024),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}, 256),
        ({"rope_type": "linear", "factor": 2.0}, 512),
        ({"rope_type": "dynamic", "factor": 2.0}, 512),
    ],
)
def test_rotary_scaling_lengthens_the_context(tmp_path, multimodal, rope, most):
    text = {"max_position_embeddings": 256, "rope_scaling": rope}
    name = folder_of(tmp_path, llava({}, text) if multimodal else LLAMA | text)
    assert outlined(name).max_model_len == 256
    check_length(name, load_config(name), most)
    with pytest.raises(ConfigError, match=f"only {most} positions"):
        check_length(name, load_config(name), most + 1)


def test_gemmas_positions_are_scaled_already(tmp_path):
    rope = {"rope_type": "linear", "factor": 8.0}
    name = folder_of(tmp_path, {"model_type": "gemma3", "text_config": {"rope_scaling": rope}})
    with pytest.raises(ConfigError, match="only 131072 positions"):
        check_length(name, load_config(name), 131073)


@pytest.mark.parametrize(
    "files",
    [
        {"config": {"model_type": "unheard_of", "rope_scaling": {"type": "its_own"}} | SIZES},
        {"config": {"model_type": "unheard_of", "llm_config": {"model_type": "nor_this"} | SIZES}},
        {"config": {"n_embd": 48, "num_layers": 3, "padded_vocab_size": 300, "seq_length": 500}},
        {"config": None, "params": {"dim": 48, "n_layers": 3, "vocab_size": 300, "max_seq_len": 500}},
    ],
)
def test_a_config_that_transformers_has_no_class_for_is_read_as_data(tmp_path, files):
    spec = outlined(folder_of(tmp_path, **files))
    assert (spec.width, spec.layer_count, spec.vocab_size, spec.max_model_len) == (48, 3, 258, 500)


def test_a_configs_own_code_runs_only_if_it_is_trusted(tmp_path):
    name = folder_of(tmp_path, {"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}} | SIZES)
    (tmp_path / "own.py").write_text(
        "from transformers import PreTrainedConfig\n"
        "class Own(PreTrainedConfig):\n"
        "    model_type, tie_word_embeddings = 'own', True\n"
    )
    assert [outlined(name, trust_remote_code=trust).tied_head for trust in (False, True)] == [False, True]


def test_quantisation_is_found_wherever_it_is_stated(tmp_path):
    assert not is_quantised(LLAMA)
    assert is_quantised(llava({}, {"quantization_config": {"quant_method": "fp8"}}))
    assert is_quantised(read_config(folder_of(tmp_path, LLAMA, hf_quant_config={"quantization": {}})))


def test_files_saved_on_windows_read_like_clean_ones(tmp_path):
    name = folder_of(tmp_path, LLAMA, generation_config={"eos_token_id": 3})
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}\n!")
    clean = outlined(name), load_tokenizer(name).chat_template
    for file in Path(name).iterdir():
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    assert (outlined(name), load_tokenizer(name).chat_template) == clean


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "has no config.json"),
        ([1], "is not a JSON object"),
        (LLAMA | {"hidden_size": "wide"}, "cannot be loaded.*hidden_size"),
        ({"vocab_size": 300, "max_position_embeddings": 500}, "states no hidden_size"),
        (SIZES | {"max_position_embeddings": None}, "Set max_model_len"),
    ],
)
def test_a_bad_config_gets_one_line(tmp_path, config, cause):
    with pytest.raises(ConfigError, match=cause) as refusal:
        outlined(folder_of(tmp_path, config))
    assert "\n" not in str(refusal.value)
