"""Chat, Responses and Messages through their makers' own clients, on a model that says what it is told to."""

import asyncio
import json

import anthropic
import openai
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel

from engine.errors import RequestError
from tests.support.engine import Engine
from tests.support.scripted_server import TEMPLATE, Scripted, call
from tests.support.server import accepted, speculation

CHAT = [{"role": "user", "content": "Weather?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
FUNCTION = {"type": "function", "name": "weather", "parameters": CITY}
TOOL = {"name": "weather", "input_schema": CITY}
IMAGE = "data:image/png;base64,AAAA"


FULL = (
    f"<think>Två städer.</think>One moment.\n{call('weather', city='Oslo')}\n{call('weather', city='Lima')}"
)


@pytest.fixture(scope="module")
def running(tiny):
    shape = {"max_position_embeddings": 2048}
    engine = Engine(tiny(**shape), {"model": tiny(noise=0.1, **shape), "num_speculative_tokens": 2})
    with Scripted(engine, chat_template=TEMPLATE) as server:
        yield server


@pytest.fixture
def server(running):
    running.say("Cold.")
    return running


@pytest.fixture(scope="module")
def gpt(running):
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{running.url}/v1", api_key="k", max_retries=0, http_client=http) as client:
        yield client


@pytest.fixture(scope="module")
def claude(running):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    options = {"max_retries": 0, "timeout": 60, "http_client": http}
    with anthropic.Anthropic(base_url=running.url, api_key="k", **options) as client:
        yield client


def test_every_api_gives_the_same_text_streamed_and_not(server, gpt, claude):
    server.say("")
    fields = {"model": "tiny", "extra_body": {"temperature": 0.7, "seed": 3, "ignore_eos": True}}
    chat = fields | {"messages": [{"role": "system", "content": "Be brief."}, *CHAT], "max_tokens": 30}
    response = fields | {"instructions": "Be brief.", "input": "Weather?", "max_output_tokens": 30}
    message = fields | {"system": "Be brief.", "messages": CHAT, "max_tokens": 30}
    wholes = (
        gpt.chat.completions.create(**chat),
        gpt.responses.create(**response),
        claude.messages.create(**message),
    )
    text = wholes[0].choices[0].message.content
    with claude.messages.stream(**message) as stream:
        assert "".join(stream.text_stream) == wholes[2].content[0].text == text != ""
    events = list(gpt.responses.create(**response, stream=True))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == text
    assert events[-1].response.output_text == wholes[1].output_text == text
    chunks = gpt.chat.completions.create(**chat, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert (events[-1].type, wholes[1].incomplete_details.reason) == (
        "response.incomplete",
        "max_output_tokens",
    )
    assert (wholes[2].stop_reason, len(set(server.prompts))) == ("max_tokens", 1)
    assert (
        wholes[0].usage.completion_tokens
        == wholes[1].usage.output_tokens
        == wholes[2].usage.output_tokens
        == 30
    )
    counted, usage = (
        claude.messages.count_tokens(model="tiny", system="Be brief.", messages=CHAT),
        wholes[2].usage,
    )
    assert (
        counted.input_tokens
        == usage.input_tokens + usage.cache_read_input_tokens
        == wholes[1].usage.input_tokens
    )
    assert usage.cache_read_input_tokens == wholes[1].usage.input_tokens_details.cached_tokens > 0
    for whole in wholes:
        assert 0 < accepted(whole.to_dict()) < speculation(whole.to_dict())["num_draft_tokens"]
        assert "warnings" not in whole.to_dict()


def test_a_response_has_reasoning_text_and_calls_and_takes_them_back(server, gpt):
    server.say(FULL)
    body = {"model": "tiny", "input": "Weather?", "tools": [FUNCTION], "reasoning": {"effort": "low"}}
    whole = Response.model_validate_json(server.http.post("/v1/responses", json=body).text, strict=True)
    events = server.events("/v1/responses", ResponseStreamEvent, **body)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output
    for index, item in enumerate(done):
        deltas = [event for event in events if event.type.endswith(".delta") and event.output_index == index]
        assert {event.item_id for event in deltas} == {item.id}
        assert "".join(event.delta for event in deltas) == (
            item.content[0].text if index < 2 else item.arguments
        )
    with gpt.responses.stream(**body) as stream:
        streamed = stream.get_final_response()
    for response in (whole, events[-1].response, streamed):
        thought, _, *calls = response.output
        assert (thought.content[0].text, response.output_text) == ("Två städer.", "One moment.")
        assert [(c.name, json.loads(c.arguments)["city"]) for c in calls] == [
            ("weather", "Oslo"),
            ("weather", "Lima"),
        ]
        assert (response.status, response.usage.output_tokens_details.reasoning_tokens) == ("completed", 13)
    results = [{"type": "function_call_output", "call_id": c.call_id, "output": c.call_id} for c in calls]
    server.say("Cold.")
    assert (
        gpt.responses.create(**body | {"input": [*CHAT, *streamed.output, *results]}).output_text == "Cold."
    )
    assert f"assistant: {FULL}\n" in server.prompts[0]
    assert server.prompts[0].index(calls[0].call_id) < server.prompts[0].index(calls[1].call_id)


def test_a_message_has_thinking_text_and_calls_and_takes_them_back(server, claude):
    server.say(FULL)
    body = {"model": "tiny", "messages": CHAT, "tools": [TOOL], "max_tokens": 300}
    whole = Message.model_validate_json(server.http.post("/v1/messages", json=body).text, strict=True)
    events = [event.type for event in server.events("/v1/messages", RawMessageStreamEvent, **body)]
    frame = [
        "message_start",
        *["content_block_start", "content_block_stop"] * 4,
        "message_delta",
        "message_stop",
    ]
    assert [event for event in events if event != "content_block_delta"] == frame
    with claude.messages.stream(**body) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thought, text, *calls = message.content
        assert (thought.thinking, text.text, message.stop_reason) == (
            "Två städer.",
            "One moment.",
            "tool_use",
        )
        assert [(c.name, c.input) for c in calls] == [
            ("weather", {"city": "Oslo"}),
            ("weather", {"city": "Lima"}),
        ]
        assert thought.signature
    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": [{"type": "text", "text": "-3 C"}]},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "no data", "is_error": True},
        {"type": "text", "text": "Go on."},
    ]
    server.say("Cold.")
    history = [
        *CHAT,
        {"role": "assistant", "content": streamed.content},
        {"role": "user", "content": results},
    ]
    answer, (prompt,) = claude.messages.create(**body | {"messages": history}), server.prompts
    assert (answer.content[0].text, answer.stop_reason) == ("Cold.", "end_turn")
    assert f"assistant: {FULL}\n" in prompt
    assert prompt.index("-3 C") < prompt.index("Error: no data") < prompt.index("Go on.")


def test_a_request_like_codexs_gets_custom_and_namespaced_calls(server):
    server.say(f"{call('patch', input='+aé' + chr(10))}\n{call('maps__weather', city='Oslo')}")
    grammar = {"type": "grammar", "syntax": "regex", "definition": "[+-].*"}
    tools = [
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "namespace", "name": "maps", "description": "Maps", "tools": [FUNCTION]},
    ]
    items = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Be safe."}]},
        *CHAT,
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "abc"},
        {"type": "custom_tool_call", "call_id": "1", "name": "patch", "input": "-b"},
        {"type": "custom_tool_call_output", "call_id": "1", "output": "Patched."},
    ]
    further = {
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "k",
        "reasoning": None,
    }
    response = server.events("/v1/responses", ResponseStreamEvent, input=items, tools=tools, **further)[
        -1
    ].response
    patch, weather = response.output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", "+aé\n")
    assert (weather.namespace, weather.name, "not enforced" in response.warnings[0]) == (
        "maps",
        "weather",
        True,
    )
    assert all(
        text in server.prompts[0] for text in ("Be safe.", call("patch", input="-b"), "Patched.", "[+-].*")
    )


def test_a_request_like_claude_codes_is_served_whatever_its_max_tokens(server, claude):
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1;"},
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
    ]
    fields = {
        "system": system,
        "metadata": {"user_id": "u"},
        "thinking": {"type": "disabled"},
        "betas": ["any"],
    }
    message = claude.beta.messages.create(model="tiny", messages=CHAT, max_tokens=64_000, **fields)
    assert message.content[0].text == "Cold."
    assert server.prompts == ["system: Be brief.\nuser: Weather?\nassistant: <think></think>"]
    long = [{"role": "user", "content": "a" * (server.engine.spec.max_model_len - 20)}]
    message = claude.messages.create(model="tiny", messages=long, max_tokens=64_000)
    assert (message.content[0].text, message.stop_reason) == ("Co", "model_context_window_exceeded")


def test_a_prefilled_turn_goes_on_until_its_stop_sequence(server, claude):
    server.say(" cold. END of it")
    messages = [*CHAT, {"role": "assistant", "content": "It is"}]
    message = claude.messages.create(model="tiny", messages=messages, max_tokens=30, stop_sequences=["END"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
        " cold. ",
        "stop_sequence",
        "END",
    )
    assert server.prompts[0].endswith("assistant: It is")


def test_a_call_that_is_cut_off_says_so(server, gpt, claude):
    server.say(call("weather", city="Oslo"))
    (item,) = gpt.responses.create(model="tiny", input="?", tools=[FUNCTION], max_output_tokens=57).output
    message = claude.messages.create(model="tiny", messages=CHAT, tools=[TOOL], max_tokens=57)
    assert (item.status, message.stop_reason, message.content[0].name) == (
        "incomplete",
        "max_tokens",
        "weather",
    )


def test_schemas_and_tool_choices_bind_the_model(server, gpt, claude):
    class Weather(BaseModel):
        cold: bool

    server.say('{"cold": true, "more": 1}')
    response, message = {"model": "tiny", "input": "?"}, {"model": "tiny", "messages": CHAT, "max_tokens": 99}
    assert gpt.responses.parse(**response, text_format=Weather).output_parsed == Weather(cold=True)
    assert claude.messages.parse(**message, output_format=Weather).parsed_output == Weather(cold=True)
    server.say(call("time"))
    named, response["parallel_tool_calls"] = {"type": "function", "name": "weather"}, False
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        tools = [{"type": "function", "name": "time"}, FUNCTION]
        (item,) = gpt.responses.create(**response, tools=tools, tool_choice=choice).output
        assert item.name == "weather"
    for choice in ({"type": "tool", "name": "weather"}, {"type": "any", "disable_parallel_tool_use": True}):
        (use,) = claude.messages.create(**message, tools=[TOOL], tool_choice=choice).content
        assert use.input["city"] in ("Oslo", "Lima")


def test_each_client_raises_its_own_errors(server, gpt, claude):
    limit = server.engine.spec.max_model_len
    for stream in (False, True):
        for text in ("a" * limit, "a" * limit * 100):
            long, fields = [{"role": "user", "content": text}], {"model": "tiny", "stream": stream}
            for create, given in ((gpt.responses.create, "input"), (gpt.chat.completions.create, "messages")):
                with pytest.raises(openai.BadRequestError) as caught:
                    create(**fields, **{given: long})
                assert caught.value.code == "context_length_exceeded"
            with pytest.raises(anthropic.BadRequestError, match="prompt is too long: "):
                claude.messages.create(**fields, messages=long, max_tokens=1)
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        gpt.responses.create(model="other", input="?")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.messages.count_tokens(model="other", messages=CHAT)


def test_a_failure_in_mid_stream_is_raised_too(server, gpt, claude):
    server.failure = RequestError("The logits were not finite.", 500)
    with pytest.raises(openai.APIError, match="not finite"):
        list(gpt.responses.create(model="tiny", input="?", stream=True))
    with pytest.raises(anthropic.APIStatusError, match="not finite"):
        list(claude.messages.create(model="tiny", messages=CHAT, max_tokens=9, stream=True))
    assert server.events("/v1/responses", ResponseStreamEvent, input="?")[-1].response.status == "failed"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id: this server stores nothing"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "file_search"}}, "'file_search' is not supported"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input.0: the type 'item_reference'"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": IMAGE}]}]},
            "input.0.content.0: the type 'input_image'",
        ),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input.0.call_id"),
        ({"input": [{"type": ["message"]}]}, "input.0"),
        ({"input": []}, "input"),
        ({"input": CHAT * 20_000}, "at most 16384"),
        ({"text": {"format": {"type": "json_schema"}}}, "schema is missing"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"n": 2}, "n: "),
        ({"text": {"format": {"type": "json_object"}}, "guided_regex": "a"}, "only one of"),
    ],
)
def test_what_a_response_cannot_honour_is_named(server, fields, cause):
    response = server.http.post("/v1/responses", json={"input": "?"} | fields)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True), response.text


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "messages.0.content.0: the type 'image'",
        ),
        (
            {"messages": [{"role": "user", "content": [{"type": "tool_use", "id": "1", "name": "f"}]}]},
            "belongs in",
        ),
        ({"messages": [{"role": "assistant", "content": ""}]}, "messages"),
        (
            {
                "tools": [{"type": "web_search_20250305", "name": "web_search"}],
                "tool_choice": {"type": "tool", "name": "web_search"},
            },
            "tool_choice",
        ),
        ({"tool_choice": {"type": "tool"}}, "name is missing"),
        ({"messages": [{"role": "user"}]}, "content is missing"),
    ],
)
def test_what_a_message_cannot_honour_is_named(server, fields, cause):
    response = server.http.post("/v1/messages", json={"messages": CHAT, "max_tokens": 9} | fields)
    error = ErrorResponse.model_validate_json(response.text, strict=True).error
    assert (response.status_code, error.type, cause in error.message) == (
        400,
        "invalid_request_error",
        True,
    ), error


def test_the_agents_sdk_finishes_a_task_of_two_calls(server):
    from tests.support.agent import ask_for_balance

    for streamed in (False, True):
        server.say(call("find_account", name="Ada"), call("get_balance", account="K-7291"), "It is 4816.")
        answer, calls = asyncio.run(ask_for_balance(server.url, "tiny", streamed))
        assert (answer, calls) == ("It is 4816.", [("find_account", "Ada"), ("get_balance", "K-7291")])
        assert ["4816" in prompt for prompt in server.prompts] == [False, False, True]
