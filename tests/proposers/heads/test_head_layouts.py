"""Each published layout against an independent implementation. vLLM's are in tests/vllm."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers.modeling_layers import MtpModel

from engine.model.spec import FINAL
from tests.support import head_references, heads
from tests.support.engine import Engine
from tests.support.models import random_prompts, stock

(PROMPT,) = random_prompts(1, 45, 45)
_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
_HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"


def assert_close(logits, expected):
    torch.testing.assert_close(logits, expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["glm4_moe", "deepseek_v3"])
def test_mtp_has_the_logits_of_transformers_looped(tiny, tmp_path, monkeypatch, architecture):
    target = heads.with_mtp(tiny(architecture), tmp_path / "target")
    # transformers looks for the layer by the number that it has in the real models.
    monkeypatch.setattr(stock(target), "_keys_to_ignore_on_load_unexpected", [r"model\.layers\.2.*"])
    reference = MtpModel.from_pretrained(stock(target)).eval()
    for text, chain, logits in heads.rounds_of(Engine(target, {"method": "mtp"}), PROMPT, monkeypatch):
        tokens, states = list(text[1:]), heads.stock_states(target, text[:-1], [FINAL])[None]
        for token, row in zip(chain, logits, strict=True):
            with torch.inference_mode():
                positions = torch.arange(1, len(tokens) + 1)[None]
                last = reference.forward_layer(0, states, positions, None, input_ids=torch.tensor([tokens]))[
                    :, -1:
                ]
                torch.testing.assert_close(row, reference.shared_head(last)[0, 0], atol=2e-4, rtol=0)
            tokens, states = [*tokens, token], torch.cat([states, last], dim=1)
        assert len(chain) == 4


@pytest.mark.parametrize(("file", "blocks"), [("medusa_lm_head.pt", 1), ("medusa_lm_head.safetensors", 2)])
def test_medusa_has_the_logits_of_the_papers_formula(tiny, tmp_path, monkeypatch, file, blocks):
    folder = heads.medusa(tmp_path / "head", file, blocks)
    w = (torch.load if file.endswith(".pt") else load_file)(Path(folder, file))
    engine = Engine(tiny(), {"method": "medusa", "model": folder})
    for text, chain, logits in heads.rounds_of(engine, PROMPT, monkeypatch):
        for k in range(4):
            h = heads.stock_states(tiny(), text[:-1], [FINAL])[-1]
            for b in range(blocks):
                h = F.silu(w[f"{k}.{b}.linear.weight"] @ h + w[f"{k}.{b}.linear.bias"]) + h
            torch.testing.assert_close(logits[k], w[f"{k}.{blocks}.weight"] @ h, atol=2e-4, rtol=0)
        assert chain == tuple(logits.argmax(1).tolist())


@pytest.mark.parametrize(
    ("architecture", "wrapper", "changes"),
    [
        ("qwen3_5_text", None, {"tie_word_embeddings": True}),
        ("qwen3_5_moe_text", "qwen3_5_moe", {}),
        ("qwen3_next", None, {"mlp_only_layers": []}),
    ],
)
def test_qwens_mtp_has_the_logits_of_transformers_layer(
    tiny, tmp_path, monkeypatch, architecture, wrapper, changes
):
    changes = changes | _HYBRID
    donor = tiny(architecture, seed=1, **changes)
    whole = (
        tiny.multimodal(wrapper, architecture, _TOWER, **changes)
        if wrapper
        else tiny(architecture, **changes)
    )
    target = heads.with_qwen_mtp(whole, donor, tmp_path / "target")
    for text, chain, logits in heads.rounds_of(Engine(target, {"method": "mtp"}), PROMPT, monkeypatch):
        states = heads.stock_states(target, text[:-1], [FINAL])
        assert_close(logits, head_references.qwen_mtp(target, donor, states, text, chain))


@pytest.mark.parametrize(
    ("architecture", "block"),
    [
        ("deepseek_v3", (16, 48)),
        ("glm4_moe", "channel"),
        ("glm4_moe", "tensor"),
        ("qwen3_5_moe_text", (24, 16)),
    ],
)
def test_an_mtp_layer_in_fp8_computes_with_the_numbers_that_it_stands_for(
    tiny, tmp_path, monkeypatch, architecture, block
):
    if "qwen" in architecture:
        whole = heads.with_qwen_mtp(
            *(tiny(architecture, seed=s, **_HYBRID) for s in (0, 1)), tmp_path / "whole"
        )
        heads.stack_experts(whole, "mtp.layers.0.mlp.experts")
    else:
        whole = heads.with_mtp(tiny(architecture), tmp_path / "whole")
    stored, meant = heads.in_fp8(whole, tmp_path, block)
    monkeypatch.setattr(heads, "stock", lambda _: stock(meant))  # transformers runs FP8 only on a GPU
    ours, expected, unrounded = (
        heads.rounds_beside_stock(target, {"method": "mtp"}, PROMPT, monkeypatch)[-1][2]
        for target in (stored, meant, whole)
    )
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
    assert 1e-3 < (ours - unrounded)[0].abs().max() < 0.5


def check_eagle3(target, head, monkeypatch, aux_layers=(1, 2, 4), **meaning):
    for text, chain, logits in heads.rounds_beside_stock(
        target, {"method": "eagle3", "model": head}, PROMPT, monkeypatch
    ):
        states = heads.stock_states(target, text[:-1], aux_layers)
        assert_close(logits, head_references.eagle3(head, stock(target), states, text, chain, **meaning))


_WINDOW = {"layer_types": ["sliding_attention"], "sliding_window": 7}
_IMAGES = {
    "rope_type": "default",
    "rope_theta": 5000.0,
    "mrope_section": [2, 1, 1],
    "partial_rotary_factor": 0.25,
}
EAGLE3 = {
    "the authors'": ({_AUX_LAYERS_KEY: None}, {"aux_layers": (2, 3, 3)}),
    "SpecForge's": (
        {_AUX_LAYERS_KEY: None, "eagle_config": {_AUX_LAYERS_KEY: [0, 2, 4]}},
        {"aux_layers": (1, 3, 5)},
    ),
    "3.1": ({"fc_norm": True, "norm_output": True}, {"feeds_normed": True}),
    "partly rotated": ({"partial_rotary_factor": 0.5}, {"turned": 16}),
    "for images": ({"rope_scaling": {"type": "mrope", "mrope_section": [6, 5, 5]}}, {}),
    "with an unused window": ({"sliding_window": 7, "use_sliding_window": False, "model_type": "qwen3"}, {}),
    "speculators'": ({"speculators": True, "norm_before_fc": True}, {"normed_residual": True}),
    "speculators' sliding": (
        {"speculators": True, "norm_before_residual": False, "layer": _WINDOW | {"rope_parameters": _IMAGES}},
        {"window": 7, "turned": 8},
    ),
    "speculators' Qwen3": (
        {"speculators": True, "layer": _WINDOW | {"model_type": "qwen3"}},
        {"normed_residual": True, "window": 7},
    ),
}


@pytest.mark.parametrize("layout", EAGLE3)
def test_eagle3(tiny, tmp_path, monkeypatch, layout):
    changes, meaning = EAGLE3[layout]
    check_eagle3(tiny(**heads.TARGET), heads.eagle3(tmp_path / "head", **changes), monkeypatch, **meaning)


def check_dflash(target, head, monkeypatch, first=1, cap=None, runtime=(), **meaning):
    config, depth = {"method": "dflash", "model": head}, heads.BLOCK - first
    for text, _, logits in heads.rounds_beside_stock(
        target, config, PROMPT, monkeypatch, depth, **dict(runtime)
    ):
        states, block = (
            heads.stock_states(target, text[:-1], [1, 4]),
            [text[-1]] + [heads.MASK] * (heads.BLOCK - 1),
        )
        expected = head_references.dflash(head, stock(target), states, block, **meaning)[first:]
        assert_close(logits, cap(expected) if cap else expected)


_OWN = {"mask_token_id": heads.MASK, "target_layer_ids": [0, 3]}
_MIXED = {"windows": (7, 0), "causal": (True, False)}
DFLASH = {
    "the authors'": ({}, {}),
    "sliding, then full": ({"layer": heads.MIXED}, _MIXED),
    "the same without kernels": ({"layer": heads.MIXED}, _MIXED | {"runtime": {"cpu_kernels": False}}),
    "full, then sliding": (
        {"layer": heads.SLIDING, "layer_types": ["full_attention", "sliding_attention"]},
        {"windows": (0, 7), "causal": (False, True)},
    ),
    "said not to be causal": ({"layer": heads.MIXED, "is_causal": False}, {"windows": (7, 0)}),
    "use_swa": ({"dflash_config": _OWN | {"use_swa": True, "swa_window_size": 9}}, {"windows": (9, 9)}),
    "partly rotated": ({"partial_rotary_factor": 0.25}, {"turned": 8}),
    "with scaled ends": (
        {"input_embedding_scale": 3.0, "output_multiplier": 2.0, "final_logit_softcapping": 1.5},
        {"scale": 3.0, "cap": lambda logits: 1.5 * (2 * logits / 1.5).tanh()},
    ),
    "speculators'": (
        {"speculators": True, "layer": heads.SLIDING},
        {"windows": (7, 7), "causal": (True, True)},
    ),
    "speculators' mixed": (
        {"speculators": True, "layer": heads.MIXED, "sliding_window_non_causal": False},
        _MIXED,
    ),
    "speculators' from the anchor": (
        {
            "speculators": True,
            "layer": heads.MIXED,
            "sliding_window_non_causal": True,
            "sample_from_anchor": True,
        },
        {"windows": (7, 0), "first": 0},
    ),
}


@pytest.mark.parametrize("layout", DFLASH)
def test_dflash(tiny, tmp_path, monkeypatch, layout):
    changes, meaning = DFLASH[layout]
    check_dflash(tiny(**heads.TARGET), heads.dflash(tmp_path / "head", **changes), monkeypatch, **meaning)


def test_dflash_with_a_learned_mask(tiny, tmp_path, monkeypatch):
    head = heads.dflash(tmp_path / "head")
    torch.save({"embedding": torch.linspace(-1, 1, heads.WIDTH)}, Path(head, "mask_embedding.pt"))
    check_dflash(tiny(**heads.TARGET), head, monkeypatch)


def test_only_the_authors_dflash_scales_gemmas_embedding(tiny, tmp_path, monkeypatch):
    kinds = ["sliding_attention", "full_attention"] * 3
    target = tiny("gemma3_text", **heads.TARGET, layer_types=kinds, tie_word_embeddings=True)
    check_dflash(target, heads.dflash(tmp_path / "authors"), monkeypatch, scale=heads.WIDTH**0.5)
    check_dflash(target, heads.dflash(tmp_path / "stated", input_embedding_scale=1), monkeypatch)
    check_dflash(target, heads.dflash(tmp_path / "speculators", speculators=True), monkeypatch)
    check_eagle3(target, heads.eagle3(tmp_path / "eagle3"), monkeypatch)


def _nemotron(tiny):
    mamba = {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1, "ssm_state_size": 8, "chunk_size": 16}
    return tiny("nemotron_h", layers_block_type=["mamba", "attention", "mlp"] * 2, **mamba, **heads.TARGET)


def _llava(tiny):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return tiny.multimodal("llava", "granite", tower, **heads.TARGET)


def _qwen(tiny):
    kinds = _HYBRID["layer_types"] * 3
    return tiny.multimodal("qwen3_5", "qwen3_5_text", _TOWER, **heads.TARGET, layer_types=kinds)


@pytest.mark.parametrize(
    ("make", "embedding"),
    [
        (_nemotron, "backbone.embeddings.weight"),
        (_llava, "language_model.model.embed_tokens.weight"),
        (_qwen, "model.language_model.embed_tokens.weight"),
    ],
)
def test_heads_find_the_ends_of_other_engines_targets(tiny, tmp_path, monkeypatch, make, embedding):
    target = make(tiny)
    assert embedding in head_references.weights_of(target)
    check_dflash(target, heads.dflash(tmp_path / "dflash"), monkeypatch)
    check_eagle3(target, heads.eagle3(tmp_path / "eagle3"), monkeypatch)
