"""OpenAI's `prediction` field, on a server with no proposer."""

import pytest

from tests.app.chat.test_chat import script_answer
from tests.support.engine import Engine
from tests.support.local import LocalServer

ANSWER = "def area(width, height):\n    return width * height  # in square metres\n"


@pytest.fixture(scope="module")
def server(tiny):
    engine = Engine(tiny()).favour_speculation()
    script_answer(engine, engine.tokenizer.encode(f"{ANSWER}</s>", add_special_tokens=False))
    with LocalServer(engine) as server:
        yield server


@pytest.mark.parametrize("prompt", ["Edit:", [{"role": "user", "content": "Edit:"}]])
def test_a_prediction_is_counted_and_leaves_the_text_alone(server, prompt):
    old = ANSWER.replace("return", "yield")
    for content in (old, [{"type": "text", "text": part} for part in (old[:9], old[9:])], old * 10_000):
        response = server.ask(prompt, max_tokens=100, prediction={"type": "content", "content": content})
        choice, details = response["choices"][0], response["usage"]["completion_tokens_details"]
        assert (choice.get("text") or choice["message"]["content"]) == ANSWER
        assert details["accepted_prediction_tokens"] > 40
        assert details["rejected_prediction_tokens"] > 0


def test_an_empty_prediction_is_none(server):
    usage = server.ask("a", max_tokens=4, prediction={"type": "content", "content": ""})["usage"]
    assert set(usage["completion_tokens_details"].values()) == {0}
