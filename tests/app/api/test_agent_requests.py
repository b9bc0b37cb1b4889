"""What an agent sends by itself never ends its conversation, and leaves the start of its prompt as it was."""

import asyncio
import json
import re
from dataclasses import replace

import pytest
from anthropic.types import RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent

from tests.support.engine import Engine
from tests.support.scripted_server import TEMPLATE, Scripted, call

CHAT = [{"role": "user", "content": "Look."}]
PATH = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOL = {"name": "read", "input_schema": PATH}
FUNCTION = {"type": "function", "name": "read", "parameters": PATH}
CHAT_TOOL = {"type": "function", "function": {"name": "read", "parameters": PATH}}
PICTURE = "data:image/png;base64,AAAA"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "read", "input": {}}]}
CALL = {"type": "function_call", "call_id": "1", "name": "read", "arguments": "{}"}
NOTE = "[An image was left out here"


@pytest.fixture(scope="module")
def running(tiny):
    with Scripted(Engine(tiny(max_position_embeddings=2048)), chat_template=TEMPLATE) as server:
        yield server


@pytest.fixture
def server(running):
    running.say("Done.")
    return running


def send(server, route, **body):
    response = server.http.post(f"/v1/{route}", json={"max_tokens": 200} | body)
    assert response.status_code == 200, response.text
    return response.json()


def result(*content):
    return {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": "1", "content": list(content)}],
    }


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        ("responses", {"input": "Hi", "tools": [{"type": "web_search"}, FUNCTION]}, "web_search"),
        (
            "responses",
            {
                "input": [{"type": "additional_tools", "tools": [{"type": "file_search"}, FUNCTION]}, *CHAT],
                "tool_choice": {
                    "type": "allowed_tools",
                    "mode": "auto",
                    "tools": [{"type": "file_search"}, FUNCTION],
                },
            },
            "file_search",
        ),
        (
            "responses",
            {"input": [*CHAT, {"type": "web_search_call"}, *CHAT], "tools": [FUNCTION]},
            "web_search_call",
        ),
        ("messages", {"messages": CHAT, "tools": [{"type": "web_search_20250305"}, TOOL]}, "web_search_2025"),
        ("messages", {"messages": CHAT, "tools": [TOOL], "mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ("chat/completions", {"messages": CHAT, "tools": [{"type": "web_search"}, CHAT_TOOL]}, "web_search"),
        (
            "chat/completions",
            {"messages": CHAT, "tools": [CHAT_TOOL], "web_search_options": {}},
            "web_search",
        ),
    ],
)
def test_what_is_hosted_is_left_out_and_named(server, route, body, named):
    (warning,) = send(server, route, **body)["warnings"]
    assert named in warning and named not in server.prompts[0] and '"read"' in server.prompts[0]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("messages", {"messages": [*CHAT, USE, result(IMAGE)]}),
        ("messages", {"messages": [{"role": "user", "content": [IMAGE]}], "tools": [TOOL]}),
        ("messages", {"messages": [{"role": "user", "content": [IMAGE]}, *CHAT]}),
        (
            "responses",
            {
                "input": [
                    *CHAT,
                    CALL,
                    {
                        "type": "function_call_output",
                        "call_id": "1",
                        "output": [{"type": "input_image", "image_url": PICTURE}],
                    },
                ]
            },
        ),
        (
            "chat/completions",
            {
                "messages": [
                    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": PICTURE}}]}
                ],
                "tools": [CHAT_TOOL],
            },
        ),
    ],
)
def test_the_model_reads_a_note_in_place_of_an_image(server, route, body):
    (warning,) = send(server, route, **body)["warnings"]
    assert "image" in warning and NOTE in server.prompts[0] and "AAAA" not in server.prompts[0]


def test_a_persons_question_about_an_image_is_refused(server):
    response = server.post(
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": PICTURE}}]}]
    )
    assert (response.status_code, response.json()["error"]["param"]) == (400, "messages.0.content.0")


def test_a_document_of_text_is_read(server):
    text = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Plain words."}}
    pdf = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
    (warning,) = send(server, "messages", messages=[*CHAT, USE, result(text, pdf)])["warnings"]
    assert "Notes\nPlain words.\n[A file was left out" in server.prompts[0] and "document" in warning


def test_system_messages_may_hold_only_an_effort_or_last_for_one_turn(server):
    history = [
        *CHAT,
        {"role": "system", "content": "For now.", "clear_at": "next_user_message"},
        {"role": "system", "output_config": {"effort": "low"}},
    ]
    (warning,) = send(server, "messages", messages=history, output_config={"effort": "high"})["warnings"]
    send(server, "messages", messages=[*history, {"role": "assistant", "content": "Done."}, *CHAT])
    assert "'low'" in warning
    assert server.prompts == [
        "user: Look.\nsystem: For now.\nassistant: ",
        "user: Look.\nassistant: Done.\nuser: Look.\nassistant: ",
    ]


def changed(kind, **tool):
    return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}


LATE = {"name": "late", "description": "It comes late.", "input_schema": PATH}
LATE_FUNCTION = FUNCTION | {"name": "late", "description": "It comes late."}


@pytest.mark.parametrize(
    ("deferred", "turn"),
    [
        (True, result({"type": "tool_reference", "tool_name": "late"})),
        (True, changed("addition", type="tool_reference", name="late")),
        (False, changed("addition", type="tool_definition", definition=LATE)),
    ],
)
def test_a_tool_joins_and_leaves_a_message_history_at_its_place(server, deferred, turn):
    server.say(call("late", path="a"))
    tools, history = [TOOL, *[LATE | {"defer_loading": True}] * deferred], [*CHAT, USE, turn]
    send(server, "messages", messages=CHAT, tools=[TOOL])
    joined = send(server, "messages", messages=history, tools=tools)
    left = send(
        server,
        "messages",
        messages=[*history, changed("removal", type="tool_reference", name="late")],
        tools=tools,
    )
    assert [each["content"][0]["type"] for each in (joined, left)] == ["tool_use", "text"]
    first, second, third = (prompt.removesuffix("assistant: ") for prompt in server.prompts)
    assert second.startswith(first) and third.startswith(second) and third.count("It comes late.") == 1


@pytest.mark.parametrize(
    "item",
    [
        {"type": "additional_tools", "tools": [LATE_FUNCTION]},
        {"type": "configuration_update", "tools": {"add": [LATE_FUNCTION]}},
    ],
)
def test_a_tool_joins_and_leaves_a_response_history_at_its_place(server, item):
    server.say(call("late", path="a"))
    removal = {"type": "configuration_update", "tools": {"remove": [{"type": "function", "name": "late"}]}}
    outputs = [
        send(server, "responses", input=[*CHAT, *more], tools=[FUNCTION])["output"]
        for more in ([], [item], [item, removal])
    ]
    assert [output[0]["type"] for output in outputs] == ["message", "function_call", "message"]
    first, second, third = (prompt.removesuffix("assistant: ") for prompt in server.prompts)
    assert second.startswith(first) and third.startswith(second) and "It comes late." in second


def test_an_agents_token_limit_is_lowered_to_the_context(server):
    response = send(server, "chat/completions", messages=CHAT, tools=[CHAT_TOOL], max_tokens=32_000)
    assert response["choices"][0]["message"]["content"] == "Done."
    assert str(2048 - response["usage"]["prompt_tokens"]) in response["warnings"][0]


def test_every_route_reports_the_context_that_the_target_serves(server, monkeypatch):
    monkeypatch.setattr(server.engine.target, "info", replace(server.engine.target.info, max_model_len=100))
    assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 100
    assert server.http.post("/tokenize", json={"prompt": "a"}).json()["max_model_len"] == 100
    assert send(server, "messages", messages=CHAT, max_tokens=500)["content"][0]["text"] == "Done."
    long = [{"role": "user", "content": "a" * 200}]
    for route in ("messages", "chat/completions"):
        message = server.http.post(f"/v1/{route}", json={"messages": long, "max_tokens": 1}).json()["error"][
            "message"
        ]
        assert "larger max_model_len" in message and ("> 99" in message or "is 100" in message)


def test_a_streams_first_event_counts_the_cache_and_its_last_the_thinking(server):
    server.say("<think>Hm, så.</think>Done.")
    body = {"messages": [{"role": "user", "content": "Again? " * 20}], "max_tokens": 99}
    first, second = (server.events("/v1/messages", RawMessageStreamEvent, **body) for _ in range(2))
    usage = second[0].message.usage
    assert (first[0].message.usage.cache_read_input_tokens, usage.cache_read_input_tokens) == (0, 128)
    assert (usage.input_tokens, second[-2].usage.output_tokens_details.thinking_tokens) == (
        second[-2].usage.input_tokens,
        8,
    )
    assert (
        send(server, "chat/completions", **body)["usage"]["completion_tokens_details"]["reasoning_tokens"]
        == 8
    )


@pytest.mark.parametrize(
    ("route", "body", "sign"),
    [
        ("completions", {"prompt": "Hi"}, ": keep-alive"),
        ("chat/completions", {"messages": CHAT}, ": keep-alive"),
        ("responses", {"input": "Hi"}, "event: response.in_progress"),
        ("messages", {"messages": CHAT}, "event: ping"),
    ],
)
def test_a_stream_that_waits_is_kept_alive(server, monkeypatch, route, body, sign):
    monkeypatch.setattr("app.api.reply.KEEP_ALIVE_SECONDS", 0.01)
    target, signs, lines = server.engine.target, 0, []

    async def held_back(result=target.result):
        while signs < 3:
            await asyncio.sleep(0.005)
        return await result()

    monkeypatch.setattr(target, "result", held_back)
    with server.http.stream(
        "POST", f"/v1/{route}", json=body | {"max_tokens": 9, "stream": True}
    ) as response:
        for line in response.iter_lines():
            signs += line == sign
            lines.append(line)
    assert signs >= 3 and re.search(r"\[DONE]|response.completed|message_stop", lines[-2])


def test_a_cut_value_is_never_closed(server):
    whole = call("read", path="/tmp/x")
    server.say(whole)
    cut = {"max_tokens": whole.index("tmp")}
    (choice,) = send(server, "chat/completions", messages=CHAT, tools=[CHAT_TOOL], **cut)["choices"]
    assert (choice["finish_reason"], choice["message"]["tool_calls"][0]["function"]["arguments"]) == (
        "length",
        '{"path": "/',
    )
    message = send(server, "messages", messages=CHAT, tools=[TOOL], **cut)
    assert (message["stop_reason"], message["content"][0]["input"]) == (
        "max_tokens",
        {"INVALID_JSON": '{"path": "/'},
    )
    server.say(whole := call("shell", input="rm -rf /tmp/x"))
    body = {
        "input": "Hi",
        "tools": [{"type": "custom", "name": "shell"}],
        "max_output_tokens": whole.index("tmp"),
    }
    (item,) = server.events("/v1/responses", ResponseStreamEvent, **body)[-1].response.output
    assert (item.status, item.input) == ("incomplete", '{"input": "rm -rf /')
    with pytest.raises(ValueError, match="Unterminated"):
        json.loads(item.input)


def test_a_rejected_call_is_not_made_when_the_limit_cuts_the_thinking(server):
    server.say(thinking := f"<think>{call('read', path='/')} No, that is too much, and")
    body = {"messages": CHAT, "max_tokens": len(thinking)}
    assert (
        "tool_calls"
        not in send(server, "chat/completions", **body, tools=[CHAT_TOOL])["choices"][0]["message"]
    )
    assert [block["type"] for block in send(server, "messages", **body, tools=[TOOL])["content"]] == [
        "thinking"
    ]
