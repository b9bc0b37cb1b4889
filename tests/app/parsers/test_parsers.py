"""Tool calls and thinking as models really write them, well or badly, cut into pieces of every size."""

import functools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.parsers.deltas import ArgumentsDelta, CallUnfinished
from app.parsers.tools import PARSERS
from tests.support.chats import QUESTION, Chats, Cut, read, read_at_every_size
from tests.support.templates import template

TRICKY = {"text": 'a } and a " and </tool_call>', "more": [{"x": "\\"}], "雪": None}
FIRST, SECOND = json.dumps({"name": "note", "arguments": TRICKY}), '{"arguments": {"n": 1}, "name": "add"}'
CALLS = [("note", TRICKY), ("add", {"n": 1})]
LLAMA = "; ".join(text.replace('"arguments"', '"parameters"') for text in (FIRST, SECOND))
OPEN_STRING = '{"name": "note", "arguments": {"a": "b\nc'
XML, XML_END = "<tool_call>\n<function=add>\n<parameter=n>\n", "</parameter>\n</function>\n</tool_call>"
TOOLS = [{"function": {"name": name}} for name in ("note", "add")]
PLAIN = "{% for m in messages %}{{ m.content }}{% endfor %}"


@functools.cache
def chat(format, **fields):
    return Chats(PLAIN, tool_call_parser=format).prepare(tools=TOOLS, **fields)


def typed(text, key, schema):
    """The value of a parameter that Qwen writes as this text."""
    prepared = Chats(PLAIN, tool_call_parser="qwen3_xml").prepare(
        tools=[{"function": {"name": "f", "parameters": schema}}]
    )
    ((_, arguments),) = read_at_every_size(prepared, prepared.parser_config.format.write("f", {key: text}))[2]
    return json.loads(arguments)[key]


def loaded(calls):
    return [(name, given if isinstance(given, Cut) else json.loads(given)) for name, given in calls]


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        ("hermes", f"<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>", "", CALLS),
        (
            "hermes",
            f"1 < 2. <tool_call>{FIRST}</tool_call><tool_call>{SECOND}</tool_call> Done.",
            "1 < 2.Done.",
            CALLS,
        ),
        ("hermes", f"<tool_call>\n{FIRST}\n", "", CALLS[:1]),
        ("hermes", '<tool_call>{"name": "add"}</tool_call>', "", [("add", {})]),
        ("hermes", "<tool_call>{oops}</tool_call> <tool_", None, []),
        ("hermes", f"Write {FIRST} in a <tool_call> tag.\n", None, []),
        ("llama3_json", LLAMA, "", CALLS),
        ("llama3_json", f"<|python_tag|>{LLAMA}\n", "", CALLS),
        ("llama3_json", ' {"name": "Ada", "parameters": {}} is JSON', None, []),
        ("llama3_json", f"Say {LLAMA}", None, []),
        (
            "hermes",
            f"<tool_call>\n{FIRST[:-1]}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>",
            "",
            CALLS,
        ),
        (
            "hermes",
            f"<tool_call>\n{FIRST[:-2]}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>",
            "",
            [("note", Cut(json.dumps(TRICKY, ensure_ascii=False).removesuffix("null}"))), CALLS[1]],
        ),
        ("hermes", f"<tool_call>{SECOND[:-1]}<tool_call>{FIRST}", "", CALLS[::-1]),
        (
            "hermes",
            f"<tool_call>{OPEN_STRING}\n</tool_call><tool_call>{SECOND}",
            "",
            [("note", Cut('{"a": "b\\nc')), CALLS[1]],
        ),
        (
            "hermes",
            f"<tool_call>{{oops</tool_call><tool_call>{SECOND}",
            "<tool_call>{oops</tool_call>",
            CALLS[1:],
        ),
        ("mistral", f'[TOOL_CALLS] [{FIRST[:-1]}, "id": "a1b2c3d4e"}}, {SECOND}]', "", CALLS),
        (
            "mistral",
            'So.[TOOL_CALLS]add[CALL_ID]a1b2c3d4e[ARGS]{"n": 1[TOOL_CALLS]add{"n": 1}',
            "So.",
            [("add", Cut('{"n": ')), CALLS[1]],
        ),
        ("phi4_mini_json", f"import functools\nfunctools[{FIRST}, {SECOND}]", "import functools", CALLS),
        (
            "qwen3_xml",
            f"{XML}1\n</function>\n</tool_call>\n{XML}1\n{XML_END}",
            "",
            [("add", Cut("{")), CALLS[1]],
        ),
        ("qwen3_xml", f"{XML}a </parameter> tag\n{XML_END}", "", [("add", {"n": "a </parameter> tag"})]),
        ("qwen3_xml", f"{XML}{{'a': [True, None]}}\n{XML_END}", "", [("add", {"n": {"a": [True, None]}})]),
        ("qwen3_xml", f"{XML}NaN\n{XML_END}", "", [("add", {"n": "NaN"})]),
        ("qwen3_xml", f"{XML}cut off", "", [("add", Cut('{"n": "cut off'))]),
        ("gemma4", "<|tool_call>call:add{n:<tool_call|>", "", [("add", Cut('{"n": '))]),
    ],
)
def test_calls_come_out_whole_and_nothing_else_is_dropped(format, text, content, calls):
    _, said, found = read_at_every_size(chat(format), text)
    assert said == (text if content is None else content)
    assert loaded(found) == calls


@pytest.mark.parametrize("format", sorted(PARSERS))
@pytest.mark.parametrize(
    ("schema", "before"),
    [
        ({"type": "string"}, None),
        ({"type": ["string", "null"]}, None),
        ({}, None),
        ({"type": "array"}, "first"),
    ],
)
def test_a_long_value_streams_as_it_is_written(format, schema, before):
    tools = [{"function": {"name": "note", "parameters": {"properties": {"text": schema}}}}]
    reader = Chats(PLAIN, tool_call_parser=format).prepare(tools=tools).new_parser()
    arguments = {"text": [before, "So, word@"] if before else "So, word@"}
    call, begun = reader.add(PARSERS[format][0].write("note", arguments).partition("@")[0], False)
    assert (call.name, begun.text) == ("note", json.dumps(arguments).partition("@")[0])
    for _ in range(1000):
        assert reader.add(" and more", False) == [ArgumentsDelta(" and more")]
    assert reader.add("", True) == [CallUnfinished()]


def test_one_call_can_be_the_limit():
    assert [name for name, _ in read(chat("llama3_json", parallel_tool_calls=False), LLAMA, 7)[2]] == ["note"]


@given(st.data(), st.sampled_from(sorted(PARSERS)))
def test_any_text_reads_the_same_however_it_is_cut(data, format):
    call = PARSERS[format][0].write("note", TRICKY)
    cut = st.integers(0, len(call))
    fragment = st.builds(lambda a, b: call[a:b], cut, cut) | cut.map(lambda end: call[:end])
    text = "".join(data.draw(st.lists(fragment | st.sampled_from([call, *'{}" \n;\\']), max_size=6))) + "."
    whole = read(chat(format), text, len(text))
    assert read(chat(format), text, 1) == read(chat(format), text, 5) == whole
    assert whole[2] or whole[1] == text or format == "openai"  # Harmony's headers are never text.


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "true", "true"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "null"]}, "null", None),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"type": "number"}, " 12 ", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "array"}, "1, 2", "1, 2"),
        ({"$ref": "#/properties/x"}, "[1]", [1]),
        ({"type": 7, "anyOf": "?", "enum": {}}, "[1]", [1]),
    ],
)
def test_the_schema_gives_a_tagged_value_its_type(schema, text, value):
    assert typed(text, "x", {"properties": {"x": schema}}) == value


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        (
            "assistant\n",
            "<think>\n1 < 2\n\nso </t\n</think>\n\nYes <think>",
            ("1 < 2\n\nso </t", "Yes <think>"),
        ),
        ("assistant\n<think>\n", "Hm.</think>Yes.", ("Hm.", "Yes.")),
        ("assistant\n<think>\n", "Cut short </thi", ("Cut short </thi", "")),
        ("assistant\n", " <thin air", ("", " <thin air")),
        ("<think>\n\n</think>\n\n", "<think>is a tag", ("", "<think>is a tag")),
    ],
)
def test_thinking_is_parted_from_the_answer_at_every_chunk_size(prompt, text, expected):
    prepared = Chats(PLAIN, reasoning_parser="qwen3").prepare([{"role": "user", "content": prompt}])
    assert read_at_every_size(prepared, text) == (*expected, [])


@pytest.mark.parametrize("ending", ["", "\n</think>\n\n"])
def test_a_call_that_begins_before_the_thinking_ends_is_a_call(ending):
    text = f"<think>\nI will add.\n<tool_call>\n{SECOND}\n</tool_call>{ending}"
    prepared = Chats(template("qwen3")).prepare(tools=TOOLS)
    assert read_at_every_size(prepared, text) == ("I will add.", "", [("add", '{"n": 1}')])


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "glm4_7", "mistral_medium_3_5", "gemma4"])
def test_a_call_that_the_model_only_considers_stays_in_its_thinking(family):
    prepared = Chats(template(family)).prepare(tools=TOOLS, chat_template_kwargs={"enable_thinking": True})
    expected, made = prepared.parser_config, [("add", '{"n": 2}')]
    opening, closing = expected.thinking.opening * (expected.phase != "thinking"), expected.thinking.closing
    draft, call = (expected.format.write("add", {"n": n}) for n in (1, 2))
    rejected = f"Maybe {draft}\nNo, ask first.\nThat is safer."
    for thought in rejected, f"Maybe {draft}", f"Maybe {draft.partition('1')[0]}1":
        begun = opening + thought + closing
        assert read_at_every_size(prepared, f"{begun}Shall I?") == (thought, "Shall I?", [])
        assert read_at_every_size(prepared, begun + call) == (thought, "", made)
    assert read_at_every_size(prepared, opening + rejected + closing) == (rejected, "", [])
    # With no closing, the latest calls are made, unless a limit stopped a model that was thinking on.
    assert read_at_every_size(prepared, f"{opening}{rejected}\n{call}\n{call}") == (rejected, "", made * 2)
    assert read_at_every_size(prepared, f"{opening}{call} Done.") == (f"{call} Done.", "", made)
    assert read(prepared, opening + rejected, 3, cut_off=True) == (rejected, "", [])
    assert read(prepared, opening + draft + closing, 3, cut_off=True) == (draft, "", [])
    # The thinking streams on after a call in it.
    assert "".join(piece.text for piece in prepared.new_parser().add(opening + rejected, False)) == rejected


def test_a_draft_in_the_free_thinking_is_not_the_call_that_a_grammar_forces():
    draft = f"<tool_call>{FIRST}</tool_call>"
    prepared = Chats(template("qwen3")).prepare(tools=TOOLS, tool_choice="required")
    assert read(prepared, f"<think>{draft}</think><tool_call>{SECOND}", 3) == (
        draft,
        "",
        [("add", '{"n": 1}')],
    )


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "glm4moe"])
@pytest.mark.parametrize(
    ("begun", "expected"),
    [("<think>\nFirst I", ("\nadd.", "Two.")), ("<think>\nHm.\n</think>\n\nI", ("", "\nadd.</think>Two."))],
)
def test_a_continued_message_goes_on_where_it_was(family, begun, expected):
    messages = [*QUESTION, {"role": "assistant", "content": begun}]
    prepared = Chats(template(family)).prepare(messages, continue_final_message=True)
    assert read_at_every_size(prepared, "\nadd.</think>Two.") == (*expected, [])


def test_harmony_as_the_model_writes_it_has_a_preamble_and_the_function_after_the_channel():
    text = (
        "<|channel|>analysis<|message|>Add.<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>Adding.<|end|>"
        "<|start|>assistant<|channel|>commentary to=functions.add <|constrain|>json"
        '<|message|>{"n": 1}<|call|>'
    )
    chats = Chats(template("gptoss"), "special")
    tools = [
        {"function": {"name": "add", "description": "", "parameters": {"type": "object"}, "strict": True}}
    ]
    prepared = chats.prepare(tools=tools)
    assert read_at_every_size(prepared, text) == ("Add.", "Adding.", [("add", '{"n": 1}')])
    assert chats.allows(prepared, text)


def test_special_tokens_that_are_no_markup_stay_out_of_the_text_unless_they_are_asked_for():
    chats, text = Chats(template("qwen3"), "special"), "<think>a<s>b</think>c<s>d"
    assert read_at_every_size(chats.prepare(), text) == ("ab", "cd", [])
    assert read(chats.prepare(skip_special_tokens=False), text, 1) == ("a<s>b", "c<s>d", [])


@pytest.mark.parametrize(
    ("reference", "value"),
    [
        ("#/$defs/a%20b", "1"),
        ("#/$defs/list/anyOf/1", "1"),
        ("#/$defs/a~1b", "1"),
        ("#anchor", 1),
        ("#/no", 1),
    ],
)
def test_a_reference_is_followed_as_the_grammar_follows_it(reference, value):
    """One that leads nowhere allows any type."""
    text = {"type": "string"}
    parts = {"a b": text, "a/b": text, "list": {"anyOf": [{"type": "null"}, text]}}
    schema = {"type": "object", "properties": {"key": {"$ref": reference}}, "$defs": parts}
    assert typed("1", "key", schema) == value
