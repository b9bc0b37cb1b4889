"""A conversation gives one prompt, whichever API it came by, on the makers' templates."""

import pytest

from app.api.messages.request import CountBody
from app.api.responses.request import ResponsesBody
from tests.app.chat.test_histories import CITY, TOOLS, call, render, render_body, say

NAMED = {"name": "weather", "description": "Looks."}
CHAT = [
    say("system", "Be brief."),
    say("user", "Hello"),
    say("assistant", "Wait.", reasoning_content="I look.", tool_calls=[call("a"), call("b")]),
    *(say("tool", f"Rain {id}", tool_call_id=id) for id in "ab"),
]
RESPONSE = {
    "instructions": "Be brief.",
    "tools": [{"type": "function", **NAMED, "parameters": CITY}],
    "input": [
        say("user", "Hello"),
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "I look."}]},
        say("assistant", [{"type": "output_text", "text": "Wait."}]),
        *({"type": "function_call", "call_id": id, **call(id)["function"]} for id in "ab"),
        *({"type": "function_call_output", "call_id": id, "output": f"Rain {id}"} for id in "ab"),
    ],
}
USES = [{"type": "tool_use", "id": id, "name": "weather", "input": {"city": "Lyon"}} for id in "ab"]
MESSAGE = {
    "system": "Be brief.",
    "tools": [{**NAMED, "input_schema": CITY}],
    "messages": [
        say("user", "Hello"),
        say(
            "assistant",
            [{"type": "thinking", "thinking": "I look."}, {"type": "text", "text": "Wait."}, *USES],
        ),
        say("user", [{"type": "tool_result", "tool_use_id": id, "content": f"Rain {id}"} for id in "ab"]),
    ],
}


def prompt(family, body):
    return render_body(family, body.as_chat(), [])


@pytest.mark.parametrize(
    "family", ["qwen3", "qwen3_5_think", "llama3_1", "deepseekv3_v3", "glm4moe", "gptoss"]
)
@pytest.mark.parametrize("thinks", [None, False])
def test_the_three_apis_give_one_prompt(family, thinks):
    effort, thinking = (None, None) if thinks is None else ("none", {"type": "disabled"})
    expected = render(family, CHAT, tools=TOOLS, reasoning_effort=effort)
    assert prompt(family, ResponsesBody(**RESPONSE, reasoning={"effort": effort})) == expected
    assert prompt(family, CountBody(**MESSAGE, thinking=thinking)) == expected


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_nothink", "deepseekv3_v5", "glm4moe"])
def test_a_message_switches_thinking(family):
    bodies = [CountBody(messages=CHAT[1:2], thinking={"type": kind}) for kind in ("enabled", "disabled")]
    assert prompt(family, bodies[0]) != prompt(family, bodies[1])
