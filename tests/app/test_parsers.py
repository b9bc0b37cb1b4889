"""Tool calls and thinking, cut into pieces of every size."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.api.reasoning import Reasoning, phase_after
from app.api.tools import FORMATS, ToolCalls

TRICKY = {"text": 'a } and a " and </tool_call>', "more": [{"x": "\\"}], "雪": None}
FIRST, SECOND = json.dumps({"name": "note", "arguments": TRICKY}), '{"arguments": {"n": 1}, "name": "add"}'
CALLS = [("note", TRICKY), ("add", {"n": 1})]
LLAMA = "; ".join(text.replace('"arguments"', '"parameters"') for text in (FIRST, SECOND))


def pieces(text, size):
    return [(text[at : at + size], at + size >= len(text)) for at in range(0, len(text), size)]


def read_calls(format, text, size, most=None):
    parser, content, calls = ToolCalls(FORMATS[format], {"note", "add"}, most), "", {}
    for piece, last in pieces(text, size):
        said, deltas = parser.add(piece, last)
        content += said
        for delta in deltas:
            assert ("id" in delta) == (delta["index"] not in calls)
            calls.setdefault(delta["index"], [delta["function"].get("name"), ""])[1] += delta["function"][
                "arguments"
            ]
    return content, list(map(tuple, calls.values()))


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
    ],
)
def test_calls_come_out_whole_at_every_chunk_size(format, text, content, calls):
    for size in range(1, len(text) + 1):
        said, found = read_calls(format, text, size)
        assert said == (text if content is None else content)
        assert [(name, json.loads(arguments)) for name, arguments in found] == calls


def test_arguments_stream_before_the_call_ends_and_one_call_can_be_the_limit():
    assert read_calls("hermes", '<tool_call>{"name": "add", "arguments": {"n": 1', 1) == (
        "",
        [("add", '{"n": 1')],
    )
    assert [name for name, _ in read_calls("llama3_json", LLAMA, 7, most=1)[1]] == ["note"]


FRAGMENTS = ["<tool_call>", "</tool_call>", "<tool", FIRST, SECOND, "{", "}", '"', " ", "\n", ";", "a", "\\"]


@given(st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=8), st.sampled_from(sorted(FORMATS)))
def test_any_text_reads_the_same_however_it_is_cut(fragments, format):
    text = "".join(fragments)
    content, calls = read_calls(format, text, len(text))
    assert read_calls(format, text, 1) == read_calls(format, text, 5) == (content, calls)
    assert calls or content == text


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
    for size in range(1, len(text) + 1):
        parser = Reasoning(phase_after(prompt))
        parts = [parser.add(*piece) for piece in pieces(text, size)]
        assert tuple(map("".join, zip(*parts, strict=True))) == expected
