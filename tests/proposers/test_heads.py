"""Heads against independent implementations, and inside the engine. vLLM's are in tests/vllm."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from engine.errors import ConfigError
from engine.model.spec import FINAL
from engine.model.states import unpack
from proposers.drafting.drafter import Drafter
from tests.support import heads
from tests.support.engine import Engine, generation, run_all
from tests.support.models import random_prompts, stock, stock_greedy

(PROMPT,) = random_prompts(1, 45, 45)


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


@pytest.fixture(scope="module")
def family(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    return *heads.all_heads(tiny, folder), tuple(heads.few_tokens(folder).items())


@pytest.mark.parametrize(("temperature", "as_on_a_gpu"), [(0.0, False), (0.9, False), (0.9, True)])
@pytest.mark.parametrize("method", heads.METHODS)
def test_a_head_leaves_the_text_unchanged(family, monkeypatch, method, temperature, as_on_a_gpu):
    if as_on_a_gpu:
        monkeypatch.setattr(Drafter, "_can_foresee", lambda *_: True)
    target, proposers, bias = family
    engine, prompts = Engine(target, proposers).favour_speculation(), random_prompts(6)
    options = {"logit_bias": bias, "temperature": temperature, "frequency_penalty": 0.5, "seed": 2}
    plain = engine.tokens(prompts, 30, depth=0, **options)
    for depth in (3, "auto"):
        outputs = engine.run(prompts, 30, method=method, depth=depth, **options)
        assert [output.tokens for output in outputs] == plain
        assert all(output.ending.acceptance.accepted_tokens > 0 for output in outputs)
    assert engine.held_blocks == 0


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("ranks", [1, 2])
def test_heads_get_the_right_states_through_chunks_prefix_hits_and_preemption(
    family, request, ranks, kernels
):
    target, proposers, bias = family
    second_rank = request.getfixturevalue("second_rank") if ranks == 2 else None
    roomy = [each | {"kv_cache_tokens": 2048} for each in proposers]
    engine = Engine(
        target, roomy, second_rank, kv_cache_tokens=256, max_num_batched_tokens=24, cpu_kernels=kernels
    )
    engine.favour_speculation()
    fetched = []

    def states(positions, taps):
        result = engine.target.rank.states(positions, taps)
        for key, rows in unpack(result, torch.device("cpu"), torch.float32).items():
            fetched.append((engine.router.requests[key].tokens, positions[key], tuple(taps), rows))
        return result

    for link in engine.router.links:
        link.channel.proposer.states = states
    prompts = [(*PROMPT, *PROMPT[:25], token) for token in range(4)]
    outputs = run_all(engine.router, [generation(p, 50, "auto", logit_bias=bias) for p in prompts])
    assert engine.counts.get("preemptions") > 0
    assert outputs[-1].ending.cached_tokens == 64
    assert engine.counts.total.accepted_tokens > 0
    assert not engine.counts.get("fallbacks", "draft_lost")
    expected = {}
    for tokens, positions, taps, rows in fetched:
        if (id(tokens), taps) not in expected:
            expected[id(tokens), taps] = heads.stock_states(target, tokens, taps)
        torch.testing.assert_close(
            rows, expected[id(tokens), taps][positions.start : positions.stop], atol=5e-4, rtol=0
        )
    assert len(expected) == 4 * 3


def test_only_new_rows_are_fetched_and_a_head_without_states_falls_back(family):
    target, proposers, _ = family
    engine, asked = Engine(target, proposers[:1]), []
    proposer = engine.router.links[0].channel.proposer

    def states(positions, taps):
        asked.extend(position for own in positions.values() for position in own)
        return engine.target.rank.states(positions if len(asked) < 60 else {}, taps)

    proposer.states = states
    assert engine.tokens([PROMPT], 20, depth=2) == stock_greedy(target, (PROMPT,), 20)
    assert asked[:59] == list(range(59))
    assert engine.counts.get("fallbacks", "draft_lost") > 0


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("eagle3", {"hidden_size": 128}, "states of width 128, and the target's are 64"),
        ("eagle3", {"vocab_size": 999}, "vocabulary has 999 tokens, and the target's 258"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, "after 9 layers, and the target has 6"),
        ("eagle3", {"num_hidden_layers": 2}, "lack layers.1.self_attn.q_proj.weight"),
        ("eagle3", {"draft_vocab_size": 100}, r"d2t has the shape \(200,\)"),
        ("dflash", {"num_target_layers": 36}, "made for 36 layers, and the target has 6"),
        ("dflash", {"dflash_config": {}}, "lacks target_layer_ids"),
        ("dflash", {"is_causal": True}, "sets is_causal"),
        ("dflash", {"layer_types": ["sliding_attention"] * 2}, "sets sliding_attention"),
        ("medusa", {"medusa_num_heads": 5}, "lack 4.0.linear.weight"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(family, tmp_path, method, changes, message):
    with pytest.raises(ConfigError, match=message):
        Engine(family[0], {"method": method, "model": getattr(heads, method)(tmp_path / "head", **changes)})


def test_mismatches_that_only_the_weights_show_are_named(tiny, tmp_path):
    medusa = {"method": "medusa", "model": heads.medusa(tmp_path / "medusa")}
    with pytest.raises(ConfigError, match=r"has the shape \(64, 64\), but the config implies \(128, 128\)"):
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
    target = Path(heads.with_mtp(tiny(), tmp_path / "target"))
    weights, key = load_file(target / "model.safetensors"), "model.layers.2.eh_proj.weight"
    save_file(weights | {key: weights[key].to(torch.float8_e4m3fn)}, target / "model.safetensors")
    with pytest.raises(ConfigError, match=r"eh_proj\.weight is quantised"):
        Engine(str(target), {"method": "mtp"})
