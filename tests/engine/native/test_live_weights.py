"""Weights that are replaced in place, and a rank that sleeps, against a target that was started afresh."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest
import torch
from msgspec import structs
from safetensors.torch import load_file

from engine.errors import ConfigError
from engine.loader.config import read_config
from engine.loader.published.methods import quant_method
from engine.loader.staged import StagedTensor, read_for_staging
from engine.native.describe import check_same_model
from engine.native.live_weights import LiveWeights
from engine.native.loading import ModelLoader, files_of
from tests.support import published
from tests.support.engine import Engine, speculated
from tests.support.models import ARCHITECTURES, SMALL_GEMMA4, random_prompts

PROMPTS = random_prompts(2, 34, 50)


def source_of(tensors, method=None):
    return lambda loader: nullcontext(loader.open_staged("the update", tensors, method))


def staged(folder):
    return source_of(list(read_for_staging(folder)), quant_method(read_config(folder)))


def live(engine):
    return LiveWeights(
        engine.target.rank, lambda: ModelLoader(engine.spec, engine.runtime), "", files_of(engine.spec)
    )


def answers(engine, **options):
    """In a new epoch of the prefix cache, as after any update or sleep."""
    state = engine.router.state
    engine.router.set_state(structs.replace(state, cache_epoch=state.cache_epoch + 1))
    return [
        (each.tokens, each.logprobs)
        for each in engine.run(PROMPTS, 5, temperature=0.8, logprobs=1, **options)
    ]


CASES = [(name, {}, {}) for name in ARCHITECTURES] + [
    ("gemma4_text", SMALL_GEMMA4, {}),
    ("llama", {"tie_word_embeddings": True}, {"dtype": "bfloat16"}),
    ("llama", {"tie_word_embeddings": True}, {"quantization": "int4"}),
    ("llama", {}, {"dtype": "bfloat16", "cpu_kernels": False}),
    ("gpt2", {}, {"quantization": "int8"}),
    ("gpt_oss", {}, {"quantization": "int8"}),
]


@pytest.mark.parametrize("architecture, config, runtime", CASES)
def test_an_updated_target_has_the_bits_of_one_started_on_those_weights(tiny, architecture, config, runtime):
    old, new = (tiny(architecture, noise=noise, **config) for noise in (0.0, 0.2))
    engine, expected = Engine(old, **runtime), answers(Engine(new, **runtime))
    before, weights = answers(engine), live(engine)
    check_same_model(new, engine.spec)
    assert weights.prepare("same", staged(old)) is False
    assert weights.prepare("new", staged(new)) is True
    assert answers(engine) == before != expected
    weights.update("new", None)
    assert answers(engine) == expected


def test_a_published_format_takes_only_its_like(tiny, tmp_path):
    old, new = (
        published.write_published(tiny(noise=noise), tmp_path / str(noise), published.awq(32))[0]
        for noise in (0.0, 0.2)
    )
    weights = live(engine := Engine(old))
    with pytest.raises(ConfigError, match=r"layer 0 has other tensors .* quantised in another way"):
        weights.update("plain", staged(tiny()))
    weights.update("new", staged(new))
    assert answers(engine) == answers(Engine(new))


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda own: own | {UP: own[UP][:-1]}, r"up_proj.weight has the shape \(127, 64\)"),
        (lambda own: {key: each for key, each in own.items() if key != UP}, f"lack {UP}"),
        (lambda own: own | {UP.replace("weight", "bias"): torch.ones(128)}, "layer 1 has other tensors"),
        (lambda own: own | {"lm_head.weight": -own["model.embed_tokens.weight"]}, "not tied"),
    ],
)
def test_an_update_that_does_not_fit_leaves_the_old_weights(tiny, change, cause):
    old, new = (tiny(noise=noise, tie_word_embeddings=True) for noise in (0.0, 0.2))
    before, weights = answers(engine := Engine(old)), live(engine)
    tensors = load_file(Path(new, "model.safetensors"))
    with pytest.raises(ConfigError, match=cause):
        weights.update("bad", source_of([StagedTensor.of(*each) for each in change(tensors).items()]))
    assert answers(engine) == before
    whole = tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}  # as in a `state_dict`
    weights.update("good", source_of([StagedTensor.of(*each) for each in whole.items()]))
    assert answers(engine) == answers(Engine(new))


def test_another_config_a_cut_file_and_a_file_that_is_being_written_are_refused(tiny, tmp_path):
    spec = Engine(tiny()).spec
    with pytest.raises(ConfigError, match="rotary embeddings of its layers"):
        check_same_model(tiny(rope_theta=500.0), spec)
    with pytest.raises(ConfigError, match="its number of layers"):
        check_same_model(tiny(num_hidden_layers=3), spec)
    file = Path(shutil.copytree(tiny(), tmp_path / "copy"), "model.safetensors")
    next(reading := read_for_staging(str(file.parent)))
    shutil.copy(Path(tiny(noise=0.2), file.name), file.with_name("next"))
    file.with_name("next").replace(file)
    with pytest.raises(ConfigError, match="written to while they were being read"):
        list(reading)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ConfigError, match=r"\(model.safetensors\) cannot be read"):
        list(read_for_staging(str(file.parent)))


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_a_rank_wakes_with_its_weights_or_with_those_that_came_meanwhile(tiny, architecture, level):
    old, new = tiny(architecture), tiny(architecture, noise=0.2)
    engine = Engine(old, {"model": tiny(architecture, noise=0.05), "num_speculative_tokens": 2})
    before, weights = answers(engine), live(engine)
    weights.set_sleep_level(level)
    weights.set_sleep_level(0)
    assert answers(engine) == before and speculated(engine.run(PROMPTS, 20))
    weights.set_sleep_level(level)
    weights.update("new", staged(new))
    weights.set_sleep_level(0)
    assert answers(engine) == answers(Engine(new))


def test_a_deep_sleep_frees_the_weights_and_goes_on_if_they_cannot_be_read_again(tiny, tmp_path):
    folder = Path(shutil.copytree(tiny(intermediate_size=16384), tmp_path / "model"))
    before, weights = answers(engine := Engine(str(folder))), live(engine)
    held = psutil.Process().memory_info().rss
    weights.set_sleep_level(2)
    assert held - psutil.Process().memory_info().rss > 0.8 * engine.target.rank.decoder.weights.layer_bytes
    (folder / "model.safetensors").rename(folder / "away")
    with pytest.raises(ConfigError, match="cannot be read"):
        weights.set_sleep_level(0)
    (folder / "away").rename(folder / "model.safetensors")
    weights.set_sleep_level(0)
    assert answers(engine) == before
