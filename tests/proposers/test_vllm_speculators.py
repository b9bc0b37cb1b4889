"""Choosing one of vLLM's own speculators, and checking it from configs alone, with no vLLM."""

import pytest

from app.config.vllm_arguments import parse_server_config
from app.plan.vllm_settings import vllm_settings
from engine.errors import ConfigError
from proposers.registry import parse_live_config, share_ranges
from proposers.vllm_speculators import SpeculatorOptions
from tests.support.folders import folder_of, published

SIZES = {"hidden_size": 64, "num_hidden_layers": 6, "vocab_size": 1000}
QWEN = SIZES | {"model_type": "qwen3"}
GEMMA = {"model_type": "gemma4", "text_config": SIZES}
BLOCK = QWEN | {"block_size": 8, "num_target_layers": 6, "dflash_config": {"target_layer_ids": [1, 5]}}
DSPARK, DFLASH2 = (BLOCK | {"architectures": [f"{name}DraftModel"]} for name in ("DSpark", "DFlash2"))
ASSISTANT = {"model_type": "gemma4_assistant", "backbone_hidden_size": 64}
ASSISTANT["text_config"] = SIZES | {"hidden_size": 32}


@pytest.fixture
def settings(tmp_path):
    def of(target, own, *others, **keys):
        keys |= {"model": folder_of(tmp_path / "own", own, tokenizer=False)} if own else {}
        keys["backend"] = "vllm"
        model = folder_of(tmp_path / "target", target, tokenizer=False)
        args = {"model": model, "backend": "vllm", "speculative_config": [keys, *others]}
        return vllm_settings(parse_server_config(args))

    return of


@pytest.mark.parametrize(
    ("target", "own", "keys", "method", "depth"),
    [
        (QWEN, DSPARK, {"method": "dspark", "dspark_draft_topk": 16}, "dspark", 8),
        (QWEN, DFLASH2, {"method": "dflash", "attention_backend": "FLASH_ATTN"}, "dflash", 7),
        (QWEN, DFLASH2, {"method": "dflash", "num_speculative_tokens": 3}, "dflash", 3),
        (GEMMA, ASSISTANT, {"method": "mtp", "draft_tensor_parallel_size": 1}, "mtp", 4),
        (GEMMA, ASSISTANT, {"method": "gemma4_mtp"}, "mtp", 4),
        (QWEN | {"num_mtp_modules": 3}, None, {"method": "mtp", "backend": "vllm"}, "mtp", 3),
        (QWEN | {"dspark_block_size": 5}, None, {"method": "dspark"}, "dspark", 5),
    ],
)
def test_vllm_gets_its_own_keys_and_the_checkpoints_depth(settings, target, own, keys, method, depth):
    chosen = settings(target, own, {"method": "suffix"}, **keys)
    passed = dict(chosen.arguments["speculative_config"])
    assert bool(passed.pop("model", None)) == bool(own) and chosen.depth == depth
    expected = {key: value for key, value in keys.items() if key != "backend"}
    assert passed == expected | {"method": method, "num_speculative_tokens": depth}


def test_the_published_dspark_head_fits_its_target_and_no_other(settings):
    head = published("head", "qwen3-8b-dspark")
    assert settings(published("model", "Qwen--Qwen3-8B"), head, method="dspark").depth == 7
    with pytest.raises(ConfigError, match="a width of 4096, and the target's is 5120"):
        settings(published("model", "Qwen--Qwen3.5-27B"), head, method="dspark")


@pytest.mark.parametrize(
    ("target", "own", "keys", "cause"),
    [
        (QWEN | {"num_hidden_layers": 8}, DSPARK, {}, "a layer count of 6, and the target's is 8"),
        (QWEN | {"vocab_size": 2000}, DSPARK, {}, "1000 tokens, and the target's 2000"),
        (QWEN, DSPARK | {"target_layer_ids": [6]}, {}, "the state after 7 layers"),
        (QWEN, DFLASH2, {}, "a checkpoint for the method dflash"),
        (QWEN, QWEN, {}, "it is no dspark checkpoint"),
        (QWEN, None, {}, "set its model"),
        (QWEN, ASSISTANT, {"method": "mtp"}, "only for Gemma 4"),
        (GEMMA, ASSISTANT | {"backbone_hidden_size": 96}, {"method": "mtp"}, "a width of 96"),
        (GEMMA, None, {"method": "gemma4_mtp"}, "name an assistant"),
        (QWEN, DSPARK, {"draft_tensor_parallel_size": 2}, "must be 1 or the target's"),
        (QWEN, DSPARK, {"draft_sample_method": "probabilistic"}, "draft_sample_method: .*'greedy'"),
        (QWEN, DFLASH2, {"method": "dflash", "colocate": True}, "unknown key .*colocate"),
    ],
)
def test_one_that_cannot_run_is_refused_with_the_cause(settings, target, own, keys, cause):
    with pytest.raises(ConfigError, match=cause):
        settings(target, own, **{"method": "dspark"} | keys)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"method": "medusa", "model": "m"}, "medusa:m cannot run beside dspark:own"),
        ({"method": "gemma4_mtp", "model": "m", "backend": "vllm"}, "only one speculator"),
    ],
)
def test_it_is_the_only_reader_of_the_targets_states(settings, other, cause):
    with pytest.raises(ConfigError, match=cause):
        settings(QWEN, DSPARK, other, method="dspark")


@pytest.mark.parametrize(
    ("entry", "in_vllm"),
    [
        ({"method": "dflash", "model": "maker/Qwen3-8B-DFlash2"}, False),
        ({"method": "dflash", "model": "maker/Qwen3-8B-DFlash2", "attention_backend": "FLASH_ATTN"}, True),
        ({"method": "mtp", "model": "google/gemma-4-31B-it-assistant"}, False),
        ({"method": "gemma4_mtp", "model": "maker/own", "quantization": "fp8"}, True),
        ({"method": "dspark", "model": "maker/own", "dspark_draft_topk": 16}, False),
        ({"method": "dspark"}, True),
        ({"method": "mtp"}, False),
        ({"method": "eagle3", "model": "maker/head", "backend": "vllm"}, True),
    ],
)
def test_a_method_that_both_have_goes_by_its_keys_also_when_sent_to_the_cluster(entry, in_vllm):
    (options,) = parse_live_config({"speculative_config": entry})
    assert isinstance(options, SpeculatorOptions) == in_vllm == (options.backends == ("vllm",))
    assert parse_live_config({"speculative_config": options.model_dump(mode="json")}) == [options]


def test_it_shares_requests_with_models_and_not_with_lookups():
    entries = [{"method": "dspark", "share": 0.25}, {"model": "draft"}, {"method": "suffix"}]
    assert share_ranges(parse_live_config({"speculative_config": entries})) == [(0, 0.25), (0.25, 1), (0, 1)]
