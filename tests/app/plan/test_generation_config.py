"""What a model's files say about generating is checked, and given its type, before anything starts."""

import math

import pytest

from app.config.vllm_arguments import parse_server_config
from app.plan.plan import make_plan
from tests.support.folders import LLAMA, dry_run, folder_of, refusal
from tests.support.gguf_files import write_gguf


def plan_of(model, **settings):
    return make_plan(parse_server_config({"model": model, **settings}))


def test_defaults_get_their_types_from_any_source(tiny, tmp_path):
    stated = {"top_k": 40.0, "temperature": 1}
    folder = folder_of(tmp_path / "model", LLAMA, generation_config=stated | {"top_p": None})
    file = write_gguf(
        tmp_path / "a.gguf", tiny(), None, {"general.sampling.top_k": 40.0, "general.sampling.temp": 1}
    )
    for plan in (
        plan_of(folder),
        plan_of(file),
        plan_of(tiny(), generation_config=folder),
        plan_of(tiny(), override_generation_config=stated),
    ):
        assert repr(plan.chat_format.sampling_defaults) == "{'temperature': 1.0, 'top_k': 40}"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("top_k", each) for each in (40.5, -2, True, [1])),
        *(("temperature", each) for each in ("warm", math.nan, 1e30, -1)),
        ("top_p", 1.5),
        ("min_p", -0.1),
        ("repetition_penalty", 0),
    ],
)
def test_a_default_that_is_nonsense_is_refused_unless_it_is_overridden(tmp_path, key, value):
    name = folder_of(tmp_path, LLAMA, generation_config={key: value})
    line = refusal(name)
    assert f"generation_config.json of {name!r}" in line and key in line
    assert dry_run(name, override_generation_config={key: 1})["backend"] == "native"


def test_a_gguf_files_default_that_is_nonsense_is_refused(tiny, tmp_path):
    name = write_gguf(tmp_path / "a.gguf", tiny(), None, {"general.sampling.top_p": 7.0})
    assert f"The metadata of {name!r}" in refusal(name) and "top_p" in refusal(name)


@pytest.mark.parametrize("backend", ["native", "vllm"])
def test_token_ids_are_whole_numbers_within_the_vocabulary(tmp_path, backend):
    stated = {"suppress_tokens": [5, 7.0, 9999, -1], "eos_token_id": [3.0, -1]}
    spec = plan_of(folder_of(tmp_path, LLAMA, generation_config=stated), backend=backend).resolved.spec
    assert repr((sorted(spec.suppress_token_ids), sorted(spec.eos_token_ids))) == "([5, 7], [3, 257])"
    assert spec.outline.suppress_token_ids == {5, 7}


def test_a_gguf_file_has_suppressed_tokens_too(tiny, tmp_path):
    name = write_gguf(tmp_path / "a.gguf", tiny(), None, {"tokenizer.ggml.suppress_tokens": [5, 7, 9999]})
    assert plan_of(name).resolved.spec.suppress_token_ids == {5, 7}


@pytest.mark.parametrize(
    "stated", [{"suppress_tokens": ["x"]}, {"suppress_tokens": list(range(258))}, {"eos_token_id": 2.5}]
)
def test_token_ids_that_are_nonsense_are_refused(tmp_path, stated):
    line = refusal(folder_of(tmp_path, LLAMA, generation_config=stated))
    assert "generation_config.json" in line and next(iter(stated)) in line
