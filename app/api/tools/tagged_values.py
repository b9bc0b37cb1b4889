"""Turns the text between an argument's tags into JSON as it arrives. Only the schema gives it a type."""

import json
from collections.abc import Sequence
from typing import Any

from app.api.cursor import Cursor, Reading, markers_of
from app.api.tools.parameters import TYPES, Schema
from app.api.tools.values import INVALID, Dialect, Emit, escaped, parsed, read_value

_ONE_WORD = r"\s*+[-+.\w]{0,400}+\s*+\Z"  # It may yet be a number, a boolean or null.
_OPENERS = {"object": r"\s*\{", "array": r"\s*\["}


class TaggedValue:
    """One argument. `key` is the JSON that comes before its value, and `allowed` its schema's branches."""

    def __init__(self, key: str, allowed: Sequence[Schema], emit: Emit) -> None:
        self.is_left_out = True  # This holds until some of it has been emitted.
        self._key, self._allowed, self._sink = key, allowed, emit
        self._cursor, self._end = Cursor(), list[str]()
        self._reading = self._read()

    @property
    def text(self) -> str:
        return self._cursor.text

    def add(self, text: str) -> None:
        self._cursor.add(text, last=False)
        next(self._reading, None)

    def close(self) -> str | None:
        """Its closing tag has come. Returns the end of its JSON, or None if the value is bad."""
        self._cursor.add("", last=True)
        next(self._reading, None)
        return self._end[0] if self._end else None

    def _emit(self, text: str) -> None:
        self._sink(self._key + text if self.is_left_out else text)
        self.is_left_out = False

    def _read(self) -> Reading[None]:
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
            end = yield from read_value(cursor, self._emit, Dialect())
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
            # What can only be a list or an object, and ends like one, has lost its opening bracket.
            if "string" in kinds or not (openers and cursor.text.rstrip().endswith(("]", "}"))):
                self._end.append('"')


def _typed(text: str, allowed: Sequence[Schema]) -> Any:
    """The value that the text stands for. It stays text unless it is of a type that is allowed."""
    if any(branch.get("const") == text for branch in allowed):
        return text
    kinds = {branch["type"] for branch in allowed} - {"string"}
    kinds |= {"integer", "number"} if kinds & {"integer", "number"} else set()
    value = parsed(text)
    return value if value is not INVALID and TYPES[type(value)] in kinds else text
