"""What a request demands of its answer, as a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from app.api import reasoning
from app.api.requests import Function, Structure
from app.api.tools import ToolFormat
from engine.errors import RequestError

MAX_GRAMMAR_BYTES = 256 << 10
# A model that may write any amount of space can do so until it runs out of tokens.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_INDENTED = {"whitespace_pattern": r"\x0A[\x20\x09]{0,32}|\x20"}

Rules = list[str]  # the first is `answer`


def structure_rules(structure: Structure) -> Rules:
    if structure.regex is not None:
        return [f"answer: /{regex_to_lark(structure.regex, '')}/"]
    if structure.choice is not None:
        return ["answer: " + " | ".join(map(_literal, structure.choice))]
    schema = {"type": "object"} if structure.json_schema is None else structure.json_schema
    # One line lets more be forced. But a model that is denied its line break writes `{}` if it may.
    return [f"answer: {_json(schema, _ONE_LINE if schema.get('required') else _INDENTED)}"]


def call_rules(
    functions: Sequence[Function], format: ToolFormat, several: bool, markers: Mapping[str, int]
) -> Rules:
    calls, rules = [], []
    for index, function in enumerate(functions):
        head = f'{{"name": {_literal(function.name)}, "{format.arguments}": '
        calls.append(f'{_literal(head)} arguments{index} "}}"')
        schema = {"type": "object"} | (function.parameters or {"additionalProperties": False})
        rules.append(f"arguments{index}: {_json(schema, _ONE_LINE)}")
    call = f"({' | '.join(calls)})"
    if format.anywhere:
        call = rf'{_marker(format.opening, markers)} "\n" {call} "\n" {_marker(format.closing, markers)}'
    return [f"answer: call {f'({_literal(format.separator)} call)*' * several}", f"call: {call}", *rules]


def either(first: Rules, second: Rules) -> Rules:
    """`second` must be a single rule."""
    return [f"{first[0]} | other", *first[1:], second[0].replace("answer", "other", 1)]


def grammar(rules: Rules, phase: reasoning.Phase, markers: Mapping[str, int]) -> str:
    """A model that thinks first may think freely. `markers` are the tokenizer's added tokens."""
    start = ["start: answer"]
    if phase != "answering":
        thinking = r'thought "\n"~0..2'
        if phase == "undecided":
            thinking = f"({_marker(reasoning.OPEN, markers)} {thinking})?"
        thought = r"thought[lazy]: /(?s:.*)<\/think>/"
        if reasoning.CLOSE in markers:
            thought = f"thought: /(?s:.*)/ {_marker(reasoning.CLOSE, markers)}"
        start = [f"start: {thinking} answer", thought]
    text = "\n".join([*start, *rules])
    if len(text.encode()) > MAX_GRAMMAR_BYTES:
        raise RequestError(f"The schema, pattern or choices are larger than {MAX_GRAMMAR_BYTES >> 10} KiB.")
    return text


def _json(schema: Mapping[str, Any], layout: Mapping[str, Any]) -> str:
    styled = {**schema, "x-guidance": {**layout, "coerce_one_of": True}}
    return "%json " + json.dumps(styled, ensure_ascii=False, separators=(",", ":"))


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _marker(text: str, markers: Mapping[str, int]) -> str:
    return f"<[{markers[text]}]>" if text in markers else _literal(text)
