"""Each family's calls as its maker's template renders them: they are read back, and grammars allow them."""

import functools
import json
from typing import get_args

import pytest
from pydantic import ValidationError
from transformers.utils.chat_template_utils import render_jinja_template

from app.config.chat import ChatConfig, ReasoningParser, ToolCallParser
from app.parsers import reasoning_formats
from app.parsers.tools import PARSERS
from app.parsers.tools.models import deepseek, gemma, glm, harmony, hermes, llama, mistral, phi, qwen
from engine.errors import RequestError
from tests.support.chats import QUESTION, Chats, chat_format, read, read_at_every_size
from tests.support.templates import template

PLACE = {
    "type": "object",
    "properties": {"at": {"type": "array", "items": {"type": "number"}}, "name": {"type": "string"}},
    "required": ["at", "name"],
    "additionalProperties": False,
}
PROPERTIES = {
    "text": {"type": "string"},
    "zip": {"type": "string", "pattern": "^[0-9]+$", "maxLength": 5},
    "count": {"type": "integer", "minimum": 0},
    "loud": {"type": "boolean"},
    "unit": {"type": "string", "enum": ["C", "F"]},
    "place": {"$ref": "#/$defs/place"},
    "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "unused": {"type": "string"},
}
NOTE = {"type": "object", "properties": PROPERTIES, "required": ["text", "count"], "$defs": {"place": PLACE}}
NOTE["additionalProperties"] = False
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
ARGUMENTS = {
    "text": ' if a < b:\n\t"雪" } \\ é🙂\n',
    "zip": "12345",
    "count": 3,
    "loud": True,
    "unit": "C",
    "place": {"at": [1.5, -2], "name": "Ås, [x]: y"},
    "limit": None,
}
CALLS = [("note", ARGUMENTS), ("now", {})]
THOUGHT = "Hm, 1 < 2.\n\nSo."

# The format, how many calls the template takes in a turn, and whether it renders thinking.
FAMILIES = {
    "qwen2_5": (hermes.HERMES, 2, False),
    "qwen3": (hermes.HERMES, 2, True),
    "llama3_1": (llama.LLAMA_3, 1, False),
    "llama3_2": (llama.LLAMA_3, 1, False),
    "qwen3_5_think": (qwen.XML, 2, True),
    "qwen3_6": (qwen.XML, 2, True),
    "qwen3_coder": (qwen.XML, 2, False),
    "glm4moe": (glm.GLM_4_5, 2, True),
    "glm4_7": (glm.GLM_4_7, 2, True),
    "glm5": (glm.GLM_4_7, 2, True),
    "mistral_medium_3_5": (mistral.NAMED, 2, True),
    "deepseekv3_v2": (deepseek.V3, 2, False),
    "deepseekv3_v5": (deepseek.V3_1, 2, False),
    "gemma4": (gemma.GEMMA_4, 2, True),
    "gemma4_v5": (gemma.GEMMA_4, 2, True),
    "gptoss": (harmony.HARMONY, 1, True),
}
# trl has no template that renders these, so their answers are written out in `answer`.
LISTS = {"mistral_list": (mistral.LISTED, 2, False), "phi4_mini": (phi.PHI_4_MINI, 2, False)}
ALL = FAMILIES | LISTS
DISTINCT = sorted(ALL.keys() - {"qwen2_5", "llama3_2", "qwen3_6", "glm5", "gemma4_v5"})
ENDS = ["<|im_end|>\n", "<|eot_id|>", "</s>", "<\uff5cend▁of▁sentence\uff5c>", "<turn|>\n"]


def source(family):
    if family == "mistral_list":
        return "{{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}{# [TOOL_CALLS] #}"
    return template(family)


@functools.cache
def chats(family, tokens="text"):
    return Chats(source(family), tokens)


def tools(strict=False):
    functions = [("note", NOTE), ("now", NOTHING)]
    return [
        {"type": "function", "function": {"name": n, "description": "", "parameters": p, "strict": strict}}
        for n, p in functions
    ]


def prepare(family, tokens="text", strict=False, **fields):
    variables = {"enable_thinking": ALL[family][2]}
    return chats(family, tokens).prepare(
        **{"tools": tools(strict), "chat_template_kwargs": variables} | fields
    )


def answer(family, calls, content=""):
    """What the template puts after its prompt for a turn with these calls, without the end of the turn."""
    _, most, thinks = ALL[family]
    if family in LISTS:
        listed = json.dumps([{"name": n, "arguments": a} for n, a in calls], ensure_ascii=False)
        calls = f"<|tool_call|>{listed}<|/tool_call|>" if family == "phi4_mini" else f"[TOOL_CALLS]{listed}"
        return content + calls * (listed != "[]")
    spell = functools.partial(json.dumps, ensure_ascii=False) if "deepseek" in family else dict
    made = [
        {"id": "a" * 9, "type": "function", "function": {"name": n, "arguments": spell(a)}} for n, a in calls
    ]
    turn = {"role": "assistant", "content": content} | ({"tool_calls": made[:most]} if calls else {})
    turn |= dict.fromkeys(["reasoning_content", "reasoning", "thinking"] * thinks, THOUGHT)
    variables = {
        "chat_template": source(family),
        "bos_token": "<s>",
        "eos_token": "</s>",
        "enable_thinking": thinks,
    }
    (prompt,), _ = render_jinja_template([QUESTION], add_generation_prompt=True, **variables)
    (whole,), _ = render_jinja_template([[*QUESTION, turn]], **variables)
    assert whole.startswith(prompt)
    return functools.reduce(str.removesuffix, [*ENDS, "<|return|>"], whole.removeprefix(prompt))


def ended(written, tokens):
    """A format's own ending counts only where it is a token."""
    return written.removesuffix("<|call|>").removesuffix("<|tool_response>") if tokens == "text" else written


def loaded(calls):
    return json.dumps([(name, json.loads(arguments)) for name, arguments in calls], sort_keys=True)


@pytest.mark.parametrize("family", ALL)
def test_what_the_template_renders_is_read_back_at_every_chunk_size(family):
    format, most, thinks = ALL[family]
    assert chats(family).format.tools is format
    thought, text, calls = read_at_every_size(prepare(family, "special"), answer(family, CALLS))
    assert (thought, text) == (THOUGHT * thinks, "")
    assert loaded(calls) == json.dumps(CALLS[:most], sort_keys=True)


@pytest.mark.parametrize("family", DISTINCT)
def test_the_format_writes_what_it_reads_and_the_example_or_a_stranger_is_text(family):
    format, chat = ALL[family][0], prepare(family)
    closing = "</think>" * (chat.parser_config.phase == "thinking")
    assert loaded(read(chat, format.write(*CALLS[0]), 7)[2]) == json.dumps(CALLS[:1], sort_keys=True)
    for name, arguments in [
        ("NAME", {"ARGUMENT": "VALUE"}),
        ("note", {"ARGUMENT": "VALUE"}),
        ("rm", {"a": 1}),
    ]:
        written = format.write(name, arguments)
        _, text, calls = read(chat, closing + written, 3)
        if format is harmony.HARMONY:  # Of its header, only the recipient is shown.
            written = f"to=functions.{name} {json.dumps(arguments)}"
        assert (text, calls) == (written, [])


@pytest.mark.parametrize("tokens", ["text", "added", "special"])
@pytest.mark.parametrize("family", DISTINCT)
def test_a_grammar_allows_what_the_template_renders_and_no_wrong_argument(family, tokens):
    allows, right = chats(family, tokens).allows, ended(answer(family, CALLS), tokens)
    wrong = ended(answer(family, [("note", ARGUMENTS | {"count": "many"})]), tokens)
    for chat in prepare(family, tokens, tool_choice="required"), prepare(family, tokens, strict=True):
        assert allows(chat, right)
        assert not allows(chat, wrong)
    assert allows(chat, answer(family, [], "No call, as 1 < 2."))
    assert not allows(prepare(family, tokens, tool_choice="required"), answer(family, [], "No call."))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_coder", "glm4_7", "gemma4"])
def test_a_strict_tool_gets_all_of_its_schema_and_another_stays_free(family):
    allows = chats(family, "special").allows
    chat = prepare(family, "special", tools=[tools(strict=True)[0], tools()[1]])
    least = {"text": "", "count": 0}
    assert allows(
        chat, answer(family, [("note", least), ("now", {"any": [{"thing": 1}], "at": "all"})], "Wait.")
    )
    for wrong in {"zip": "1a"}, {"zip": "123456"}, {"count": -1}, {"unit": "K"}, {"place": {}}, {"other": 1}:
        assert not allows(chat, answer(family, [("note", {"text": ""} | wrong | least | wrong)])), wrong
    assert not allows(chat, answer(family, [("note", {"text": ""})]))
    assert not allows(chat, answer(family, [("rm", {})]))
    one = prepare(family, "special", strict=True, parallel_tool_calls=False)
    assert (allows(one, answer(family, CALLS[:1])), allows(one, answer(family, CALLS))) == (True, False)


@pytest.mark.parametrize("tokens", ["text", "special"])
@pytest.mark.parametrize("family", ["qwen3", "glm5", "mistral_medium_3_5", "gemma4", "gptoss"])
def test_thinking_may_come_before_an_answer_under_a_schema(family, tokens):
    chat, allows = prepare(family, tokens, guided_json=PLACE), chats(family, tokens).allows
    place = '{"at": [1], "name": "x"}'
    written = answer(family, [], place)
    if family == "gemma4":  # its template shows thinking only before calls
        written = f"<|channel>thought\n{THOUGHT}\n<channel|>{place}"
    assert (allows(chat, written), read(chat, written, 5)) == (True, (THOUGHT, place, []))
    assert not allows(chat, written.replace("[1]", "1"))
    assert allows(chat, ended(answer(family, CALLS), tokens))


@pytest.mark.parametrize("family", ["qwen3_coder", "gemma4"])
def test_a_keyword_that_a_format_cannot_enforce_is_named(family):
    schema = {"properties": {"day": {"type": "string", "format": "date"}}}
    function = {"name": "f", "parameters": schema}
    (warning,) = prepare(family, tools=[{"function": function}], tool_choice="required").warnings
    assert "format" in warning
    with pytest.raises(RequestError, match='"format" cannot be enforced'):
        prepare(family, tools=[{"function": function | {"strict": True}}])


@pytest.mark.parametrize("family", ["qwen3", "qwen3_coder", "glm4_7", "gemma4", "gptoss"])
def test_one_of_in_a_tool_is_enforced_only_where_its_branches_cannot_overlap(family):
    def offer(*kinds, strict):
        schema = {"properties": {"n": {"oneOf": [{"type": kind} for kind in kinds]}}}
        function = {"name": "f", "description": "", "parameters": schema, "strict": strict}
        return prepare(family, tools=[{"function": function}], tool_choice="required")

    chat = offer("integer", "boolean", strict=True)
    written = [ended(answer(family, [("f", {"n": n})]), "text") for n in (3, True, 0.5)]
    assert [chats(family).allows(chat, each) for each in written] == [True, True, False]
    (warning,) = offer("integer", "number", strict=False).warnings
    assert "oneOf" in warning
    with pytest.raises(RequestError, match=r"oneOf.* cannot be enforced"):
        offer("integer", "number", strict=True)


@pytest.mark.parametrize("tokens", ["text", "special"])
@pytest.mark.parametrize(("family", "left_out"), [("qwen3_coder", "<tool_call>\n"), ("gptoss", "functions.")])
def test_a_call_that_would_be_mended_does_not_escape_a_strict_schema(family, left_out, tokens):
    chat, allows = prepare(family, tokens, strict=True), chats(family, tokens).allows
    wrong = ended(answer(family, [("note", {"text": "", "count": "many"})]), tokens).replace(left_out, "")
    assert read(chat, wrong, 9)[2]
    assert not allows(chat, wrong)


def test_a_template_with_an_unknown_format_is_refused_unless_a_call_is_forced_or_a_parser_named():
    unknown = template("deepseekv4_1_flash")
    with pytest.raises(RequestError, match="format that is not supported"):
        Chats(unknown).prepare(tools=tools())
    assert Chats(unknown).prepare(tools=tools(), tool_choice="required").grammar
    assert chat_format(unknown, tool_call_parser="qwen3_xml").tools is qwen.XML
    assert chat_format(template("gemma3")).tools is hermes.HERMES


def test_the_settings_take_every_parser_and_list_them_for_an_unknown_one():
    assert set(get_args(ToolCallParser)) == {"auto", *PARSERS}
    assert set(get_args(ReasoningParser)) == {"auto", "none", *reasoning_formats.PARSERS}
    with pytest.raises(ValidationError, match="'gemma4', 'glm45'"):
        ChatConfig(tool_call_parser="pythonic")
    assert chat_format(template("qwen3"), reasoning_parser="none").thinking is None


def test_a_request_overrides_the_default_template_variables():
    quiet = Chats(template("qwen3"), default_chat_template_kwargs={"enable_thinking": False})
    assert quiet.prepare().parser_config.phase == "answering"
    assert quiet.prepare(chat_template_kwargs={"enable_thinking": True}).parser_config.phase == "undecided"


@pytest.mark.parametrize("family", ["qwen3_coder", "glm4moe", "gemma4"])
def test_unions_lists_and_a_schema_that_holds_itself_are_enforced_outside_json(family):
    properties = {
        "id": {"type": ["string", "integer", "null"]},
        "kids": {"type": "array", "items": {"$ref": "#"}, "minItems": 1, "maxItems": 2},
    }
    schema = {"type": "object", "properties": properties, "required": ["id"], "additionalProperties": False}
    function = {"name": "tree", "description": "", "parameters": schema, "strict": True}
    chat, allows = prepare(family, tools=[{"function": function}]), chats(family).allows
    for arguments, valid in [
        ({"id": None}, True),
        ({"id": 12, "kids": [{"id": "a", "kids": [{"id": 1}]}, {"id": 2}]}, True),
        ({"id": "a", "kids": []}, False),
        ({"id": "a", "kids": [{"id": 1}] * 3}, False),
        ({"id": "a", "kids": [{"id": True}]}, False),
    ]:
        assert allows(chat, ended(answer(family, [("tree", arguments)]), "text")) == valid, arguments
