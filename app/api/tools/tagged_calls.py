"""Formats that put each argument between tags. Only the schema tells a number from a string there."""

import json
from dataclasses import dataclass
from typing import Any

from app.api.cursor import Cursor, Reading, markers_of
from app.api.lark import Lark, either, without
from app.api.tools import parameters
from app.api.tools.format import Calls, ToolFormat, send
from app.api.tools.parameters import Schema

_WORDS = {"boolean": (True, False), "null": (None,)}


@dataclass(frozen=True, kw_only=True)
class TaggedFormat(ToolFormat):
    head: str  # with NAME for the name
    before_key: str
    before_value: str
    after_value: str
    tail: str
    head_pattern: str  # with the name as its group
    key_pattern: str  # from one value's closing tag to the next value, with the key as its group
    tail_pattern: str

    def body(self, name: str, arguments: Any) -> str:
        written = [
            f"{self.before_key}{key}{self.before_value}{_text(value)}{self.after_value}"
            for key, value in (arguments if isinstance(arguments, dict) else {"arguments": arguments}).items()
        ]
        return "".join([self.head.replace("NAME", name), *written, self.tail])

    def rule(self, name: str, schema: Schema, lark: Lark) -> str:
        objects = [each for each in parameters.branches(schema, schema) if each["type"] == "object"]
        arguments = either(self._arguments(each, schema, lark) for each in objects)
        return f"{lark.text(self.head.replace('NAME', name))} {arguments} {lark.text(self.tail)}"

    def read(self, cursor: Cursor, calls: Calls) -> Reading[bool]:
        head = yield from cursor.take(self.head_pattern)
        if not head or (name := head[1].strip()) not in calls.parameters:
            return False
        arguments = {}
        while key := (yield from cursor.take(self.key_pattern)):
            if (text := (yield from self._read_value(cursor))) is None:
                return False
            arguments[key[1]] = parameters.typed(text, key[1], calls.parameters[name])
        return bool((yield from cursor.take(self.tail_pattern))) and send(calls, name, arguments)

    @property
    def _value_ends(self) -> tuple[str, str]:
        """A value's closing tag, and the start of another call, which shows that the tag is missing."""
        return self.after_value.strip(), self.tail + self.between

    def _read_value(self, cursor: Cursor) -> Reading[str | None]:
        parts, closing = list[str](), self._value_ends[0]
        while (yield from cursor.until(markers_of(*self._value_ends), parts.append)) == closing:
            if (yield from cursor.sees(f"{self.key_pattern}|{self.tail_pattern}")):
                return "".join(parts).removesuffix(self.after_value.partition(closing)[0])
            parts.append(closing)
        return None

    def _arguments(self, schema: Schema, root: Schema, lark: Lark) -> str:
        lark.unenforced(parameters.beyond(schema))
        members, others = parameters.members(schema), schema.get("additionalProperties")
        if not members and others is not False:
            key = lark.closed(r"/[^<>\n]+/", self.before_value)
            return f"({lark.text(self.before_key)} {key} {self._value(others, root, lark)})*"
        return " ".join(
            f"({lark.text(self.before_key + key + self.before_value)} {self._value(value, root, lark)})"
            + "?" * (not required)
            for key, value, required in members
        )

    def _value(self, schema: Any, root: Schema, lark: Lark) -> str:
        choices, free = [], without(self._value_ends)
        for branch in parameters.branches(schema, root):
            if values := [branch["const"]] if "const" in branch else _WORDS.get(branch["type"]):
                words = [word for value in values for word in _spellings(value)]
                choices += [lark.text(word + self.after_value) for word in words]
            elif branch["type"] == "string":
                lark.unenforced(parameters.beyond(branch))
                choices.append(
                    lark.closed(f"{parameters.string_terminal(branch)} & {free}", self.after_value)
                )
                if branch.keys().isdisjoint({"pattern", "minLength", "maxLength"}) and not lark.strict:
                    return choices[-1]  # which every other value is too
            else:
                value = lark.json(parameters.standing_alone(branch, root))
                choices.append(f"{value} {lark.text(self.after_value)}")
        return lark.rule(either(choices))


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _spellings(value: Any) -> list[str]:
    """Qwen3.5's template writes True and None."""
    return [_text(value), str(value)] if value is None or isinstance(value, bool) else [_text(value)]
