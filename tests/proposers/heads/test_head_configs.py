"""What is read from the configs of real heads and targets, and which heads are refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.errors import ConfigError
from engine.loader.config import outline
from engine.loader.tokenizer import load_tokenizer
from engine.model.kinds import Experts, LatentAttention, Mlp
from engine.model.spec import FINAL
from proposers.dflash import DFlashOptions
from proposers.registry import parse_live_config
from tests.support import heads
from tests.support.engine import Engine
from tests.support.models import shared_data, spec_of


@pytest.fixture
def described(tiny, tmp_path):
    """described(target, method, head), from nothing but the published configs of those names."""

    def folder(kind, name):
        (tmp_path / kind).mkdir()
        shutil.copy(shared_data(f"{kind}_configs/{name}.json"), tmp_path / kind / "config.json")
        return str(tmp_path / kind)

    def describe(target, method, head=None):
        config = {"method": method} | ({"model": folder("head", head)} if head else {})
        (options,), tokenizer = parse_live_config({"speculative_config": config}), load_tokenizer(tiny())
        return options.describe(outline(folder("model", target), tokenizer, None), tokenizer)

    return describe


def assert_rotary(attention, theta, turned):
    assert attention.rotary.frequencies == pytest.approx(
        [theta ** (-i / turned) for i in range(0, turned, 2)], rel=1e-5
    )


# A head's target, taps and windows; its heads, KV heads and their width; and its rotary base.
HEADS = {
    "gpt-oss-20B-eagle3": ("openai--gpt-oss-20b", (2, 12, 22), [0], (64, 8, 64), 1e4),
    "llama3-8B-eagle3": ("meta-llama--Meta-Llama-3.1-8B", (2, 16, 29), [0], (32, 8, 128), 1e4),
    "qwen3-30B-A3B-eagle3.1": ("Qwen--Qwen3-30B-A3B-FP8", (2, 24, 45), [0], (32, 4, 128), 1e6),
    "qwen3-8b-eagle3": ("Qwen--Qwen3-8B", (2, 18, 33), [0], (32, 8, 128), 1e6),
    "qwen3.5-35b-a3b-eagle3": ("Qwen--Qwen3.5-35B-A3B", (2, 20, 37), [0], (16, 2, 256), 1e7),
    "qwen3-8b-dflash": ("Qwen--Qwen3-8B", (2, 10, 18, 26, 34), [0] * 5, (32, 8, 128), 1e6),
    "qwen3.5-35b-a3b-dflash": ("Qwen--Qwen3.5-35B-A3B", (2, 11, 20, 29, 38), [0] * 8, (32, 4, 128), 1e7),
    # Qwen3.6-27B has the sizes of Qwen3.5-27B.
    "qwen3.6-27b-dflash": ("Qwen--Qwen3.5-27B", (2, 17, 32, 47, 62), [2048] * 4 + [0], (32, 8, 128), 1e7),
}


@pytest.mark.parametrize("head", HEADS)
def test_a_published_head(described, head):
    (target, aux_layers, windows, sizes, theta), dflash = HEADS[head], "dflash" in head
    spec = described(target, "dflash" if dflash else "eagle3", head)
    attentions = [layer[0].kind for layer in spec.model.layers]
    assert (spec.aux_layers, [each.window for each in attentions]) == (aux_layers, windows)
    assert (spec.model.width, spec.model.max_model_len) == (spec.target.width, spec.target.max_model_len)
    assert (spec.model.norms.offset, spec.model.embedding_scale) == (0, 1)
    for each in attentions:
        assert (each.heads, each.kv_heads, each.head_dim, each.query_key_norm) == (*sizes, dflash)
        assert_rotary(each, theta, each.head_dim)
    if dflash:
        assert (spec.settings["block_size"], spec.settings["causal"]) == (16, False)
        assert [each.always_causal for each in attentions] == list(map(bool, windows))
    else:
        assert spec.settings["reduced"] == 32000
        assert spec.settings["fc_norm"] == spec.settings["norm_output"] == head.endswith("3.1")


@pytest.mark.parametrize(("target", "experts"), [("Qwen--Qwen3.5-27B", 0), ("Qwen--Qwen3.5-35B-A3B", 256)])
def test_qwens_mtp_layer(described, target, experts):
    spec = described(target, "mtp")
    attention, feed_forward = spec.model.kinds
    assert (spec.aux_layers, spec.settings["names"].layer, spec.model.norms.offset) == (
        (FINAL,),
        "mtp.layers.0",
        1,
    )
    assert attention.gated and not attention.window
    assert_rotary(attention, 1e7, 64)
    assert feed_forward.count == experts if experts else feed_forward == Mlp(17408)


def test_deepseeks_mtp_layer_in_its_fp8_checkpoint(described):
    spec = described("deepseek-ai--DeepSeek-V3", "mtp")
    assert list(map(type, spec.model.kinds)) == [LatentAttention, Experts]
    assert (spec.settings["names"].layer, spec.model.dtype) == ("model.layers.61", "bfloat16")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("deepseek-ai--DeepSeek-V3.2", "cannot be run.*deepseek_v32"),
        ("zai-org--GLM-5", "cannot be run.*glm_moe_dsa"),
        ("MiniMaxAI--MiniMax-M2.5", "cannot be run.*minimax_m2"),
        ("moonshotai--Kimi-K2.5", "has no MTP layer"),
        ("google--gemma-4-26B-A4B", "has no MTP layer"),
        ("Qwen--Qwen3-30B-A3B-FP8", "has no MTP layer"),
    ],
)
def test_other_models_are_refused_mtp(described, target, message):
    with pytest.raises(ConfigError, match=message):
        described(target, "mtp")


def test_a_published_dspark_head(described):
    spec = described("Qwen--Qwen3-8B", "dspark", "qwen3-8b-dspark")
    assert (spec.aux_layers, spec.model.layer_count) == ((2, 10, 18, 26, 34), 5)
    assert [spec.settings[key] for key in ("block_size", "from_anchor", "markov_rank")] == [7, True, 256]


def test_it_is_refused_under_another_method(described):
    with pytest.raises(ConfigError, match=r"is a DSpark head.*`method: dspark`"):
        described("Qwen--Qwen3-8B", "dflash", "qwen3-8b-dspark")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["DFlash2DraftModel"]}, "lacks selector_rank"),
        ({"speculators": True, "speculators_model_type": "dspark"}, "is a DSpark head.*`method: dspark`"),
        ({"model_type": "gemma4_assistant"}, "is Gemma 4's assistant.*`method: mtp`"),
    ],
)
def test_a_head_of_another_kind_is_named(tiny, tmp_path, changes, message):
    options = DFlashOptions(model=heads.dflash(tmp_path / "head", **changes))
    with pytest.raises(ConfigError, match=message):
        options.describe(spec_of(tiny(**heads.TARGET)), load_tokenizer(tiny()))


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("eagle3", {"hidden_size": 128}, "states of width 128, and the target's are 64"),
        ("eagle3", {"vocab_size": 999}, "vocabulary has 999 tokens, and the target's 258"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, "after 9 layers, and the target has 6"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": "1,2,4"}, "is not a list of layers"),
        ("eagle3", {"num_hidden_layers": 2}, "lack layers.1.self_attn.q_proj.weight"),
        ("eagle3", {"draft_vocab_size": 100}, r"d2t has the shape \(200,\)"),
        ("eagle3", {"speculators": True, "speculators_model_type": "peagle"}, "sets speculators_model_type"),
        ("dflash", {"num_target_layers": 36}, "made for 36 layers, and the target has 6"),
        ("dflash", {"dflash_config": {}}, "lacks target_layer_ids"),
        ("dflash", {"block_size": "16"}, "block_size .* must be from 2 to 64"),
        ("dflash", {"speculators": True, "mask_token_id": 258}, "mask_token_id .* must be from 0 to 257"),
        ("dflash", {"layer_types": ["sliding_attention"] * 2}, "states no sliding_window"),
        ("dflash", {"layer": heads.SLIDING, "layer_types": ["sliding_attention"]}, "layer_types"),
        ("dflash", {"attention_sink_bias": True}, "sets attention_sink_bias"),
        ("dflash", {"architectures": ["DominoDraftModel"]}, "which is not supported"),
        ("medusa", {"medusa_num_heads": 5}, "lack 4.0.linear.weight"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(tiny, tmp_path, method, changes, message):
    config = {"method": method, "model": getattr(heads, method)(tmp_path / "head", **changes)}
    with pytest.raises(ConfigError, match=message):
        heads.beside_stock(tiny(**heads.TARGET), config, (1, 2))


def test_mismatches_that_only_the_weights_show_are_named(tiny, tmp_path):
    medusa = {"method": "medusa", "model": heads.medusa(tmp_path / "medusa")}
    with pytest.raises(ConfigError, match=r"has the shape \(64,.*but the config implies \(128,"):
        Engine(tiny(hidden_size=128), medusa)
    for size, message in [
        (257, "has 258 tokens, and the target 257"),
        (258, "too short for the vocabulary of 258"),
    ]:
        weights = torch.load(Path(medusa["model"], "medusa_lm_head.pt"))
        cut = {key: value[:200] if size == 258 else value for key, value in weights.items()}
        torch.save(cut, Path(medusa["model"], "medusa_lm_head.pt"))
        with pytest.raises(ConfigError, match=message):
            Engine(tiny(vocab_size=size, eos_token_id=256, pad_token_id=256), medusa)
    with pytest.raises(ConfigError, match="has no MTP layer"):
        Engine(tiny(), {"method": "mtp"})
    with pytest.raises(ConfigError, match=r"lack model\.layers\.2\.enorm"):
        Engine(tiny("glm4_moe", num_nextn_predict_layers=1), {"method": "mtp"})
    Path(medusa["model"], "medusa_lm_head.pt").write_text(json.dumps("no weights"))
    with pytest.raises(ConfigError, match=r"medusa_lm_head\.pt\) cannot be read"):
        Engine(tiny(), medusa)


_MIX = "model.layers.2.eh_proj."
_FP8 = torch.zeros(64, 128).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"weight": _FP8}, r"eh_proj\.weight is quantised \(torch.float8"),
        ({"weight": _FP8, "weight_scale_inv": torch.ones(2, 4)}, "does not fit the block size"),
        (
            {"weight": torch.zeros(64, 64, dtype=torch.uint8), "weight_scale": torch.ones(64, 8)},
            "uint8 with scales",
        ),
        ({"qweight": torch.zeros(16, 64, dtype=torch.int32)}, "config does not name"),
    ],
)
def test_an_mtp_layer_in_another_format_is_refused(tiny, tmp_path, stored, message):
    target = heads.with_mtp(tiny(), tmp_path / "target")
    weights = load_file(Path(target, "model.safetensors"))
    del weights[f"{_MIX}weight"]
    save_file(
        weights | {_MIX + key: value for key, value in stored.items()}, Path(target, "model.safetensors")
    )
    with pytest.raises(ConfigError, match=message):
        heads.beside_stock(tiny(), {"method": "mtp", "model": target}, (1, 2))
