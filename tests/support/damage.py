"""Well-formed answers with calls, ways to damage them, and what a damaged one may be read as."""

import json
import random
import re
from typing import NamedTuple

from pydantic_core import from_json

from app.parsers.tools import PARSERS, ToolFormat

# Every format once, under the `tool_call_parser` that reads it.
FORMATS = {format: name for name, formats in reversed(PARSERS.items()) for format in formats}
FORMATS |= {formats[0]: name for name, formats in PARSERS.items()}

_TEXT = {"type": "string"}
_PROPERTIES = {
    "command": _TEXT,
    "count": {"type": "integer"},
    "dry_run": {"type": "boolean"},
    "env": {"type": "object"},
    "globs": {"type": "array", "items": _TEXT},
    "note": {"type": ["string", "null"]},
    "path": _TEXT,
}
# One name is the start of another.
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "",
            "parameters": {"type": "object", "properties": _PROPERTIES},
        },
    }
    for name in ("run", "run_all", "write")
]
_STRINGS = [
    "rm -rf /tmp/x",
    'echo "a, b: c"',
    "it's None",
    'if (a < b) {\n\treturn ["}"];\n}\n',
    "C:\\new\\雪",
    '{"path": "/"}',
    "12",
    "",
]
_TAG = re.compile(r"</?[^<>\s]+>|\[[A-Z_]+\]|```(?:json)?| to=|functions\.|call:")
_QUOTE = re.compile(r'<\|"\|>|"')


class Damaged(NamedTuple):
    calls: list[tuple[str, dict]]  # what the model meant
    answer: str
    kind: str


def random_calls(rng: random.Random, format: ToolFormat):
    def arguments():
        values = {
            "command": rng.choice(_STRINGS),
            "count": rng.choice([1234, -50]),
            "dry_run": rng.random() < 0.5,
            "env": {"deep": {"n": 1.25}, "home": rng.choice(_STRINGS)},
            "globs": rng.sample(_STRINGS, 2),
            "note": rng.choice([None, *_STRINGS]),
            "path": rng.choice(_STRINGS),
        }
        return {key: values[key] for key in sorted(rng.sample(list(values), rng.randrange(5)))}

    count = rng.choice([1, 2]) if format.between else 1
    return [(rng.choice(TOOLS)["function"]["name"], arguments()) for _ in range(count)]


def written(format: ToolFormat, calls):
    bodies = format.between.join(format.body(*call) for call in calls)
    return "".join([*format.openings[:1], format.lead, bodies, format.after])


def drop_tag(rng, format, calls):
    return _outside_strings(rng, format, calls, _TAG, [""])


def change_quote(rng, format, calls):
    return _outside_strings(rng, format, calls, _QUOTE, ["'", '"', "\u201d", ""])


def drop_bracket(rng, format, calls):
    return _outside_strings(rng, format, calls, r"[{}]|\[(?![A-Z])|(?<![A-Z])\]|,", [""])


def add_brace(rng, format, calls):
    return _outside_strings(rng, format, calls, r"\}", ["}}"])


def _outside_strings(rng, format, calls, pattern, replacements):
    """Changes only the format's own marks. A change within a string would be another well-formed call."""
    marks = {ord(mark): 0xE000 + ord(mark) for mark in '{}[],"'}

    def masked(value):
        if isinstance(value, dict):
            return {key: masked(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(masked, value))
        return value.translate(marks) if isinstance(value, str) else value

    text, mask = written(format, calls), written(format, [(name, masked(given)) for name, given in calls])
    # Where JSON escapes a quote, the mask is a character shorter.
    shifted, at = [], 0
    for character in mask:
        at += character == chr(marks[ord('"')]) and text[at] == "\\"
        shifted.append(at)
        at += 1
    if not (matches := list(re.finditer(pattern, mask))):
        return text
    match = rng.choice(matches)
    start = shifted[match.start()]
    return text[:start] + rng.choice(replacements) + text[start + len(match[0]) :]


def cut(rng, format, calls):
    text = written(format, calls)
    return text[: rng.randrange(1, len(text))]


def cut_by_marker(rng, format, calls):
    """The first call breaks off within its arguments, and its closing marker and any other call follow."""
    name, arguments = calls[0]
    body, text = format.body(name, arguments), written(format, calls)
    start = text.index(body)
    if not arguments:
        return text
    first, closing = body.index(next(iter(arguments))), body.rfind(format.closing) if format.closing else -1
    end = len(body) if closing < 0 else closing
    # Between two tagged arguments, the marker would end a well-formed call that has fewer of them.
    places = [at for at in range(first, end) if not re.search(r"</(parameter|arg_value)>\s*\Z", body[:at])]
    return text[: start + rng.choice(places)] + text[start + end :]


DAMAGES = [drop_tag, change_quote, drop_bracket, add_brace, cut, cut_by_marker]


def damaged(format: ToolFormat, seed: int) -> Damaged:
    rng = random.Random(seed)
    calls, damage = random_calls(rng, format), DAMAGES[seed % len(DAMAGES)]
    return Damaged(calls, damage(rng, format, calls), damage.__name__)


def check(sample: Damaged, text: str, found: list[tuple[str, str, bool]]) -> None:
    """`found` has each call's name and arguments, and whether it was marked as unfinished.

    In their order, the calls are some of those that were meant. Each is exactly that call, or is unfinished
    and has the start of a JSON object. An answer with no call comes back as text.
    """
    meant = iter(sample.calls)
    for name, arguments, unfinished in found:
        if unfinished:
            assert _is_unterminated(arguments), (sample, found)
            assert any(name == other for other, _ in meant), (sample, found)
        else:  # As JSON, because 1 equals True in Python.
            given = json.dumps([name, json.loads(arguments)])
            assert any(given == json.dumps(call) for call in meant), (sample, found)
    if (
        not found
        and not sample.answer.startswith((" to", "functions."))
        and "<|message|>" not in sample.answer
    ):
        assert text == sample.answer, (sample, text)


def _is_unterminated(arguments):
    try:
        json.loads(arguments)
    except ValueError:
        return not arguments or isinstance(from_json(arguments, allow_partial=True), dict)
    return False
