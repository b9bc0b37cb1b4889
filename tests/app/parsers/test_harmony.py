"""gpt-oss's headers and prompts, against the harmony library."""

import itertools
import json
import random

import openai_harmony as harmony
import pytest

from app.chat import prompt_rendering
from app.chat.harmony_prompt import renderable, with_response_format
from app.protocol.requests import ChatBody
from tests.support.chats import QUESTION, Chats, Cut, read, read_at_every_size
from tests.support.templates import template

CHATS = Chats(template("gptoss"), "special")
TOOLS = [{"function": {"name": name}} for name in ("grep", "json", "files.read")]
NEXT, ARGUMENTS = "<|end|><|start|>assistant", '{"pattern": "a"}'
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"


@pytest.fixture(scope="module")
def encoding():
    return harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)


def parsed(encoding, text, role=harmony.Role.ASSISTANT):
    return encoding.parse_messages_from_completion_tokens(encoding.encode(text, allowed_special="all"), role)


def headers():
    recipients = ["functions.grep", "grep", "functions.files.read", "python", "browser.search"]
    for channel, recipient, kind in itertools.product(
        ["analysis", "commentary", "final"],
        ["", *(f" to={each}" for each in recipients)],
        ["", " json", " code", " <|constrain|>json", "<|constrain|>json"],
    ):
        if recipient or channel == "final" or "constrain" in kind or not kind:
            yield f"<|channel|>{channel}{recipient}{kind}"
            yield f"{recipient}<|channel|>{channel}{kind}"
    yield "<|channel|>commentary functions.grep json"
    yield " to=functions.grep"


@pytest.mark.parametrize("before", ["", THOUGHT])
def test_headers_are_read_as_the_library_reads_them(encoding, before):
    chat = CHATS.prepare(tools=TOOLS)
    for header in headers():
        answer = f"{before}{header}<|message|>{ARGUMENTS}"
        thought, text, calls = "", "", []
        for message in parsed(encoding, f"{answer}<|call|>"):
            recipient, (content,) = message.recipient or "", message.content
            if (name := recipient.removeprefix("functions.")) in ("grep", "files.read"):
                calls.append((name, content.text))
            elif message.channel == "analysis" or recipient in ("python", "browser.search"):
                thought += content.text
            else:
                text += content.text
        for size in 1, 6, len(answer):
            assert read(chat, answer, size) == (thought, text, calls), header


@pytest.mark.parametrize(
    ("answer", "thought", "text", "calls"),
    [
        ("<|channel|>commentary to=grep <|constrain|> json<|message|>{}", "", "", [("grep", "{}")]),
        ("<|channel|>final <|constrain|> json<|message|>{}", "", "{}", []),
        ("<|channel|>analysis<|message|>Hm.<|channel|>final<|message|>Yes.", "Hm.", "Yes.", []),
        (f"<|channel|>analysisHm, so.{NEXT}<|channel|>final Yes.<|return|>", "Hm, so.", " Yes.", []),
        ("Yes, with no header.", "", "Yes, with no header.", []),
        ("<|channel|>final<|message|>Use to=functions.grep {}", "", "Use to=functions.grep {}", []),
        ("<|channel|>commentary to=rm<|message|>{}", "", "to=rm {}", []),
        ("<|channel|>analysis to=grep code<|message|>a.*b", "a.*b", "", []),
        (f"{THOUGHT}<|channel|>commentary to=functions.grep <|con", "Hm.", "", [("grep", Cut(""))]),
        (f"{THOUGHT}<|channel|>commentary to=functions.grep", "Hm.", "", []),
        (f"{THOUGHT}<|channel|>fin", "Hm.", "", []),
        (f' to=grep<|message|>{{}}{NEXT}<|channel|>final<|message|>"So."', "", '"So."', [("grep", "{}")]),
    ],
)
def test_headers_that_are_malformed_or_cut_are_never_the_answer(answer, thought, text, calls):
    assert read_at_every_size(CHATS.prepare(tools=TOOLS), answer) == (thought, text, calls)


def test_headers_are_read_with_no_tools_and_with_no_reasoning_parser():
    answer = f"<|channel|>analysis to=python code<|message|>1{NEXT}<|channel|>final json<|message|>2"
    assert read_at_every_size(CHATS.prepare(), answer) == ("1", "2", [])
    unparted = Chats(template("gptoss"), "special", reasoning_parser="none").prepare(tools=TOOLS)
    assert read_at_every_size(unparted, answer) == ("", "12", [])


def prompt(messages=QUESTION, parameters=None):
    tool = {
        "type": "function",
        "function": {"name": "pick", "description": "Picks.", "parameters": parameters},
    }
    body = ChatBody(messages=messages, tools=[] if parameters is None else [renderable(tool)])
    return prompt_rendering.as_text(body, CHATS.format, CHATS.format.tools.write, [])


def test_a_default_beside_an_enum_of_integers_is_shown_in_the_namespace():
    properties = {"n": {"type": "integer", "enum": [1, 2], "default": 1}, "m": {"default": 1}}
    shown = prompt(parameters={"type": "object", "properties": properties})
    assert "namespace functions {\n\n// Picks.\ntype pick" in shown
    assert "n?: number, // default: 1,\nm?: any, // default: 1,\n" in shown
    assert properties["n"]["default"] == 1


def test_no_schema_costs_the_tools_their_namespace():
    rng = random.Random(0)

    def schema(depth):
        odd = [None, True, 1, "a", [], [1, None], {}, {"a": 1}]
        if not depth:
            return rng.choice(odd)
        usual = {
            "type": rng.choice(["string", "array", "object", "integer", ["string", "null"]]),
            "properties": {"a": schema(depth - 1), "items": schema(depth - 1)},
            "items": schema(depth - 1),
            "oneOf": [schema(depth - 1)],
        }
        keywords = rng.sample([*usual, "enum", "default", "description", "required", "nullable"], 5)
        return {
            key: usual[key] if key in usual and rng.random() < 0.8 else rng.choice(odd) for key in keywords
        }

    for _ in range(200):
        parameters = schema(1) | {"properties": {"a": schema(3)}}
        assert "namespace functions {" in prompt(parameters=parameters), parameters


@pytest.mark.parametrize("parameters", [None, {}])
@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_a_response_schema_ends_the_developer_message(encoding, system, parameters):
    schema = {"type": "object", "properties": {"é": {"type": "string"}}}
    plain = prompt([*system, *QUESTION], parameters)
    shown = with_response_format(plain, schema, "city").removesuffix("<|start|>assistant")
    first, developer, user = parsed(encoding, shown, None)
    assert [each.author.role.value for each in (first, developer, user)] == ["system", "developer", "user"]
    before, _, after = developer.content[0].text.partition("# Response Formats\n\n## city\n\n")
    assert json.loads(after) == schema
    assert ("Be brief.\n\n" in before, "namespace functions\n\n" in before) == (
        bool(system),
        parameters == {},
    )
