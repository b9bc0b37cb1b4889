"""Whatever is posted to a route is served, or refused with its cause."""

import copy
import json

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.engine import Engine
from tests.support.local import LocalServer
from tests.support.templates import template

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
PART = {"type": "text", "text": "a"}
FUNCTION = {"name": "f", "description": "a", "parameters": SCHEMA, "strict": False}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
SHARED = {"max_tokens": 3, "stream": False, "temperature": 0.5, "top_k": 5, "top_p": 0.9, "seed": 1}
SHARED |= {"logit_bias": {"5": 1}, "stop": ["x"], "stop_token_ids": [7], "prediction": {"content": [PART]}}
SHARED |= {"speculation": {"num_speculative_tokens": 2, "method": "ngram", "tag": "a"}, "cache_salt": "a"}
CHAT = SHARED | {
    "messages": [
        {"role": "system", "content": [PART]},
        {"role": "user", "content": "a", "name": "a"},
        {"role": "assistant", "content": None, "reasoning_content": "a", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "a"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": "auto",
    "chat_template_kwargs": {"enable_thinking": True},
    "logprobs": True,
    "top_logprobs": 2,
}
MESSAGES = SHARED | {
    "system": [PART],
    "messages": [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [PART]}]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "disabled"},
}
VALID = {
    "/v1/completions": SHARED
    | {"prompt": [[1, 2], [3]], "n": 2, "echo": True, "logprobs": 1, "guided_json": SCHEMA},
    "/v1/chat/completions": CHAT,
    "/v1/responses": SHARED
    | {
        "input": [
            {"role": "user", "content": [PART]},
            {"type": "reasoning", "summary": [PART]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "a"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", **FUNCTION}]}],
        "text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}},
        "metadata": {"a": "a"},
        "max_output_tokens": 3,
    },
    "/v1/messages": MESSAGES,
    "/v1/messages/count_tokens": MESSAGES,
    "/tokenize": CHAT | {"return_token_strs": True},
    "/detokenize": {"model": "tiny", "tokens": [1, 257]},
}

# Python cannot write these as JSON, so they are put in afterwards.
SPELLED = {
    "<infinite>": "1e999",
    "<digits>": "9" * 5000,
    **{f"<lists {depth}>": "[" * depth + "]" * depth for depth in (190, 985)},
    **{f"<objects {depth}>": '{"items":' * depth + "{}" + "}" * depth for depth in (190, 985)},
}
WORDS = [
    "",
    " ",
    "a",
    "\0",
    "é\u2028😀",
    "</s>",
    "<think>",
    "{{",
    "auto",
    "required",
    "assistant",
    "function",
]
INNER = ['{"a": NaN}', '{"a": 1e999}', '{"a": "\\ud800"}', '"{"', "[" * 190, '{"$ref": "#"}']
NUMBERS = [0, 1, -1, 2, 257, 258, 2**31, 2**63, 2**64, -(2**63), 10**399, 0.5, 5e-324, 1e-40, 1e308]
ODD = [None, True, False, [], {}, "\ud800", float("nan"), *WORDS, *INNER, *NUMBERS, *SPELLED]
NAMES = ["type", "role", "content", "name", "id", "$ref", "enum", "items", "self", "schema", "", "0"]
VALUES = st.sampled_from(ODD) | st.recursive(
    st.sampled_from(ODD) | st.text(max_size=5) | st.integers() | st.floats(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=3),
    max_leaves=4,
)
quick = settings(max_examples=60, phases=[Phase.generate])


@pytest.fixture(scope="module")
def server(tiny):
    engine = Engine(tiny(), {"method": "ngram"})
    with LocalServer(engine, chat_template=template("qwen3")) as server:
        server.schema = server.http.get("/openapi.json").json()
        yield server


def fields_of(server, route):
    body = server.schema["paths"][route]["post"]["requestBody"]["content"]["application/json"]
    return list(server.schema["components"]["schemas"][body["schema"]["$ref"].split("/")[-1]]["properties"])


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if type(value) is list else ():
        yield value, key
        yield from places(value[key])


def strictly(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def status_of(server, route, body):
    text = json.dumps(body)
    for name, spelling in SPELLED.items():
        text = text.replace(f'"{name}"', spelling)
    response = server.http.post(route, content=text)
    assert response.status_code in (200, 400, 404), response.text
    if response.status_code != 200:
        assert strictly(response.text)["error"]["message"]
    elif "event-stream" in response.headers["content-type"]:
        events = [strictly(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
        assert events and not any(each.get("error") for each in events)
    else:
        assert strictly(response.text)
    return response.status_code


def test_every_route_has_a_valid_body(server):
    assert {route for route, methods in server.schema["paths"].items() if "post" in methods} == set(VALID)
    for route, body in VALID.items():
        assert [status_of(server, route, body | {"stream": each}) for each in (False, True)] == [200, 200]


@pytest.mark.parametrize("route", VALID)
def test_a_changed_body_is_served_or_refused(server, route):
    @quick
    @given(st.data())
    def post(data):
        body = json.loads(json.dumps(VALID[route] | {"stream": data.draw(st.booleans())}))
        for _ in range(data.draw(st.integers(1, 2))):
            holder, key = data.draw(st.sampled_from(list(places(body))))
            change = data.draw(st.sampled_from(["replace", "field", "add", "remove"]))
            if change == "field":
                holder, key = body, data.draw(st.sampled_from(fields_of(server, route)))
            elif change == "add" and isinstance(holder, dict):
                key = data.draw(st.sampled_from(NAMES))
            if change == "remove":
                del holder[key]
            else:
                holder[key] = copy.deepcopy(data.draw(VALUES))
        statuses.add(status_of(server, route, body))

    statuses = set()
    post()
    assert statuses >= {200, 400}


@pytest.mark.parametrize("route", VALID)
def test_so_is_any_json(server, route):
    @settings(quick, max_examples=25)
    @given(VALUES | st.dictionaries(st.sampled_from(fields_of(server, route)), VALUES, max_size=4))
    def post(body):
        status_of(server, route, body)

    post()
