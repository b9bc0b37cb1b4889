"""The tool call formats whose arguments are JSON, such as Hermes, Llama, Mistral and DeepSeek."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from regex import escape

from app.grammar.lark_builder import LarkBuilder, either
from app.parsers.stream_cursor import Parsing, StreamCursor
from app.parsers.tools.lenient_json import INVALID, JsonDialect, escaped, parse_value, parse_whole, parsed
from app.parsers.tools.parameter_schema import Schema, declared
from app.parsers.tools.tool_format import EXAMPLE_CALL, CallSink, ToolFormat

_KEY = r"""\s*(?:,\s*)?["'](\w+)["']\s*:\s*"""
_WRAPPED_HEAD = '{"name": "NAME", "arguments": '
_ARGUMENTS = ("arguments", "parameters")
_EXAMPLE = r'\{{\s*"{}"\s*:\s*"{}"\s*\}}'.format(*next(iter(EXAMPLE_CALL[1].items())))


@dataclass(frozen=True, kw_only=True)
class JsonFormat(ToolFormat):
    """A format with JSON arguments, which are streamed to the client as they are parsed."""

    heads: tuple[str, ...]  # the text before the arguments, with NAME for the name; the usual one first
    tail: str = ""
    head_pattern: str | None = None  # It captures the function's name, if that is outside the JSON.
    wrapped: bool = False  # True if a call may be one JSON object that holds the name and the arguments.

    def body(self, name: str, arguments: Any) -> str:
        return _named(self.heads[0], name) + json.dumps(arguments, ensure_ascii=False) + self.tail

    def rule(self, name: str, schema: Schema, lark: LarkBuilder) -> str:
        head = either(lark.text(_named(head, name)) for head in self.heads)
        return f"{head} {lark.json(schema)} {lark.text(self.tail)}"

    def parse(self, cursor: StreamCursor, calls: CallSink) -> Parsing[bool]:
        start = cursor.at
        if self.head_pattern and (head := (yield from cursor.take(self.head_pattern))):
            # A name at the very end of the text may be the prefix of another function's name.
            is_whole = head[0] != head[1] or not (yield from cursor.sees(r"\Z"))
            called = is_whole and (yield from self.parse_arguments(head[1].strip(), cursor, calls))
        else:
            called = self.wrapped and (yield from self._parse_wrapped(cursor, calls))
        return called or (yield from self._parse_cut_head(start, cursor, calls))

    def parse_arguments(
        self, name: Any, cursor: StreamCursor, calls: CallSink, wrapped: bool = False
    ) -> Parsing[bool]:
        """Streams the arguments that follow a function's name. It returns False if they make no call."""
        if not (isinstance(name, str) and name in calls.parameters):
            return False
        if not (yield from cursor.sees(r"\{|\Z")) or (yield from cursor.sees(_EXAMPLE)):
            return False
        calls.call(name)
        start = cursor.at
        end = yield from parse_value(cursor, calls.arguments, self._dialect)
        if end and wrapped and not (yield from self._wrapper_ends(cursor, calls.parameters[name], end)):
            end = None
        is_whole = end and (yield from self.stops_here(cursor, start))
        yield from self.finish(cursor, calls, end if is_whole else None)
        return True

    @property
    def _dialect(self) -> JsonDialect:
        breaks = [f"\n{self.closing}", f"\n```{self.closing}", self.closing + (self.between or "\n")]
        return JsonDialect(breaks=tuple(breaks) if self.closing else ())

    def _parse_wrapped(self, cursor: StreamCursor, calls: CallSink) -> Parsing[bool]:
        """Parses {"name": ..., "arguments": ...}. Arguments stream only as an object after the name."""
        if not (yield from cursor.take(r"\{")):
            return False
        start, members = cursor.at, dict[str, Any]()
        while key := (yield from cursor.take(_KEY)):
            if key[1] in _ARGUMENTS and "name" in members and (yield from cursor.sees(r"\{")):
                name = members.pop("name")
                return _is_call(name, members, calls) and (
                    yield from self.parse_arguments(name, cursor, calls, wrapped=True)
                )
            if key[1] in members or (value := (yield from parse_whole(cursor, self._dialect))) is INVALID:
                return False
            members[key[1]] = value
        closed, name = (yield from cursor.take(r"\s*\}")), members.pop("name", None)
        if given := next((each for each in _ARGUMENTS if each in members), None):
            arguments = members.pop(given)
            arguments = parsed(arguments) if isinstance(arguments, str) else arguments
        elif closed and self.openings and members.keys() <= {"id", "type"}:
            arguments = {}
        else:  # With no opening marker, an object with only a name is more likely an answer than a call.
            return False
        if not (_is_call(name, members, calls) and isinstance(arguments, dict)):
            return False
        if arguments == EXAMPLE_CALL[1] or not (yield from self.stops_here(cursor, start)):
            return False
        calls.call(name)
        calls.arguments(json.dumps(arguments, ensure_ascii=False))
        return True

    def _wrapper_ends(self, cursor: StreamCursor, schema: Schema, end: str) -> Parsing[bool]:
        """Parses the rest of the object around the arguments. False means that a brace may be misplaced."""
        keys = []
        while key := (yield from cursor.take(_KEY)):
            keys.append(key[1])
            if (yield from parse_whole(cursor, self._dialect)) is INVALID:
                return False
        closed = yield from cursor.take(r"\s*\}")
        if keys:
            return bool(closed) and _ignorable(keys, schema) and not (yield from cursor.sees(r"\s*\}"))
        # If the last argument is an object, the missing brace may be its own, and it swallowed the rest.
        return bool(closed) or not end.endswith("}}")

    def _parse_cut_head(self, start: int, cursor: StreamCursor, calls: CallSink) -> Parsing[bool]:
        """Reports an unfinished call if the text ends between a complete name and its arguments."""
        furthest, heads = cursor.at, [self.heads[0], *[_WRAPPED_HEAD] * self.wrapped]
        for written in heads if self.openings else ():
            cursor.at, (before, _, after) = start, written.lstrip().partition("NAME")
            stop = escape(after[0])
            head = yield from cursor.take(rf"{escape(before)}([^{stop}]{{1,256}}){stop}")
            if head and head[1] in calls.parameters and (yield from cursor.ends_within(escape(after[1:]))):
                cursor.at = len(cursor.text)
                calls.call(head[1])
                calls.unfinished()
                return True
        cursor.at = furthest
        return False


def _is_call(name: Any, others: Collection[str], calls: CallSink) -> bool:
    return isinstance(name, str) and name in calls.parameters and _ignorable(others, calls.parameters[name])


def _ignorable(keys: Collection[str], schema: Schema) -> bool:
    """Whether keys beside the name and the arguments can be left out without changing the call.

    A parameter there is an argument in the wrong place, and a description makes it a tool's definition.
    """
    others = set(keys) - {"id", "type"}
    return not others or others.isdisjoint({"name", "description", *_ARGUMENTS, *declared(schema)})


def _named(head: str, name: str) -> str:
    return head.replace("NAME", escaped(name) if '"NAME"' in head else name)
