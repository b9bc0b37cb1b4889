"""The processes that try grammars: slow grammars, and processes that are stopped or killed."""

import asyncio
import os
import signal
from threading import current_thread
from types import SimpleNamespace

import psutil
import pytest
from llguidance import LLParserLimits

from app.chat import output_grammar
from app.grammar import schema_rules
from app.grammar.sandbox import GrammarSandbox
from app.grammar.sandbox_process import _refusal
from app.protocol.structured_outputs import StructuredOutputs
from engine.errors import RequestError
from engine.grammar.matcher import GrammarCompiler
from tests.support.chats import Chats
from tests.support.engine import Engine
from tests.support.local import LocalServer
from tests.support.models import byte_tokenizer
from tests.support.server import wait_for

SLOW = "a?" * 100_000
LEVELS = {str(n): {"allOf": [{"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2}] * 2} for n in range(40)}


@pytest.fixture(scope="module")
def trial():
    return GrammarSandbox(byte_tokenizer(), SimpleNamespace(vocab_size=258, eos_token_ids=[257]))


async def verdict(trial, **structure):
    try:
        await trial.check(
            output_grammar.grammar(schema_rules.structure_rules(StructuredOutputs(**structure), []))
        )
    except RequestError as error:
        return error.status, error.message
    return 200, ""


def ask(trial, **structure):
    return asyncio.run(verdict(trial, **structure))


def test_a_quick_grammar_overtakes_slow_ones(trial, monkeypatch):
    monkeypatch.setattr("app.grammar.sandbox.COMPILE_SECONDS", 60)

    async def race():
        slow = [asyncio.create_task(verdict(trial, regex=SLOW + end)) for end in "bc"]
        await asyncio.sleep(0)
        assert await verdict(trial, regex="quick") == (200, "")
        assert not any(task.done() for task in slow)
        slow[1].cancel()
        wait_for(lambda: trial._slow._process and psutil.Process(trial._slow._process.pid).children())
        trial._slow._process.kill()
        return await slow[0]

    assert asyncio.run(race()) == (503, "The process that tries grammars was lost. Try again.")


def test_a_stopped_process_costs_one_request(trial, monkeypatch):
    assert ask(trial, regex="before") == (200, "")
    stopped = trial._quick._process
    os.kill(stopped.pid, signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr("app.grammar.sandbox._STALL_SECONDS", 0.1)
        assert ask(trial, regex="before") == (200, "")
        assert ask(trial, regex="d" * 200_000)[0] == 503  # more than its pipe holds
    assert stopped.returncode == -signal.SIGKILL
    assert ask(trial, regex="after") == (200, "")


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL])
def test_a_fault_in_the_middle_of_a_trial_costs_one_request(trial, monkeypatch, fault):
    assert ask(trial, regex=f"before{fault}") == (200, "")

    async def interrupted():
        task = asyncio.create_task(verdict(trial, regex=SLOW))
        await asyncio.sleep(0)
        parent = psutil.Process(trial._quick._process.pid)
        wait_for(parent.children)
        parent.children()[0].send_signal(fault)
        return await task

    with monkeypatch.context() as patch:
        patch.setattr("app.grammar.sandbox._QUICK_SECONDS", 60)
        patch.setattr("app.grammar.sandbox._STALL_SECONDS", 0.5)
        assert asyncio.run(interrupted())[0] == 503
    assert ask(trial, regex=f"after{fault}") == (200, "")


def test_a_grammar_that_once_ran_out_of_time_is_tried_again(trial, monkeypatch):
    choices = [f"choice {n}" for n in range(10_000)]
    with monkeypatch.context() as patch:
        patch.setattr("app.grammar.sandbox._QUICK_SECONDS", 1e-4)
        patch.setattr("app.grammar.sandbox.COMPILE_SECONDS", 1e-4)
        assert "to compile" in ask(trial, choice=choices)[1]
    assert ask(trial, choice=choices) == (200, "")


def test_a_long_queue_is_shed(trial, monkeypatch):
    monkeypatch.setattr("app.grammar.sandbox._QUEUE_SECONDS", -1)
    assert ask(trial, regex="late") == (
        503,
        "The server is busy compiling other schemas and patterns. Try again.",
    )


@pytest.mark.parametrize(
    ("structure", "cause"),
    [
        ({"json": {"type": "array", "minItems": 10**9}}, ""),
        ({"json": {"type": "string", "maxLength": 10**9}}, ""),
        ({"json": {"enum": [f"value {n}" for n in range(10_000)]}}, ""),
        ({"json": {"enum": list(range(200_000))}}, "256 KiB"),
        ({"json": {"$ref": "#/$defs/0", "$defs": LEVELS | {"40": {"type": "object"}}}}, "too large"),
    ],
)
def test_a_huge_schema_is_served_or_refused_with_the_cause(trial, structure, cause):
    status, message = ask(trial, **structure)
    assert (status, cause in message) == (400 if cause else 200, True), message


def test_a_grammar_that_would_fail_after_a_few_tokens_is_refused(monkeypatch):
    monkeypatch.setattr("engine.grammar.matcher._LIMITS", LLParserLimits(max_items_in_row=100))
    grammars = GrammarCompiler(byte_tokenizer(), 258, [257])
    late = "start: /[ab]/ /[cd]/ wide\nwide: " + " | ".join(f'"{n}" wide?' for n in range(200))
    assert grammars.matcher(late).mask()
    assert "too many alternatives" in _refusal(grammars, late)


@pytest.mark.parametrize("format", ["qwen3_coder", "gemma4"])
def test_references_cannot_make_a_tools_grammar_vast(format, monkeypatch):
    monkeypatch.setattr("app.grammar.lark_builder._BUILD_SECONDS", 0.2)
    loop = {"anyOf": [{"enum": list(range(3000))}, {"$ref": "#/$defs/loop"}]}
    named = {f"p{n}": {"$ref": "#/$defs/loop", "title": str(n)} for n in range(500)}
    tool = {"function": {"name": "f", "parameters": {"properties": named, "$defs": {"loop": loop}}}}
    with pytest.raises(RequestError, match=r"to turn into a grammar|256 KiB"):
        Chats("{{ messages[-1].content }}", tool_call_parser=format).prepare(
            tools=[tool], tool_choice="required"
        )


def test_a_request_with_many_choices_compiles_once_and_spoils_nothing(tiny, monkeypatch):
    """The lexer is given few states, so that a short answer over a small vocabulary exhausts it."""
    threads, compile = [], GrammarCompiler._compile
    monkeypatch.setattr(
        GrammarCompiler, "_compile", lambda *a: threads.append(current_thread().name) or compile(*a)
    )
    monkeypatch.setattr("engine.grammar.matcher._LIMITS", LLParserLimits(max_lexer_states=400))
    fields = {"guided_regex": ".*[aeiou].{30}", "temperature": 1, "seed": 1}
    with LocalServer(Engine(tiny(), {"method": "ngram"})) as server:
        first = server.text("a", max_tokens=3, **fields)
        assert len(server.ask("a", guided_choice=["b"], n=128, max_tokens=1)["choices"]) == 128
        assert [name.startswith("grammar") for name in threads] == [True, True]
        mixed = dict.fromkeys(server.engine.tokenizer.encode("ab"), 100)
        spoiler = server.post("a", n=8, max_tokens=200, logit_bias=mixed, **fields | {"temperature": 2})
        assert (spoiler.status_code, "too many states" in spoiler.text) == (400, True)
        assert server.text("a", max_tokens=3, **fields) == first
