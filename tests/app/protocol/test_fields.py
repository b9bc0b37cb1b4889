"""Each field of a request is honoured, refused by name, or named in a warning."""

import re
from dataclasses import replace

import pytest
import torch

from tests.support.engine import Engine
from tests.support.local import LocalServer
from tests.support.models import stock_logits
from tests.support.server import accepted, joined, speculation

CHAT = [{"role": "user", "content": "Hello"}]
PLAIN = {"speculation": {"num_speculative_tokens": 0}}
SAMPLED = {"temperature": 1, "max_tokens": 40, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def server(tiny):
    with LocalServer(Engine(tiny(), {"model": tiny(noise=0.1)}).favour_speculation()) as server:
        yield server


def ids(server, text):
    return server.engine.tokenizer.encode(text, add_special_tokens=False)


def tokens(response):
    return response["choices"][0]["token_ids"]


@pytest.mark.parametrize(
    "fields",
    [
        {"lora_path": "x"},
        {"priority": -5},
        {"stop_regex": "a+"},
        {"allowed_token_ids": []},
        {"allowed_token_ids": [999]},
        {"allowed_token_ids": [257], "min_tokens": 1},
        {"allowed_token_ids": [64], "bad_words": ["ba"]},
        {"bad_words": [" "]},
        {"bad_words": ["a"], "regex": "a"},
        {"prompt_logprobs": 21},
        {"thinking_token_budget": -2},
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields):
    for prompt in ("Hello", CHAT):
        response = server.post(prompt, **fields)
        assert (response.status_code, next(iter(fields)) in response.json()["error"]["message"]) == (
            400,
            True,
        )


@pytest.mark.parametrize(
    ("choice", "param", "cause"),
    [
        ({"type": "function"}, "tool_choice.function", "Field required"),
        ({"function": {"name": 1}}, "tool_choice.function.name", "Input should be a valid string"),
        ({"function": "weather"}, "tool_choice.function", "Input should be a valid dictionary"),
        ("any", "tool_choice", "Input should be 'none', 'auto' or 'required'"),
    ],
)
def test_a_bad_tool_choice_is_refused_without_the_name_of_a_class(server, choice, param, cause):
    error = server.post(CHAT, tool_choice=choice).json()["error"]
    assert (error["param"], error["message"]) == (param, f"{param}: {cause}")


def test_a_bad_tool_in_an_update_is_refused_without_the_name_of_a_class(server):
    update = {"type": "configuration_update", "tools": {"add": [{"reference": 1}]}}
    error = server.http.post("/v1/responses", json={"input": [update]}).json()["error"]
    assert error["param"].startswith("input.0.tools.add.0.") and "ToolEntry" not in error["message"]


def test_sglangs_names_are_honoured(server):
    assert re.fullmatch("[0-9]{3}", server.text("Hello", regex="[0-9]{3}", lora_path="", priority=0))
    assert server.text("Hello", ebnf='root ::= "abc"', stop="b", no_stop_trim=True) == "ab"


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("completions", {"prompt": "Hello", "max_tokens": 1}),
        ("chat/completions", {"messages": CHAT, "max_tokens": 1}),
        ("responses", {"input": "Hello", "max_output_tokens": 1, "store": False}),
        ("messages", {"messages": CHAT, "max_tokens": 1, "metadata": {"user_id": "u"}}),
    ],
)
def test_an_unknown_field_is_named_in_a_warning(server, route, body):
    known = body | {"user": "u", "best_of": 1, "unused": None}
    assert "warnings" not in server.http.post(f"/v1/{route}", json=known).json()
    unknown = {"temprature": 0, "stream_options": {"include_usgae": True}}
    first, second = server.http.post(f"/v1/{route}", json=body | unknown).json()["warnings"]
    assert "'temprature'" in first and "'stream_options.include_usgae'" in second
    many = {f"{n}{'x' * 1000}": 1 for n in range(1000)}
    assert len(server.http.post(f"/v1/{route}", json=body | many).content) < 10_000


def test_a_seed_of_minus_one_is_random_and_a_top_p_of_zero_is_greedy(server):
    assert len({server.text("Hello", **SAMPLED, seed=-1) for _ in range(5)}) == 5
    assert len({server.text("Hello", **SAMPLED, seed=-2) for _ in range(2)}) == 1
    assert server.text("Hello", **SAMPLED, top_p=0) == server.text("Hello", **SAMPLED | {"temperature": 0})


def test_only_allowed_tokens_and_no_bad_words_are_picked_with_any_draft(server):
    fields = SAMPLED | {"seed": 1, "max_tokens": 120, "allowed_token_ids": ids(server, "abc ")}
    fields["logit_bias"] = dict.fromkeys(ids(server, "abc d"), 20)  # A draft does not know what is allowed.
    free = server.text("Hello", **fields)
    assert set(free) == set("abc ") and all(word in free for word in ("ab", "cca"))
    fields["bad_words"] = ["ab", "cca"]
    drafted, plain = server.ask("Hello", **fields), server.ask("Hello", **fields, **PLAIN)
    text = drafted["choices"][0]["text"]
    assert set(text) == set("abc ") and not re.search("ab|cca", text)
    assert tokens(drafted) == tokens(plain)
    assert 0 < accepted(drafted) < speculation(drafted)["num_draft_tokens"]


def test_a_bad_word_changes_nothing_before_the_place_where_it_would_end(server):
    fields = SAMPLED | {"seed": 2, "logit_bias": dict.fromkeys(ids(server, "abcdefghijklmnop"), 20)}
    free = server.text("Hello", **fields)
    end = free.index(word := free[20:23]) + 2
    text = server.text("Hello", **fields, bad_words=[word])
    assert text[:end] == free[:end] and word not in text


def test_prompt_logprobs_are_the_models_own_in_vllms_shape(server, tiny):
    fields = {"max_tokens": 2, "prompt_logprobs": 2, "return_token_ids": True}
    chat, completion = server.ask(CHAT, **fields), server.ask("Hello there", **fields)["choices"][0]
    for prompt, (first, *places) in (
        (chat["choices"][0]["prompt_token_ids"], chat["prompt_logprobs"]),
        (completion["prompt_token_ids"], completion["prompt_logprobs"]),
    ):
        assert first is None
        expected = torch.log_softmax(stock_logits(tiny(), prompt), 1)[:-1]
        for token, place, row in zip(prompt[1:], places, expected, strict=True):
            assert place[str(token)]["logprob"] == pytest.approx(row[token].item(), abs=1e-3)
            assert [place[str(each)]["rank"] for each in row.topk(2).indices.tolist()] == [1, 2]
    places = zip(completion["prompt_token_ids"][1:], completion["prompt_logprobs"][1:], strict=True)
    assert "".join(place[str(token)]["decoded_token"] for token, place in places) == "ello there"
    chunks = list(server.stream("Hello there", **fields))
    assert chunks[0]["choices"][0]["prompt_logprobs"] == completion["prompt_logprobs"]
    assert joined(chunks) == completion["text"]


def test_echo_and_prompt_logprobs_each_get_their_own_count(server):
    (choice,) = server.ask("Hello", max_tokens=0, echo=True, logprobs=0, prompt_logprobs=3)["choices"]
    assert {len(place) for place in choice["logprobs"]["top_logprobs"][1:]} == {1}
    assert min(map(len, choice["prompt_logprobs"][1:])) >= 3


def test_a_suppressed_token_is_never_emitted(tiny):
    engine = Engine(tiny(), {"model": tiny(noise=0.1)}).favour_speculation()
    fields = SAMPLED | {"seed": 1, "logit_bias": {"70": 100}}
    with LocalServer(engine) as server:
        assert set(tokens(server.ask("Hello", **fields))) == {70}
    engine = Engine(
        tiny(), {"model": tiny(noise=0.1)}, spec=replace(engine.spec, suppress_token_ids=frozenset({70}))
    )
    with LocalServer(engine.favour_speculation()) as server:
        drafted, plain = server.ask("Hello", **fields), server.ask("Hello", **fields, **PLAIN)
    assert 70 not in tokens(drafted) and tokens(drafted) == tokens(plain)
    assert 0 < accepted(drafted) < speculation(drafted)["num_draft_tokens"]
