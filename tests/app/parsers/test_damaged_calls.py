"""A slightly malformed call is mended, returned as text or left unfinished. It never becomes another."""

import collections
import functools
import json
import random

import pytest

from tests.support import damage
from tests.support.chats import Chats, Cut, read, read_at_every_size

PLAIN = "{% for m in messages %}{{ m.content }}{% endfor %}"
EACH_FORMAT = pytest.mark.parametrize("format", damage.FORMATS, ids=damage.FORMATS.values())


@functools.cache
def chat(parser):
    return Chats(PLAIN, tool_call_parser=parser).prepare(tools=damage.TOOLS)


def calls_in(parser, answer):
    _, text, calls = read_at_every_size(chat(parser), answer)
    assert text == ""
    return [(name, given if isinstance(given, Cut) else json.loads(given)) for name, given in calls]


def outcomes(format, seeds):
    prepared, counts = chat(damage.FORMATS[format]), collections.Counter()
    for seed in seeds:
        sample = damage.damaged(format, seed)
        _, text, calls = whole = read(prepared, sample.answer, len(sample.answer))
        assert read(prepared, sample.answer, functools.partial(random.Random(seed).randint, 1, 9)) == whole
        damage.check(sample, text, [(name, given, isinstance(given, Cut)) for name, given in calls])
        counts.update([type(given) for _, given in calls] or [None])
    return counts


@EACH_FORMAT
def test_a_damaged_call_is_the_same_call_or_text_or_unfinished(format):
    assert outcomes(format, range(240)).keys() == {str, Cut, None}


@pytest.mark.soak
@EACH_FORMAT
def test_many_more_damaged_calls(format):
    assert outcomes(format, range(240, 6000)).keys() == {str, Cut, None}


@EACH_FORMAT
def test_an_undamaged_call_is_read_exactly(format):
    for seed in range(30):
        calls = damage.random_calls(random.Random(seed), format)
        _, text, found = read(chat(damage.FORMATS[format]), damage.written(format, calls), 7)
        assert (text, found) == ("", [(name, json.dumps(given, ensure_ascii=False)) for name, given in calls])


@EACH_FORMAT
def test_a_call_cut_anywhere_after_its_name_is_a_call_and_its_value_is_not_closed(format):
    arguments = {"command": "rm -rf /tmp/x"}
    written, prepared = format.write("write", arguments), chat(damage.FORMATS[format])
    for end in range(written.index("{" if not format.openings else "write", 1) + 6, len(written)):
        _, text, ((name, given),) = read(prepared, written[:end], 4)
        assert (text, name) == ("", "write"), written[:end]
        assert isinstance(given, Cut) or (json.loads(given) == arguments and "/tmp/x" in written[:end])
    for ending in "", format.closing, f"\n{format.closing}", "".join(format.ends[:1]):
        ((_, given),) = read(prepared, written.partition("tmp")[0] + ending, 4)[2]
        assert isinstance(given, Cut)
        assert given.startswith('{"command": "rm -rf /')


@EACH_FORMAT
def test_a_call_that_a_value_quotes_is_not_made(format):
    prepared = chat(damage.FORMATS[format])
    quoted = format.write("run", {} if '<|"|>' in format.markup else {"path": "/"})
    arguments = {"command": f"For example:\n{quoted}\nThat is all.", "count": 1234, "path": "a.md"}
    written = format.write("write", arguments)
    assert read(prepared, written, 5)[2] == [("write", json.dumps(arguments, ensure_ascii=False))]
    for end in range(written.index("For"), len(written)):
        assert [name for name, _ in read(prepared, written[:end], 50)[2]] == ["write"]
    gone_bad = format.write("write", {"count": [1234], "globs": [1234]} | {"path": quoted})
    assert [name for name, _ in read(prepared, gone_bad.replace("1234", "12 34"), 5)[2]] == ["write"]


def qwen(*lines):
    return "\n".join(["<tool_call>", "<function=run>", *lines, "</function>", "</tool_call>"])


PATH, CLOSE = ["<parameter=path>", "src", "</parameter>"], "</parameter>"
XML = "<parameter>\n<name>a</name>\n</parameter>\n<b>1</parameter>\n</function>\n"


@pytest.mark.parametrize(
    ("answer", "arguments"),
    [
        (qwen("<parameter=command>", "TODO", *PATH), {"command": "TODO", "path": "src"}),
        (qwen("<parameter=command>TODO<parameter=path>src</parameter>"), {"command": "TODO", "path": "src"}),
        (qwen(*PATH).removeprefix("<tool_call>\n"), {"path": "src"}),
        (qwen(*PATH).removeprefix("<tool_call>\n").removesuffix("</tool_call>"), {"path": "src"}),
        (qwen(*PATH).replace("</function>\n", ""), {"path": "src"}),
        (qwen("<parameter=count>", "", CLOSE, *PATH), {"path": "src"}),
        (qwen(*PATH, "<parameter=globs></parameter>", "<parameter=dry_run> </parameter>"), {"path": "src"}),
        (qwen("<parameter=command>", CLOSE, "<parameter=note>", "", CLOSE), {"command": "", "note": ""}),
        (qwen("<parameter=globs>", "['a', \"it's\",]", CLOSE), {"globs": ["a", "it's"]}),
        (qwen(*PATH, *PATH), {"path": "src"}),
        (qwen("<parameter=command>", XML, CLOSE), {"command": XML}),
        (
            qwen("<parameter=command>", "Use <parameter=path> so.", CLOSE),
            {"command": "Use <parameter=path> so."},
        ),
        (qwen(*PATH, "<parameter=path>", "/", CLOSE), Cut('{"path": "src')),
        (qwen("<parameter=command>", "rm -rf /"), Cut('{"command": "rm -rf /')),
        (qwen("<parameter=globs>", "['a' 'b']", CLOSE), Cut('{"globs": ["a')),
        (
            qwen("<parameter=command>", "a", "<parameter=other>", "b", CLOSE),
            Cut('{"command": "a\\n<parameter=other>\\nb\\n</parameter>'),
        ),
    ],
)
def test_qwens_xml_as_it_is_really_written(answer, arguments):
    assert calls_in("qwen3_xml", answer) == [("run", arguments)]


def test_a_tag_that_prose_mentions_is_no_call():
    answer = "Write <function=run> first, in a <tool_call> tag."
    assert read_at_every_size(chat("qwen3_xml"), answer) == ("", answer, [])


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("globs:['*.py']", {"globs": ["*.py"]}),
        ('pattern:"a, b: c"', {"pattern": "a, b: c"}),
        ('note:"None left"', {"note": "None left"}),
        ('"note": None, path : <|"|>True, a:\\n<|"|>,', {"note": None, "path": "True, a:\\n"}),
        ('<|"|>a b<|"|>:{c:\'{d:1}\'},e:"\\d+\\."', {"a b": {"c": "{d:1}"}, "e": "\\d+\\."}),
        ("path:src", Cut('{"path": ')),
    ],
)
def test_gemmas_values_as_they_are_really_written(written, arguments):
    assert calls_in("gemma4", f"<|tool_call>call:run{{{written}}}<tool_call|>") == [("run", arguments)]


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("{'a': True, 'b': [None,], 'c': 'it\\'s'}}", {"a": True, "b": [None], "c": "it's"}),
        ('{"a": "b\nc\td", "e": "\\ud83d\\ude42\\/"}}', {"a": "b\nc\td", "e": "🙂/"}),
        ('{"a": "\\d+"}}}', {"a": "\\d+"}),
        ('{"a": 1}, "id": "x", "why": "So."}', {"a": 1}),
        ("{" + " " * 3000 + '"' + "k" * 3000 + '": 1}}', {"k" * 3000: 1}),
        ('{"a": "C:\\new\\dir"}}', Cut('{"a": "C:\\new')),
        ('{"a": "\\ud83d"}}', Cut('{"a": "')),
        ('{"a": NaN}}', Cut('{"a": ')),
        ('{"a": 12', Cut('{"a": ')),
        ('{"globs": ["a"', Cut('{"globs": ["a')),
        ('{"a": "echo "}} b"}}', Cut('{"a": "echo ')),
        ('{"a": "b"}, "dry_run": true}', Cut('{"a": "b')),
        ('{"env": {"a": "b", "dry_run": true}}', Cut('{"env": {"a": "b", "dry_run": ')),
    ],
    ids=range(13),
)
def test_json_is_mended_only_where_it_has_one_meaning(written, arguments):
    answer = f'<tool_call>\n{{"name": "run", "arguments": {written}\n</tool_call>'
    for size in 1, 7, len(answer):
        _, text, ((_, given),) = read(chat("hermes"), answer, size)
        assert (text, given if isinstance(given, Cut) else json.loads(given)) == ("", arguments)


@pytest.mark.parametrize(
    "written",
    [
        '{"name": "run", "path": "src"}',
        '{"name": "run", "args": {"path": "src"}}',
        '{"name": "run", "dry_run": true, "arguments": {}}',
        '{"name": "run", "description": "", "parameters": {"type": "object"}}',
        '{"name": "run"',
        '{"arguments": {"path": "src"}, "name": "run',
    ],
)
def test_an_object_whose_arguments_are_elsewhere_or_missing_is_text(written):
    answer = f"<tool_call>{written}</tool_call>"
    assert read_at_every_size(chat("hermes"), answer) == ("", answer, [])
