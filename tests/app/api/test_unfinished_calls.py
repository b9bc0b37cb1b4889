"""Each API shows a damaged call as the same call, as text, or as a call that it marks as unfinished."""

import json

import pytest

from tests.support import damage
from tests.support.engine import Engine
from tests.support.scripted_server import Scripted

TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}{{ tools and tools[0].function.name }}"
CHAT = [{"role": "user", "content": "?"}]
FUNCTIONS = [tool["function"] for tool in damage.TOOLS]


def is_whole(arguments):
    try:
        return isinstance(json.loads(arguments), dict)
    except ValueError:
        return False


def marked(calls, says_unfinished):
    """For the APIs that have one mark for a whole answer."""
    assert says_unfinished == (not all(is_whole(arguments) for _, arguments in calls))
    return [(name, arguments, not is_whole(arguments)) for name, arguments in calls]


def chat(server):
    (choice,) = server.ask(CHAT, tools=damage.TOOLS)["choices"]
    calls = [tuple(call["function"].values()) for call in choice["message"].get("tool_calls", ())]
    return choice["message"]["content"], marked(calls, choice["finish_reason"] == "length")


def response(server):
    body = {"input": "?", "tools": [{"type": "function", **function} for function in FUNCTIONS]}
    items = server.http.post("/v1/responses", json=body).json()["output"]
    text = "".join(item["content"][0]["text"] for item in items if item["type"] == "message")
    calls = [item for item in items if item["type"] == "function_call"]
    return text, [(call["name"], call["arguments"], call["status"] == "incomplete") for call in calls]


def message(server):
    tools = [{"name": function["name"], "input_schema": function["parameters"]} for function in FUNCTIONS]
    reply = server.http.post(
        "/v1/messages", json={"messages": CHAT, "tools": tools, "max_tokens": 900}
    ).json()
    uses = [block for block in reply["content"] if block["type"] == "tool_use"]
    calls = [(use["name"], use["input"].get("INVALID_JSON", json.dumps(use["input"]))) for use in uses]
    text = "".join(block.get("text", "") for block in reply["content"])
    return text, marked(calls, reply["stop_reason"] == "max_tokens")


@pytest.mark.parametrize("format", damage.FORMATS, ids=damage.FORMATS.values())
def test_a_damaged_call_over_http(tiny, format):
    engine, unfinished = Engine(tiny(max_position_embeddings=4096, num_hidden_layers=1)), 0
    with Scripted(engine, chat_template=TEMPLATE, tool_call_parser=damage.FORMATS[format]) as server:
        for seed in range(3 * len(damage.DAMAGES)):
            sample = damage.damaged(format, seed)
            server.say(sample.answer)
            text, calls = (chat, response, message)[seed // len(damage.DAMAGES)](server)
            damage.check(sample, text, calls)
            unfinished += sum(cut for *_, cut in calls)
    assert unfinished
