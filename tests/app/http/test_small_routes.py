"""Tokenising, the model's card, keys, and the fields that vLLM's and llama-server's clients send."""

from importlib.metadata import version

import pytest
from fastapi.testclient import TestClient

from app.chat.chat_format import ChatFormat
from app.chat.prompt_tokenizer import PromptTokenizer
from app.config.server import ServerConfig
from app.protocol.requests import CompletionBody
from tests.support.engine import Engine
from tests.support.local import LocalServer, api_of, service_of

CHAT = [{"role": "user", "content": "Hi"}]
ONE = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}


@pytest.fixture(scope="module")
def server(tiny):
    with LocalServer(Engine(tiny())) as server:
        yield server


@pytest.fixture(scope="module")
def prompts(server):
    tokenizer = server.engine.tokenizer
    chat_format = ChatFormat.of(tokenizer, ServerConfig(model="tiny"), {})
    return PromptTokenizer(tokenizer.backend_tokenizer, chat_format, server.engine.spec)


@pytest.fixture(scope="module")
def guarded(server, prompts):
    """Only for the routes that generate nothing."""
    return TestClient(
        api_of(service_of(prompts, server, "org/tiny", served_model_aliases=["small"]), ["one", "", "two"])
    )


def test_tokenize_gives_the_tokens_that_a_request_would_have(server):
    def tokenize(**body):
        return server.http.post("/tokenize", json=body).raise_for_status().json()

    tools = [{"type": "function", "function": {"name": "time"}}]
    for name, prompt, fields in [("prompt", "é</s>", {}), ("messages", CHAT, {"tools": tools})]:
        (choice,) = server.ask(prompt, **fields, max_tokens=1, return_token_ids=True)["choices"]
        tokens, limit = choice["prompt_token_ids"], server.engine.spec.max_model_len
        expected = {"tokens": tokens, "count": len(tokens), "max_model_len": limit, "token_strs": None}
        assert tokenize(**{name: prompt}, **fields) == expected
    found = tokenize(prompt="a</s>", add_special_tokens=False, return_token_strs=True)
    assert found["token_strs"] == ["a", "</s>"]
    assert server.http.post("/detokenize", json={"tokens": found["tokens"]}).json() == {"prompt": "a</s>"}
    assert tokenize(prompt="", add_special_tokens=False)["count"] == 0


@pytest.mark.parametrize(
    ("route", "body", "status"),
    [
        ("/tokenize", {}, 400),
        ("/tokenize", {"prompt": "a", "messages": CHAT}, 400),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404),
        ("/detokenize", {"tokens": [-1]}, 400),
        ("/detokenize", {"tokens": [10**30]}, 400),
    ],
)
def test_bad_tokenising_is_refused(server, route, body, status):
    assert server.http.post(route, json=body).status_code == status


def test_a_model_is_found_by_each_of_its_names(server, guarded):
    def get(route):
        return guarded.get(route, headers={"x-api-key": "one"})

    listed = get("/v1/models").json()["data"]
    assert [get(f"/v1/models/{name}").json() for name in ("org/tiny", "small")] == listed
    assert get("/v1/models/org%2Ftiny").json()["max_model_len"] == server.engine.spec.max_model_len
    assert get("/v1/models/org/other").json()["error"]["code"] == "model_not_found"
    assert get("/version").json() == {"version": version("outrider")}
    assert {"/v1/responses", "/v1/messages", "/tokenize"} < get("/openapi.json").json()["paths"].keys()


def test_any_key_opens_by_either_header(guarded):
    def count(**headers):
        return guarded.post("/v1/messages/count_tokens?beta=true", json={"messages": CHAT}, headers=headers)

    for headers in ({"x-api-key": "two"}, {"authorization": "Bearer one", "x-api-key": "stale"}):
        assert count(**headers).json()["input_tokens"] > 0
    for headers in ({}, {"x-api-key": ""}, {"x-api-key": "three"}):
        refusal = count(**headers)
        assert (refusal.status_code, refusal.json()["type"]) == (401, "error")
        assert refusal.json()["error"]["type"] == "authentication_error"
    assert guarded.get("/version").json()["error"]["code"] == "invalid_api_key"


def test_tokens_can_be_named_by_their_ids(server):
    fields = {"logprobs": 1, "return_tokens_as_token_ids": True, "return_token_ids": True, "max_tokens": 3}
    (choice,) = server.ask("a", **fields)["choices"]
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]


def test_a_seeded_server_repeats_its_draws_and_no_two_requests_share_one(server, prompts):
    def seeds(seed):
        service, found = service_of(prompts, server, seed=seed), []
        for _ in range(2):
            (generation,) = service._generations("id", CompletionBody(prompt="a"), [(1,)], None)
            found.append(generation.sampling.seed)
        return found

    first, again, *unseeded = (seeds(seed) for seed in (0, 0, None, None))
    assert first == again
    assert len({*first, *unseeded[0], *unseeded[1]}) == 6


def test_llama_servers_fields_are_honoured(server):
    assert server.text("a", json_schema=ONE, grammar="") == '{"a": 1}'
    assert server.text("a", response_format={"type": "json_object", "schema": ONE}) == '{"a": 1}'
    assert (
        server.text("a", grammar='root ::= "yes"')
        == server.text("a", guided_grammar='root ::= "yes"')
        == "yes"
    )
    penalised = server.text("aaa", repeat_penalty=0.1, max_tokens=8)
    assert (
        penalised
        == server.text("aaa", repetition_penalty=0.1, max_tokens=8)
        != server.text("aaa", max_tokens=8)
    )
    long = [5] * (server.engine.spec.max_model_len - 20)
    for prompt, wish, count in [(CHAT, 3, 3), (long, -1, 20)]:
        assert (
            server.ask(prompt, n_predict=wish, ignore_eos=True, mirostat=0)["usage"]["completion_tokens"]
            == count
        )


@pytest.mark.parametrize(
    "fields",
    [
        {"mirostat": 2},
        {"dry_multiplier": 0.8},
        {"n_predict": 0},
        {"repeat_last_n": 64, "repeat_penalty": 1.1},
    ],
)
def test_or_refused_by_name(server, fields):
    response = server.post(CHAT, **fields)
    assert (response.status_code, next(iter(fields)) in response.json()["error"]["message"]) == (400, True)


def test_every_api_names_what_it_could_not_enforce(server):
    schema = {"type": "array", "uniqueItems": True}
    format = {"type": "json_schema", "name": "list", "schema": schema}
    for route, body in {
        "completions": {"prompt": "a", "guided_json": schema},
        "chat/completions": {"messages": CHAT, "guided_json": schema},
        "responses": {"input": "a", "text": {"format": format}},
        "messages": {"messages": CHAT, "output_config": {"format": format}},
    }.items():
        (warning,) = server.http.post(f"/v1/{route}", json=body | {"max_tokens": 2}).json()["warnings"]
        stream = server.http.post(f"/v1/{route}", json=body | {"max_tokens": 2, "stream": True})
        assert "uniqueItems" in warning
        assert '"warnings":[' in stream.text.split("\n\n")[0]
