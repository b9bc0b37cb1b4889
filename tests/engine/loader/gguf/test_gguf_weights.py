"""The reference is transformers, with the weights that a file stands for."""

import logging
import math
from itertools import product
from unittest.mock import patch

import pytest
import torch

from app.config.server import ServerConfig
from app.plan.plan import make_plan
from engine.cache.batch import Span
from engine.errors import ConfigError
from engine.loader.config import read_config
from engine.loader.gguf import architectures
from engine.loader.gguf.model import find_gguf
from engine.loader.tensor_files import open_tensors
from engine.logs import logger
from engine.model.spec import Runtime
from engine.native.loading import load_decoder
from engine.quant.matrix import BLOCK_TYPES, MXFP4, Q8_0
from tests.support import heads
from tests.support.engine import Engine
from tests.support.folders import dry_run, refusal
from tests.support.gguf_files import NAMES, original_of, write_gguf
from tests.support.models import SMALL_GEMMA4, WINDOW, random_prompts, spec_of, stock_greedy, stock_logits

(PROMPT,) = random_prompts(1, 40, 40)
WIDE = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 8, "initializer_range": 0.04}
MIXED = {"embed|[qk]_proj": "Q4_K", "v_proj|head": "Q6_K", "down": "Q5_K", "o_proj": "Q4_0", "proj": "Q8_0"}

_NO_WINDOW = {"sliding_window": None, "use_sliding_window": False}
_SCALED = {"rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 128}
_LLAMA3 = _SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONG = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
# As the published models are, in what a file has no room to state.
_AS_PUBLISHED = {
    "llama": {"rope_parameters": _LLAMA3, "tie_word_embeddings": True, "attention_bias": True},
    "mixtral": _NO_WINDOW,
    "smollm3": _NO_WINDOW,
    "qwen2": _NO_WINDOW | {"rope_parameters": _SCALED | {"rope_type": "yarn"}},
    "qwen3": _NO_WINDOW,
    "qwen3_moe": _NO_WINDOW | {"mlp_only_layers": []},
    "phi3": {"rope_parameters": _LONG, "original_max_position_embeddings": 128},
    "gemma3_text": {"query_pre_attn_scalar": 32},
    "gemma4_text": {"num_global_key_value_heads": 1},
    "gpt_oss": {"swiglu_limit": 7.0},
}


def assert_logits(name, original, tolerance=2e-4):
    decoder = load_decoder(spec_of(name), Runtime(dtype="float32", cpu_kernels=False, kv_cache_tokens=256))
    logits = decoder.forward([Span(PROMPT, range(3), 0, len(PROMPT), num_logits=len(PROMPT))])
    torch.testing.assert_close(logits, stock_logits(original, PROMPT), atol=tolerance, rtol=0)


@pytest.fixture(scope="module")
def mixed(tiny, tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("gguf") / "mixed.gguf", tiny(**WIDE), MIXED)


@pytest.mark.parametrize(
    ("architecture", "config"),
    [*((each, _AS_PUBLISHED.get(each, {})) for each in NAMES), ("gemma4_text", SMALL_GEMMA4)],
)
def test_each_architecture_has_the_logits_of_its_original(tiny, tmp_path, architecture, config):
    original = tiny(architecture, **config)
    assert_logits(write_gguf(tmp_path / "model.gguf", original), original)


@pytest.mark.parametrize(
    ("stated", "scale"), [({"attn_factor": 0.8782488562869419}, 1.0), ({"attention_factor": 1.25}, 1.25)]
)
def test_yarn_has_the_makers_scale_from_either_format(tiny, tmp_path, stated, scale):
    """transformers ignores `attn_factor`, so the reference is given the scale that it stands for."""
    yarn = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 256}
    original, reference = (
        tiny("qwen3", **_NO_WINDOW, rope_parameters=yarn | own)
        for own in (stated, {"attention_factor": scale})
    )
    assert_logits(original, reference)
    assert_logits(write_gguf(tmp_path / "model.gguf", original), reference)
    plan = make_plan(ServerConfig(model=original, backend="vllm"))
    given = plan.resolved.vllm.arguments.get("hf_overrides", {"rope_parameters": stated})
    assert given["rope_parameters"]["attention_factor"] == pytest.approx(scale)


@pytest.mark.parametrize(
    ("metadata", "scale"),
    [
        ({"general.name": "DeepSeek R1 0528 Qwen3 8B"}, 1.0),
        ({"llama.rope.scaling.yarn_log_multiplier": 1.0}, 1.0),
        ({"llama.rope.scaling.attn_factor": 2.0}, 2 * 1.1386294),
        ({"llama.rope.scaling.attn_factor": 2.0, "llama.rope.scaling.type": "linear"}, 2.0),
    ],
)
def test_the_other_settings_that_scale_the_rotation(tiny, tmp_path, metadata, scale):
    yarn = {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}
    rotary = spec_of(write_gguf(tmp_path / "model.gguf", tiny(), None, yarn | metadata)).kinds[0].rotary
    assert rotary.scale == pytest.approx(scale)
    assert rotary.frequencies[-1] == pytest.approx(spec_of(tiny()).kinds[0].rotary.frequencies[-1] / 4)


def test_mistrals_window_comes_from_the_file_or_from_the_models_sizes(tiny, tmp_path, monkeypatch):
    assert_logits(write_gguf(tmp_path / "stated.gguf", tiny(sliding_window=WINDOW)), tiny("mistral"))
    monkeypatch.setattr(architectures, "_MISTRAL_SIZES", {"block_count": 2, "embedding_length": 64})
    monkeypatch.setattr(architectures, "_MISTRAL_WINDOW", WINDOW)
    assert_logits(name := write_gguf(tmp_path / "unstated.gguf", tiny()), tiny("mistral"))
    assert (spec_of(name).max_model_len, spec_of(name).length_reason) == (1024, None)


@pytest.mark.parametrize(
    ("architecture", "metadata", "length"),
    [
        ("llama", {}, 4096),
        ("llama", {"llama.rope.freq_base": 1e6}, 32768),
        ("llama", {"llama.attention.sliding_window": 0}, 32768),
        ("qwen2", {}, WINDOW),
    ],
)
def test_a_file_that_may_have_a_window_is_served_as_far_as_is_sure(
    tiny, tmp_path, architecture, metadata, length
):
    stated = metadata | {f"{architecture}.context_length": 32768}
    plan = dry_run(name := write_gguf(tmp_path / "model.gguf", tiny(architecture), None, stated))
    assert plan["max_model_len"] == length
    assert ("sliding window" in plan.get("max_model_len_reason", "")) == (length < 32768)
    assert dry_run(name, max_model_len=9000)["max_model_len"] == 9000


@pytest.mark.parametrize("architecture", ["llama", "glm4_moe", "qwen3_5_moe_text", "gemma4_text", "phi3"])
def test_any_numeric_setting_that_is_nonsense_is_refused_by_name(tiny, tmp_path, architecture):
    name = write_gguf(tmp_path / "model.gguf", tiny(architecture, **_AS_PUBLISHED.get(architecture, {})))
    metadata = find_gguf(name).metadata
    numeric = [key for key in metadata if key.startswith(f"{NAMES[architecture]}.") and "type" not in key]
    assert len(numeric) > 10
    for key, value in product(numeric, (-1, 2**40, math.nan, math.inf, "7", [3.5])):
        if "freq_base" not in key or value != 2**40:
            with patch.dict(metadata, {key: value}), pytest.raises(ConfigError, match=f"{key} is"):
                read_config(name)


@pytest.mark.parametrize(
    ("architecture", "key", "value", "cause"),
    [
        ("llama", "block_count", 1, "block_count is 1, and must be what its tensors show: 2 layers"),
        ("llama", "block_count", 3, "block_count is 3"),
        ("llama", "block_count", 10**9, "block_count is 1000000000"),
        ("llama", "context_length", -1, "context_length is -1"),
        ("llama", "nextn_predict_layers", 1, "nextn_predict_layers is 1"),
        ("llama", "attention.head_count_kv", 3, "a divisor of its 4 attention heads"),
        ("llama", "rope.dimension_count", 16, "a head's 32"),
        ("glm4_moe", "expert_used_count", 5, "from 1 to 4"),
        ("glm4_moe", "expert_count", 10**6, "has the shape"),
        ("glm4_moe", "expert_shared_count", 0, "_shexp.weight, which its metadata leaves unused"),
        ("glm4_moe", "expert_gating_func", 1, "only the sigmoid"),
        ("gemma3_text", "attention.sliding_window_pattern", [True], "a list for 2 layers"),
    ],
)
def test_a_setting_that_contradicts_the_rest_of_the_file_is_refused(
    tiny, tmp_path, architecture, key, value, cause
):
    original = tiny(architecture, **_AS_PUBLISHED.get(architecture, {}))
    assert cause in refusal(
        write_gguf(tmp_path / "a.gguf", original, None, {f"{NAMES[architecture]}.{key}": value})
    )


@pytest.mark.parametrize("tensors", [{}, {"blk.2.nextn.enorm.weight": torch.ones(64).numpy()}])
def test_an_mtp_layer_is_counted_whether_or_not_its_tensors_are_there(tiny, tmp_path, tensors):
    stated = {"llama.block_count": 3, "llama.nextn_predict_layers": 1}
    assert_logits(write_gguf(tmp_path / "model.gguf", tiny(), None, stated, tensors), tiny())


def test_a_file_of_several_types_has_the_logits_of_its_blocks(mixed):
    assert spec_of(mixed).dtype == "bfloat16"
    assert_logits(mixed, original_of(mixed))


def test_quantised_experts(tiny, tmp_path):
    original = tiny("mixtral", **_NO_WINDOW)
    name = write_gguf(tmp_path / "model.gguf", original, {"w1|w3": "Q4_0", "w2": "Q8_0"})
    assert_logits(name, original_of(name))


@pytest.mark.parametrize(("kind", "dtype"), [("F16", "float16"), ("BF16", "bfloat16")])
def test_a_plain_file_has_the_dtype_of_its_matrices(tiny, tmp_path, kind, dtype):
    name = write_gguf(tmp_path / "model.gguf", tiny(), {"": kind})
    assert spec_of(name).dtype == dtype
    assert_logits(name, original_of(name))


def test_two_ranks_whose_border_lies_inside_a_block(mixed, second_rank):
    prompts = random_prompts(3)
    engine = Engine(mixed, second_rank=second_rank, cpu_kernels=False)
    assert engine.tokens(prompts, 8, temperature=0) == stock_greedy(original_of(mixed), prompts, 8)


def test_a_part_of_a_matrix_keeps_only_its_own_blocks(mixed):
    ours, theirs = (open_tensors(name, torch.float32) for name in (mixed, original_of(mixed)))
    for key, shape, index, kind, blocks in [
        ("mlp.down_proj", (256, 768), (slice(3, 40), slice(384, 768)), "Q5_K", 2),
        ("self_attn.q_proj", (256, 256), (slice(40, 100),), "Q4_K", 1),
    ]:
        asked = f"model.layers.1.{key}.weight", shape, *index
        part, expected = ours.matrix(*asked), theirs.read(*asked)
        assert part.type == BLOCK_TYPES[kind]
        assert part.data.untyped_storage().nbytes() == len(expected) * blocks * part.type.nbytes
        assert torch.equal(part.expand(torch.float32), expected) and torch.equal(ours.read(*asked), expected)


def test_types_without_kernels_become_q8_0_and_one_line_says_so(tiny, tmp_path, caplog):
    name = write_gguf(tmp_path / "model.gguf", tiny(), {"attn": "Q5_0", "mlp": "MXFP4"})
    logger.addHandler(caplog.handler)
    try:
        with caplog.at_level(logging.INFO, logger.name):
            assert_logits(name, original_of(name), 0.06)
    finally:
        logger.removeHandler(caplog.handler)
    (line,) = set(caplog.records)
    assert "in Q5_0, which" in line.message and "expanded to Q8_0" in line.message
    tensors = open_tensors(name, torch.float32)
    assert tensors.matrix("model.layers.0.self_attn.o_proj.weight", (64, 128)).type == Q8_0
    assert tensors.matrix("model.layers.0.mlp.up_proj.weight", (128, 64)).type == MXFP4


def test_a_seed_gives_the_same_text_with_any_drafter(tiny, tmp_path):
    target = write_gguf(tmp_path / "target.gguf", tiny(), {"": "Q8_0"})
    draft = write_gguf(tmp_path / "draft.gguf", tiny(), {"": "Q4_0"})
    prompts, sampling = [prompt * 2 for prompt in random_prompts(3)], {"temperature": 0.05, "seed": 3}
    plain = Engine(target).tokens(prompts, 48, **sampling)
    for proposer in (
        {"model": draft},
        {"model": tiny(noise=0.1)},
        {"method": "ngram", "prompt_lookup_min": 1},
    ):
        options = {"method": "draft_model", "num_speculative_tokens": 3} | proposer
        engine = Engine(target, options)
        assert engine.tokens(prompts, 48, **sampling) == plain
        assert 0 < engine.counts.total.accepted_tokens < engine.counts.total.draft_tokens


def test_heads_read_the_embedding_and_output_layer_of_a_file(tiny, tmp_path):
    original, proposers = heads.all_heads(tiny, tmp_path)
    engine = Engine(write_gguf(tmp_path / "target.gguf", original, {"": "Q8_0"}), proposers)
    options = {"logit_bias": tuple(heads.few_tokens(tmp_path).items()), "frequency_penalty": 0.5, "seed": 2}
    plain = engine.tokens(random_prompts(2), 24, depth=0, **options)
    for method in heads.METHODS:
        outputs = engine.run(random_prompts(2), 24, method=method, depth=3, **options)
        assert [output.tokens for output in outputs] == plain
        assert 0 < outputs[0].ending.acceptance.accepted_tokens < outputs[0].ending.acceptance.draft_tokens
