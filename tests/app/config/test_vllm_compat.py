"""A `speculative_config` as vLLM's users write it."""

import pytest

from app.config.vllm_arguments import parse_server_config
from engine.errors import ConfigError
from proposers.registry import parse_live_config
from tests.support.folders import LLAMA, dry_run, folder_of


def parsed(entry):
    (options,) = parse_server_config({"model": "m", "speculative_config": entry}).speculative_config
    assert parse_live_config({"speculative_config": entry}) == [options]  # A live change reads it alike.
    return options


def test_a_pasted_config_starts_and_can_be_swapped_in(tiny):
    entry = {"model": tiny(), "num_speculative_tokens": 5, "draft_tensor_parallel_size": 1}
    (proposer,) = dry_run(tiny(), speculative_config=entry)["proposers"]
    assert (proposer["method"], proposer["num_speculative_tokens"]) == ("draft_model", 5)
    assert parse_live_config({"speculative_config": entry}) == [parsed(entry)]


@pytest.mark.parametrize(
    ("pasted", "ours"),
    [
        ({"model": "[ngram]", "draft_tensor_parallel_size": 1}, {"method": "ngram"}),
        ({"method": "ngram_gpu", "prompt_lookup_max": 3}, {"method": "ngram", "prompt_lookup_max": 3}),
        ({"method": "ngram", "model": None, "quantization": None, "revision": None}, {"method": "ngram"}),
        ({"method": "qwen3_next_mtp", "num_speculative_tokens": None}, {"method": "mtp"}),
        ({"method": "mtp", "rejection_sample_method": "standard", "prompt_lookup_max": 0}, {"method": "mtp"}),
        ({"method": "dflash", "model": "d", "parallel_drafting": True}, {"method": "dflash", "model": "d"}),
        (
            {"method": "suffix", "suffix_decoding_corpus_tokens": 99, "suffix_decoding_min_token_prob": 0.2},
            {"method": "suffix", "max_cached_tokens": 99},
        ),
    ],
)
def test_what_can_be_honoured_is(pasted, ours):
    assert parsed(pasted) == parsed(ours)


@pytest.mark.parametrize(
    ("key", "value", "ours"),
    [
        ("draft_tensor_parallel_size", 2, "num_workers"),
        ("enforce_eager", True, "cuda_graphs: false"),
        ("num_speculative_tokens_per_batch_size", [[1, 8, 3]], "num_speculative_tokens: auto"),
        ("draft_lm_head_quantization", "fp8", "quantization: int8"),
        ("quantization", "fp8", "int8"),
        ("rejection_sample_method", "synthetic", "verifies exactly"),
        ("attention_backend", "FLASH_ATTN", "backend: vllm"),
        ("revision", "v2", "as model"),
        ("parallel_drafting", True, "dflash"),
    ],
)
def test_what_cannot_is_named_with_our_key(key, value, ours):
    with pytest.raises(ConfigError, match=f"{key}.*{ours}"):
        parsed({"method": "eagle3", "model": "head", key: value})


@pytest.mark.parametrize(
    ("folder", "config", "method"),
    [
        ("head", {"architectures": ["LlamaForCausalLMEagle3"]}, "eagle3"),
        ("head", LLAMA | {"draft_vocab_size": 32000}, "eagle3"),
        ("head", {"speculators_model_type": "dflash"}, "dflash"),
        ("head", {"architectures": ["DFlashDraftModel"]}, "dflash"),
        ("head", {"medusa_num_heads": 4}, "medusa"),
        ("head", {"format": "outrider-mtp"}, "mtp"),
        ("EAGLE3-Vicuna", LLAMA | {"num_hidden_layers": 1}, "eagle3"),
        ("not-eagle3", LLAMA | {"num_hidden_layers": 12}, "draft_model"),
    ],
)
def test_a_head_needs_no_method(tmp_path, folder, config, method):
    assert parsed({"model": folder_of(tmp_path / folder, config, tokenizer=False)}).method == method


@pytest.mark.parametrize(
    ("architecture", "method"),
    [("DFlash2DraftModel", "dflash"), ("Gemma4AssistantForCausalLM", "mtp"), ("DSparkDraftModel", "dspark")],
)
def test_nor_does_a_head_that_is_known_by_its_architecture(tmp_path, architecture, method):
    options = parsed({"model": folder_of(tmp_path, {"architectures": [architecture]}, tokenizer=False)})
    assert (options.method, options.backends) == (method, ("native", "vllm"))
