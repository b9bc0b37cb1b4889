"""Formats whose arguments are JSON, and are passed on as they come."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from app.api.cursor import Cursor, Reading, markers_of
from app.api.lark import Lark, either
from app.api.tools.format import EXAMPLE_CALL, Calls, ToolFormat, send
from app.api.tools.parameters import Schema, parsed

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_NAME_FIRST = rf'\{{\s*"name"\s*:\s*({_STRING})\s*,\s*"(?:arguments|parameters)"\s*:\s*'
_OTHER_KEYS = rf'(?:\s*,\s*"\w+"\s*:\s*(?:{_STRING}|\w+))*\s*\}}?'
_EXAMPLE = r'\{{\s*"{}"\s*:\s*"{}"\s*\}}'.format(*next(iter(EXAMPLE_CALL[1].items())))
_CLOSER = {"{": "}", "[": "]"}


@dataclass(frozen=True, kw_only=True)
class JsonFormat(ToolFormat):
    heads: tuple[str, ...]  # before the arguments, with NAME for the name; the first is the usual one
    tail: str = ""
    head_pattern: str | None = None  # with the name as its group, where that is outside the JSON
    wrapped: bool = False  # whether a call may be one object with its name and arguments
    breaks: tuple[str, ...] = ()  # markers that end a call even if its JSON is still open

    def body(self, name: str, arguments: Any) -> str:
        return _named(self.heads[0], name) + json.dumps(arguments, ensure_ascii=False) + self.tail

    def rule(self, name: str, schema: Schema, lark: Lark) -> str:
        head = either(lark.text(_named(head, name)) for head in self.heads)
        return f"{head} {lark.json(schema)} {lark.text(self.tail)}"

    def read(self, cursor: Cursor, calls: Calls) -> Reading[bool]:
        if self.head_pattern and (head := (yield from cursor.take(self.head_pattern))):
            return (yield from self._stream(head[1].strip(), cursor, calls))
        if not self.wrapped:
            return False
        start = cursor.at
        if (head := (yield from cursor.take(_NAME_FIRST))) and (yield from cursor.sees(r"\{")):
            if called := (yield from self._stream(parsed(head[1]), cursor, calls)):
                yield from cursor.take(_OTHER_KEYS)
            return called
        cursor.at = start
        return (yield from self._read_whole(cursor, calls))

    def _stream(self, name: Any, cursor: Cursor, calls: Calls) -> Reading[bool]:
        if name not in calls.parameters or (yield from cursor.sees(_EXAMPLE)):
            return False
        if not (yield from cursor.sees(r"\{")):
            return False
        calls.call(name)
        yield from self._read_object(cursor, calls.arguments)
        return True

    def _read_whole(self, cursor: Cursor, calls: Calls) -> Reading[bool]:
        parts: list[str] = []
        if (yield from cursor.sees(r"\{")):
            yield from self._read_object(cursor, parts.append)
        if not isinstance(call := parsed("".join(parts)), dict):
            return False
        # With no marker, an object that has only a name is likelier an answer than a call.
        arguments = call.get("arguments", call.get("parameters", {} if self.openings else None))
        return send(calls, call.get("name"), parsed(arguments) if isinstance(arguments, str) else arguments)

    def _read_object(self, cursor: Cursor, emit: Callable[[str], None]) -> Reading[None]:
        """Closes what the model left open before a break, but not what was cut off."""
        breaks, closers = (*self.openings, *self.breaks), list[str]()
        while marker := (yield from cursor.until(markers_of(*'{}[]"', *breaks), emit)):
            if marker in breaks:
                cursor.at -= len(marker)
                emit("".join(reversed(closers)))
                return
            emit(marker)
            if marker == '"':
                yield from _read_string(cursor, emit, breaks)
            elif marker in _CLOSER:
                closers.append(_CLOSER[marker])
            elif closers.pop() and not closers:
                return


def _read_string(cursor: Cursor, emit: Callable[[str], None], breaks: tuple[str, ...]) -> Reading[None]:
    """Escapes raw line breaks. One before a break shows that the closing quote is missing."""
    markers = markers_of('"', '\\"', "\\\\", *"\n\r\t", *(f"\n{each}" for each in breaks))
    while marker := (yield from cursor.until(markers, emit)):
        if marker == '"' or marker[1:] in breaks:
            cursor.at -= len(marker) - 1
            emit('"')
            return
        emit(json.dumps(marker)[1:-1] if marker.isspace() else marker)


def _named(head: str, name: str) -> str:
    quoted = '"NAME"' in head
    return head.replace("NAME", json.dumps(name, ensure_ascii=False)[1:-1] if quoted else name)
