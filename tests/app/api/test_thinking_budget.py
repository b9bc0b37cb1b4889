"""A budget closes the thinking at the same token, whatever is drafted."""

import json

import pytest

from engine.requests.thinking_budget import ThinkingBudget, ThinkingTracker
from tests.support.engine import Engine
from tests.support.local import LocalServer
from tests.support.models import byte_tokenizer
from tests.support.server import accepted, speculation

CHAT = [{"role": "user", "content": "Hello"}]
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}{# </think> #}<think>"
LETTERS = {"logit_bias": dict.fromkeys(range(64, 90), 30), "seed": 1, "temperature": 1, "max_tokens": 80}


@pytest.fixture(scope="module")
def server(tiny):
    engine = Engine(tiny(), {"model": tiny(noise=0.1)}).favour_speculation()
    with LocalServer(engine, chat_template=TEMPLATE) as server:
        yield server


@pytest.mark.parametrize("budget", [0, 1, 30])
def test_thinking_is_closed_at_the_budget_and_an_answer_follows(server, budget):
    endless = server.ask(CHAT, **LETTERS)["choices"][0]["message"]
    assert (len(endless["reasoning"]), endless["content"]) == (80, None)
    drafted, fixed, plain = (
        server.ask(
            CHAT, **LETTERS, thinking_token_budget=budget, speculation={"num_speculative_tokens": depth}
        )
        for depth in ("auto", 5, 0)
    )
    message = drafted["choices"][0]["message"]
    assert message == fixed["choices"][0]["message"] == plain["choices"][0]["message"]
    assert message.get("reasoning", "") == endless["reasoning"][:budget]
    assert len(message["content"]) == 80 - budget - len("</think>")
    assert drafted["usage"]["completion_tokens_details"]["reasoning_tokens"] == budget
    assert 0 < accepted(drafted) < speculation(drafted)["num_draft_tokens"]


def test_every_api_takes_a_budget(server):
    thinking = {"type": "enabled", "budget_tokens": 9}
    message = server.http.post(
        "/v1/messages", json={"messages": CHAT, "thinking": thinking, **LETTERS}
    ).json()
    assert [block["type"] for block in message["content"]] == ["thinking", "text"]
    assert (
        len(message["content"][0]["thinking"])
        == message["usage"]["output_tokens_details"]["thinking_tokens"]
        == 9
    )
    body = {"input": "Hello", "thinking_token_budget": 9, **LETTERS}
    assert server.http.post("/v1/responses", json=body).json()["usage"]["output_tokens_details"] == {
        "reasoning_tokens": 9
    }
    assert server.text("Hello<think>", thinking_budget_tokens=9, **LETTERS).index("</think>") == 9
    assert "</think>" not in server.text("Hello", thinking_token_budget=0, **LETTERS)


def test_a_schema_binds_the_answer_after_a_closed_thinking(server):
    fields = {"thinking_token_budget": 7, "guided_json": {"enum": [1, 2]}}
    message = server.ask(CHAT, **LETTERS, **fields)["choices"][0]["message"]
    assert len(message["reasoning"]) == 7 and json.loads(message["content"]) in (1, 2)


@pytest.mark.parametrize(
    ("answer", "forced"),
    [
        ("\n<think>abc", None),
        ("\n<think>abcdefghijkl", "<"),
        ("<think>abcdefghijkl</th", "i"),
        ("<think>abcdefghijkl</think>", None),
        ("<think>a</think>bcdefghijkl", None),
        ("No <think>abcdefghijkl", None),
        ("<think>abcdefghijk€", "<"),  # A character of three tokens is finished first.
    ],
)
def test_a_resumed_or_guessed_answer_is_judged_by_its_tokens_alone(answer, forced):
    tokenizer = byte_tokenizer()
    budget = ThinkingBudget(12, "<think>", "</think>", tuple(tokenizer.encode("</think>").ids))
    tokens = tokenizer.encode(answer).ids
    for committed in range(len(tokens) + 1):
        tracker = ThinkingTracker(budget, tokenizer)
        tracker.follow([0, *tokens[:committed]], 1)
        assert tracker.forced(tokens[committed:]) == (forced and tokenizer.token_to_id(forced))
        assert not forced or tracker.free_tokens <= len(tokens) - committed
