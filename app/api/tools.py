"""Finds tool calls in an answer as it arrives. The result does not depend on how it is cut up."""

import json
import re
import uuid
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

_HEAD = re.compile(r'\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')


@dataclass(frozen=True, slots=True)
class ToolFormat:
    opening: str
    closing: str
    arguments: str  # the key that the model puts them under
    separator: str
    anywhere: bool  # else calls come only in place of text

    def write(self, name: str, arguments: Any) -> str:
        """A call as the model would write it."""
        body = json.dumps({"name": name, self.arguments: arguments}, ensure_ascii=False)
        return f"{self.opening}\n{body}\n{self.closing}" if self.anywhere else body


EXAMPLE_CALL = "NAME", {"ARGUMENT": "VALUE"}  # shown to a model whose template knows no tools
FORMATS = {
    "hermes": ToolFormat("<tool_call>", "</tool_call>", "arguments", "\n", True),
    "llama3_json": ToolFormat("<|python_tag|>", "", "parameters", "; ", False),
}


@dataclass(slots=True)
class _Object:
    """A JSON object that is being read."""

    text: str = ""
    depth: int = 0
    in_string: bool = False
    escaped: bool = False
    streaming: bool = False  # whether its name has been sent, and its arguments are being

    def add(self, character: str) -> None:
        self.text += character
        if self.in_string:
            self.in_string = self.escaped or character != '"'
            self.escaped = not self.escaped and character == "\\"
        else:
            self.in_string = character == '"'
            self.depth += (character in "{[") - (character in "}]")


class ToolCalls:
    def __init__(self, format: ToolFormat, names: Collection[str], most: int | None = None) -> None:
        self.count = 0
        self._format, self._names, self._most = format, names, most
        self._held = ""  # spaces and markers, which are text unless a call follows or came before
        self._object: _Object | None = None
        self._named = self._spoke = self._after_call = False
        self._text: list[str] = []
        self._calls: dict[int, dict[str, Any]] = {}

    def add(self, text: str, last: bool) -> tuple[str, list[dict[str, Any]]]:
        """The text that is no call, and OpenAI's deltas for the calls."""
        for character in text:
            if self._object or self._opens(character):
                self._read_object(character)
            else:
                self._read_text(character)
        if last and self._object and not self._named:
            self._say(self._held + self._object.text)
        elif last and not self._object and not self._after_call:
            self._say(self._held)
        result = (
            "".join(self._text),
            [call for index, call in self._calls.items() if index < (self._most or index + 1)],
        )
        self._text, self._calls = [], {}
        return result

    def _opens(self, character: str) -> bool:
        if character != "{":
            return False
        return (
            self._held.rstrip().endswith(self._format.opening) if self._format.anywhere else not self._spoke
        )

    def _read_text(self, character: str) -> None:
        self._held += character
        while self._held and not self._may_be_markup(self._held):
            if self._after_call and (ending := re.match(self._closing, self._held)):
                self._held = self._held[ending.end() :]
            self._say(self._held[:1])
            self._held = self._held[1:]

    @property
    def _closing(self) -> str:
        return rf"[\s;]*(?:{re.escape(self._format.closing)})?\s*"

    def _may_be_markup(self, held: str) -> bool:
        format = self._format
        if self._spoke and not format.anywhere:
            return False
        if self._after_call:
            if format.closing.startswith(held.lstrip()):
                return True
            held = re.sub(f"^{self._closing}", "", held)
        return format.opening.startswith(held.lstrip()) or held.strip() == format.opening

    def _read_object(self, character: str) -> None:
        reading = self._object = self._object or _Object()
        reading.add(character)
        if reading.streaming:
            self._send(character)
            reading.streaming = reading.depth > 1
        elif (
            not self._named
            and character == "{"
            and reading.depth == 2
            and (head := _HEAD.fullmatch(reading.text))
        ):
            reading.streaming = self._begin(_parse(head[1]), "{")
        if reading.depth > 0:
            return
        if not self._named and isinstance(call := _parse(reading.text), dict):
            arguments = call.get("arguments", call.get("parameters", {} if self._format.anywhere else None))
            if arguments is not None:
                self._begin(
                    call.get("name"),
                    arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False),
                )
        if not self._named:
            self._say(self._held + reading.text)
        self._object, self._held, self._after_call, self._named = None, "", self._named, False

    def _begin(self, name: Any, arguments: str) -> bool:
        # With no marker, only the name tells a call from an answer in JSON.
        self._named = isinstance(name, str) and (self._format.anywhere or name in self._names)
        if self._named:
            function = {"name": name, "arguments": arguments}
            call = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
            self._calls[self.count] = {"index": self.count} | call
            self.count += 1
        return self._named

    def _send(self, character: str) -> None:
        call = self._calls.setdefault(
            self.count - 1, {"index": self.count - 1, "function": {"arguments": ""}}
        )
        call["function"]["arguments"] += character

    def _say(self, text: str) -> None:
        self._text.append(text)
        self._spoke, self._after_call = self._spoke or bool(text), False


def _parse(text: str) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False).encode()  # half a surrogate pair could not be sent
    except (ValueError, RecursionError):
        return None
    return value
