"""Converts the text between one argument's tags to JSON as it streams. Only the schema gives it a type."""

import json
from collections.abc import Sequence
from typing import Any

from app.parsers.stream_cursor import Parsing, StreamCursor, markers_of
from app.parsers.tools.lenient_json import INVALID, Emit, JsonDialect, escaped, parse_value, parsed
from app.parsers.tools.parameter_schema import TYPES, Schema

_ONE_WORD = r"\s*+[-+.\w]{0,400}+\s*+\Z"  # Such text may still be a number, a boolean or null.
_OPENERS = {"object": r"\s*\{", "array": r"\s*\["}


class TaggedValue:
    """Converts one argument. `key` is the JSON before the value, and `allowed` is its schema's branches."""

    def __init__(self, key: str, allowed: Sequence[Schema], emit: Emit) -> None:
        self.is_left_out = True  # It stays True until a part of the value has been emitted.
        self._key, self._allowed, self._sink = key, allowed, emit
        self._cursor, self._end = StreamCursor(), list[str]()
        self._parsing = self._parse()

    @property
    def text(self) -> str:
        return self._cursor.text

    def add(self, text: str) -> None:
        self._cursor.add(text, last=False)
        next(self._parsing, None)

    def close(self) -> str | None:
        """Called at the closing tag. Returns the end of the value's JSON, or None if it is malformed."""
        self._cursor.add("", last=True)
        next(self._parsing, None)
        return self._end[0] if self._end else None

    def _emit(self, text: str) -> None:
        self._sink(self._key + text if self.is_left_out else text)
        self.is_left_out = False

    def _parse(self) -> Parsing[None]:
        cursor, kinds = self._cursor, {branch["type"] for branch in self._allowed}
        takes_empty = any(each["type"] == "string" and not each.get("const") for each in self._allowed)
        if not takes_empty and (yield from cursor.sees(r"\s*\Z")):
            yield from cursor.skip_space()
            if cursor.at == len(cursor.text):
                self._end.append("")
                return
            cursor.at = 0
        openers = "|".join(opener for kind, opener in _OPENERS.items() if kind in kinds)
        nested = bool(openers) and (yield from cursor.sees(openers))
        if nested and "string" not in kinds:
            end = yield from parse_value(cursor, self._emit, JsonDialect())
            yield from cursor.skip_space()
            if end is not None and cursor.at == len(cursor.text):
                self._end.append(end)
        elif nested or (kinds != {"string"} and (yield from cursor.sees(_ONE_WORD))):
            yield from cursor.until(markers_of(), lambda _: None)
            self._emit("")
            self._end.append(json.dumps(_typed(cursor.text, self._allowed), ensure_ascii=False))
        else:
            self._emit('"')
            yield from cursor.until(markers_of(), lambda text: self._emit(escaped(text)))
            # A value that must be a list or an object, and ends like one, has lost its opening bracket.
            if "string" in kinds or not (openers and cursor.text.rstrip().endswith(("]", "}"))):
                self._end.append('"')


def _typed(text: str, allowed: Sequence[Schema]) -> Any:
    """The value that the text spells, if the schema allows that value's type. Otherwise it stays a string."""
    if any(branch.get("const") == text for branch in allowed):
        return text
    kinds = {branch["type"] for branch in allowed} - {"string"}
    kinds |= {"integer", "number"} if kinds & {"integer", "number"} else set()
    value = parsed(text)
    return value if value is not INVALID and TYPES[type(value)] in kinds else text
