"""LoRA adapters against PEFT: in one batch, in every family and format, and those that are refused."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.errors import ConfigError, RequestError
from tests.support.adapters import load_adapters, peft_greedy, peft_logits, trained_adapter
from tests.support.engine import Engine, generation, run_all, run_rounds, speculated
from tests.support.models import random_prompts

SETTINGS = {
    "all": {"r": 16, "lora_alpha": 32},
    "attention": {"target_modules": ["q_proj", "v_proj"], "lora_alpha": 64, "layers_to_transform": [1]},
    "patterned": {"r": 3, "use_rslora": True, "rank_pattern": {"up_proj": 7}, "alpha_pattern": {"o_proj": 5}},
}
NAMES, PROMPTS = ["", *SETTINGS], random_prompts(4, 34, 70)


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    return {
        name: trained_adapter(tiny(), tmp_path_factory.mktemp(name), seed, **own)
        for seed, (name, own) in enumerate(SETTINGS.items())
    }


def engine_with(model, adapters, proposers=None, max_loras=3, **options):
    engine = Engine(model, proposers, max_loras=max_loras, **options)
    load_adapters(engine, adapters)
    return engine


def asked(name, prompt, count=20, **options):
    return replace(generation(prompt, count, **options), adapter_name=name)


@pytest.mark.parametrize(
    "options", [{}, {"cpu_kernels": False}, {"max_loras": 1}, {"second_rank": True}], ids=str
)
def test_three_adapters_and_the_base_model_in_one_batch_give_pefts_text(tiny, adapters, second_rank, options):
    options = options | ({"second_rank": second_rank} if "second_rank" in options else {})
    draft = {"model": tiny(noise=0.05), "num_speculative_tokens": 3}
    engine = engine_with(tiny(), adapters, draft, max_num_batched_tokens=96, **options)
    pairs = [(name, prompt) for prompt in PROMPTS[:2] for name in NAMES]
    outputs = run_all(engine.router, [asked(*pair) for pair in pairs])
    texts = [output.tokens for output in outputs]
    assert texts == [peft_greedy(tiny(), adapters.get(name), prompt, 20) for name, prompt in pairs]
    assert len(set(texts)) == len(texts) and all(speculated(outputs[i::4]) for i in range(4))
    assert set(engine.counts.by("adapter")) == set(SETTINGS)
    assert len({output.weights.fingerprint for output in outputs}) == len(NAMES)
    if "max_loras" not in options:
        assert engine.counts.total.batch_sizes / engine.counts.total.rounds > 4


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"quantization": "int4"}], ids=str)
def test_a_request_has_the_same_bits_alone_and_beside_other_adapters(tiny, adapters, options):
    draft = {"model": tiny(noise=0.05), "num_speculative_tokens": 3}
    engine = engine_with(tiny(), adapters, draft, enable_prefix_caching=False, **options)

    def run(names, depth):
        sampled = {"depth": depth, "temperature": 0.6, "seed": 3, "logprobs": 2}
        return run_all(engine.router, [asked(name, PROMPTS[0], **sampled) for name in names])

    together = run(NAMES, 3)
    assert [each.logprobs for each in together] == [run([name], 0)[0].logprobs for name in NAMES]
    assert len({each.logprobs for each in together}) == len(NAMES) and speculated(together)


def test_the_prefix_cache_keeps_adapters_apart(tiny, adapters):
    engine = engine_with(tiny(), adapters)
    cached = [run_all(engine.router, [asked(name, PROMPTS[0], 2)])[0].cached_tokens for name in NAMES * 2]
    assert cached[:4] == [0] * 4 and min(cached[4:]) >= 32


@pytest.mark.parametrize(
    "architecture, targets",
    [
        ("gpt2", "all-linear"),
        ("phi3", "all-linear"),
        ("gemma3_text", "all-linear"),
        ("qwen3_5_text", "all-linear"),
        ("gemma4_unified_text", "all-linear"),
        ("qwen3_next", r".*(in_proj_\w+|out_proj|[qkvo]_proj)"),
        ("deepseek_v3", r".*(q_[ab]_proj|kv_a_proj_with_mqa|o_proj)"),
    ],
)
def test_other_kinds_of_layer_match_pefts_logits(tiny, tmp_path, architecture, targets):
    model = tiny(architecture)
    adapter = trained_adapter(model, tmp_path, target_modules=targets)
    engine = engine_with(model, {"tuned": adapter})
    names = ["tuned", ""]
    outputs = run_all(engine.router, [asked(name, PROMPTS[0], 6, logprobs=0) for name in names])
    for path, output in zip((adapter, None), outputs, strict=True):
        expected = peft_logits(model, path, PROMPTS[0] + output.tokens).log_softmax(1)[-7:-1].amax(1)
        torch.testing.assert_close(
            torch.tensor([e.chosen for e in output.logprobs]), expected, atol=2e-3, rtol=0
        )
    assert outputs[0].logprobs != outputs[1].logprobs


def test_an_adapter_that_waits_for_the_only_slot_is_not_overtaken_for_ever(tiny, adapters):
    engine, order = engine_with(tiny(), adapters, max_loras=1), []
    names = ["all", "attention", "all", "", "all"]
    requests = [engine.router.submit(asked(name, PROMPTS[0], 4)) for name in names]
    engine.router.deliver = lambda news: order.extend(name for name, output in news if output.ending)
    run_rounds(engine.router)
    assert order == [requests[index].id for index in (0, 3, 1, 2, 4)]


def edited(adapter, folder, config=None, tensors=lambda tensors: tensors):
    shutil.copytree(adapter, folder, dirs_exist_ok=True)
    settings, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | (config or {})))
    save_file(tensors(load_file(Path(adapter, weights.name))), weights)
    return str(folder)


QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"
HEAD = {
    f"base_model.model.lm_head.lora_{k}.weight": torch.ones(s) for k, s in (("A", (2, 64)), ("B", (258, 2)))
}


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"config": {"use_dora": True}}, "uses use_dora"),
        ({"config": {"modules_to_save": ["lm_head"]}}, "uses modules_to_save"),
        ({"config": {"peft_type": "IA3"}}, "uses peft_type IA3"),
        ({"config": {"init_lora_weights": "pissa"}}, "uses init_lora_weights pissa"),
        ({"config": {"alora_invocation_tokens": [1]}}, "uses alora_invocation_tokens"),
        ({"config": {"lora_alpha": None}}, "no usable lora_alpha"),
        ({"tensors": lambda own: own | HEAD}, "changes lm_head"),
        (
            {"tensors": lambda own: own | {"model.embed_tokens.lora_embedding_A": torch.ones(2, 2)}},
            "embed_tokens",
        ),
        (
            {"tensors": lambda own: own | {f"{QUERIES}.lora_A.weight": torch.ones(16, 48)}},
            "for another model",
        ),
        ({"tensors": lambda own: own | {f"{QUERIES}.lora_A.weight": torch.ones(5, 64)}}, "q_proj lacks"),
        ({"tensors": lambda own: {key: each / 0 for key, each in own.items()}}, "not finite"),
    ],
)
def test_an_adapter_that_cannot_be_served_is_refused_by_name(tiny, adapters, tmp_path, change, cause):
    with pytest.raises(ConfigError, match=cause):
        engine_with(tiny(), {"bad": edited(adapters["all"], tmp_path, **change)})


def test_files_as_people_have_them(tiny, adapters, tmp_path):
    with pytest.raises(ConfigError, match="has rank 16, and max_lora_rank is 8"):
        engine_with(tiny(), adapters, max_lora_rank=8)
    with pytest.raises(ConfigError, match="is not a PEFT adapter"):
        engine_with(tiny(), {"model": tiny()})
    folder = Path(edited(adapters["all"], tmp_path))
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()), indent=1), "utf-8-sig", newline="\r\n")
    torch.save(load_file(weights), folder / "adapter_model.bin")
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(ConfigError, match="cannot be read"):
        engine_with(tiny(), {"cut": str(folder)})
    weights.unlink()
    engine = engine_with(tiny(), {"pickled": str(folder), "all": adapters["all"]})
    assert len({adapter.id for adapter in engine.router.state.adapters}) == 1
    with pytest.raises(RequestError, match="'other' has been unloaded"):
        engine.router.submit(asked("other", PROMPTS[0]))
