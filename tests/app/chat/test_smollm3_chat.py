"""SmolLM3's own tokenizer and chat template over HTTP, around a tiny model."""

import json
import shutil
from datetime import date

import pytest

from engine.loader import hub
from tests.app.chat.test_chat import TOOLS, calls, script_answer
from tests.support.engine import Engine
from tests.support.local import LocalServer

CHAT = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hello yourself"},
    {"role": "user", "content": "Weather?"},
]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Lima"}}\n</tool_call>'


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("smollm3"), tiny(vocab_size=128256, eos_token_id=128012)
    shutil.copytree(model, folder, dirs_exist_ok=True)
    real = hub.locate("HuggingFaceTB/SmolLM3-3B", hub.DESCRIPTION)
    for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(real / file, folder / file)
    with LocalServer(Engine(str(folder))) as server:
        yield server


def prompt_ids(server, messages, **fields):
    return server.ask(messages, max_tokens=1, return_token_ids=True, **fields)["choices"][0][
        "prompt_token_ids"
    ]


def answer(server, text, messages=CHAT, **fields):
    script_answer(server.engine, server.engine.tokenizer.encode(text + "<|im_end|>"))
    return server.ask(messages, max_tokens=60, temperature=0, **fields)["choices"][0]["message"]


@pytest.mark.parametrize("fields", [{}, NO_THINKING, {"tools": TOOLS}])
def test_the_prompt_is_the_one_that_transformers_makes(server, fields):
    tokenizer, variables = server.engine.tokenizer, fields.get("chat_template_kwargs", fields)
    ids = prompt_ids(server, CHAT, **fields)
    assert ids == tokenizer.apply_chat_template(
        CHAT, add_generation_prompt=True, return_dict=False, **variables
    )
    assert f"{date.today():%d %B %Y}" in tokenizer.decode(ids)
    assert "Hello yourself<|im_end|>" in tokenizer.decode(ids)


def test_the_last_message_can_be_continued(server):
    ids = prompt_ids(server, CHAT[:2], continue_final_message=True)
    assert server.engine.tokenizer.decode(ids).endswith("Hello yourself")


def test_thinking_is_returned_apart(server):
    message = answer(server, "<think>\nHm.\n</think>\nSunny.")
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "Sunny.")


def test_a_call_is_returned_and_is_in_the_next_prompt(server):
    message = answer(server, CALL, tools=TOOLS, **NO_THINKING)
    assert calls(message) == [("weather", {"city": "Lima"})]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": json.dumps("Dry")}
    prompt = server.engine.tokenizer.decode(prompt_ids(server, [*CHAT, message, result], tools=TOOLS))
    assert prompt.index(CALL) < prompt.index('"Dry"')


def test_a_strict_tool_leaves_thinking_and_text_free_and_constrains_the_call(server):
    tools = [{"function": TOOLS[0]["function"] | {"strict": True}}]
    message = answer(server, f"<think>\nHm.\n</think>\nOne moment.\n{CALL}", tools=tools)
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "One moment.")
    assert calls(message) == [("weather", {"city": "Lima"})]
    message = answer(server, CALL.replace("Lima", "Paris"), tools=tools, parallel_tool_calls=False)
    assert calls(message)[0][1]["city"] in ("Oslo", "Lima")
