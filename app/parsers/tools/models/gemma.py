"""Gemma 4's tool calls: like JSON, but with bare, sorted keys, and unescaped strings in a quote token."""

import json
from dataclasses import dataclass
from typing import Any

from regex import escape

from app.grammar.lark_builder import LarkBuilder, either, without
from app.grammar.schema_rewriting import has_overlapping_one_of
from app.parsers.stream_cursor import Parsing, StreamCursor
from app.parsers.tools import parameter_schema
from app.parsers.tools.lenient_json import JsonDialect, parse_value
from app.parsers.tools.parameter_schema import Schema
from app.parsers.tools.tool_format import EXAMPLE_CALL, CallSink, ToolFormat

_OPENING, _CLOSING, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_BARE_KEY = r"""[^{}\[\],:<"'\s][^{}\[\],:<"\n]*"""
_DIALECT = JsonDialect(breaks=(_CLOSING + _OPENING,), raw_quote=_QUOTE, bare_key=_BARE_KEY)


@dataclass(frozen=True, kw_only=True)
class GemmaFormat(ToolFormat):
    def body(self, name: str, arguments: Any) -> str:
        written = _written(arguments if isinstance(arguments, dict) else {"arguments": arguments})
        return f"call:{name}{written}{_CLOSING}"

    def rule(self, name: str, schema: Schema, lark: LarkBuilder) -> str:
        lark.unenforced(["oneOf"] * has_overlapping_one_of(schema))
        return f"{lark.text(f'call:{name}')} {_Values(schema, lark).rule(schema)} {lark.text(_CLOSING)}"

    def parse(self, cursor: StreamCursor, calls: CallSink) -> Parsing[bool]:
        head = yield from cursor.take(r"call:([^{<\n]{1,256})")
        if not head or (name := head[1].strip()) not in calls.parameters:
            return False
        if not (yield from cursor.sees(r"\{")) or (yield from cursor.sees(escape(_written(EXAMPLE_CALL[1])))):
            return False
        calls.call(name)
        start = cursor.at
        end = yield from parse_value(cursor, calls.arguments, _DIALECT)
        is_whole = end and (yield from self.stops_here(cursor, start))
        yield from self.finish(cursor, calls, end if is_whole else None)
        return True


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return f"{_QUOTE}{value}{_QUOTE}" if isinstance(value, str) else json.dumps(value)


class _Values:
    """Builds the Lark rules for the values of one function's schema, in Gemma's syntax."""

    def __init__(self, root: Schema, lark: LarkBuilder) -> None:
        self._root, self._lark = root, lark
        self._names: dict[str, str] = {}

    def rule(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._names:  # The rule is named first, since a schema may refer to itself.
            name = self._names[key] = self._lark.name()
            body = either(map(self._branch, parameter_schema.branches(schema, self._root)))
            self._lark.rules.append(f"{name}: {body}")
        return self._names[key]

    def _branch(self, branch: Schema) -> str:
        lark, kind = self._lark, branch["type"]
        if kind == "null":
            return '"null" | "None"'
        if "const" in branch:
            return lark.text(_written(branch["const"]))
        if kind not in ("string", "array", "object"):
            return lark.json(parameter_schema.standing_alone(branch, self._root))
        lark.unenforced(parameter_schema.json_only_keywords(branch))
        if kind == "string":
            text = f"{parameter_schema.string_terminal(branch)} & {without([_QUOTE, *_DIALECT.breaks])}"
            return f"{lark.text(_QUOTE)} {lark.closed(text, _QUOTE)}"
        return f'"[" {self._items(branch)} "]"' if kind == "array" else f'"{{" {self._members(branch)} "}}"'

    def _items(self, branch: Schema) -> str:
        least, item = parameter_schema.part(branch, "minItems", int), self.rule(branch.get("items"))
        most = parameter_schema.part(branch, "maxItems", int) - 1 if "maxItems" in branch else ""
        more = "" if most == 0 else f'("," {item}){{{max(least - 1, 0)},{most}}}'
        return "" if most == -1 else f"({item} {more}){'?' * (not least)}"

    def _members(self, branch: Schema) -> str:
        lark, others = self._lark, branch.get("additionalProperties")
        members = sorted(parameter_schema.members(branch), key=lambda member: member[0].lower())
        if not members and others is not False:
            member = lark.rule(f"/{_BARE_KEY}:/ {self.rule(others)}")
            return f'({member} ("," {member})*)?'
        first = later = ""  # rules for the remaining members, without and with a member before them
        for key, schema, required in reversed(members):
            member = f"{lark.text(f'{key}:')} {self.rule(schema)}"
            first = lark.rule(either([f"{member} {later}", *[first] * (not required)]))
            later = lark.rule(f'("," {member}){"?" * (not required)} {later}')
        return first


GEMMA_4 = GemmaFormat(
    template_patterns=(escape(_OPENING),),
    openings=(_OPENING,),
    between=_OPENING,
    ends=("<|tool_response>",),
    closing=_CLOSING,
    closing_pattern=rf"\s*(?:{escape(_CLOSING)})?",
)
