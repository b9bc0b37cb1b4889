"""A lenient streaming parser for JSON and its near relatives, which emits valid JSON.

It repairs only slips that have a single meaning, such as single quotes or Python's True. It never closes
anything that the model left open.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from regex import escape

from app.parsers.stream_cursor import Parsing, StreamCursor, markers_of

Emit = Callable[[str], None]

INVALID = object()

_DEEPEST = 128  # Clients' parsers refuse much deeper JSON, and so does this server in a later request.
_CLOSERS = {"{": "}", "[": "]"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPE = r"u[dD][89abAB][0-9a-fA-F]{2}\\u[0-9a-fA-F]{4}|u[0-9a-fA-F]{4}|(?s:.)"
_PYTHON_ESCAPES = "'01234567NUauvx\n"  # After a backslash, these may or may not stand for themselves.


@dataclass(frozen=True, slots=True)
class JsonDialect:
    """How a format's values differ from JSON's."""

    breaks: tuple[str, ...] = ()  # Inside a string, these show that its closing quote is missing.
    raw_quote: str = ""  # This marker quotes a string that has no escapes.
    bare_key: str = ""  # This is the pattern of a key with no quotes.


def parse_value(cursor: StreamCursor, emit: Emit, dialect: JsonDialect) -> Parsing[str | None]:
    """Emits a value as JSON, but for its end, which the caller emits once it trusts the value.

    It returns that end, or None for a malformed value. Numbers and closing quotes and brackets are held back
    until a comma confirms them.
    """
    closers: list[str] = []
    while True:
        yield from cursor.skip_space()
        if opener := (yield from cursor.take(r"[{\[]")):
            emit(opener[0])
            closers.append(_CLOSERS[opener[0]])
            held, comma = "", ""
        elif scalar := (yield from _parse_scalar(cursor, emit, dialect)):
            held, comma = scalar, ", "
        else:
            return None
        while closers:
            yield from cursor.skip_space()
            parted = not comma or (yield from cursor.take(","))
            yield from cursor.skip_space()
            if not (yield from cursor.take(escape(closers[-1]))):
                break
            held, comma = held + closers.pop(), ", "
        if not closers:
            return held
        if not parted or len(closers) > _DEEPEST:
            return None
        emit(held + comma)
        if closers[-1] == "}" and not (yield from _parse_key(cursor, emit, dialect)):
            return None


def parse_whole(cursor: StreamCursor, dialect: JsonDialect) -> Parsing[Any]:
    """Parses a value without streaming it, and returns the Python object or INVALID."""
    parts: list[str] = []
    end = yield from parse_value(cursor, parts.append, dialect)
    return INVALID if end is None else _loaded("".join(parts) + end)


def parsed(text: str) -> Any:
    """Parses a complete text as one value, and returns the Python object or INVALID."""
    cursor = StreamCursor()
    cursor.add(text.strip(), last=True)
    try:
        next(parse_whole(cursor, JsonDialect()))
    except StopIteration as stop:
        if cursor.at == len(cursor.text):
            return stop.value
    return INVALID


def escaped(text: str) -> str:
    """The text as it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _loaded(text: str) -> Any:
    """`json.loads`, but INVALID for bad JSON and for what cannot be sent, such as NaN or a lone surrogate."""
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        return INVALID
    return value


def _parse_key(cursor: StreamCursor, emit: Emit, dialect: JsonDialect) -> Parsing[bool]:
    if dialect.bare_key and (key := (yield from cursor.take(f"({dialect.bare_key}):"))):
        emit(f'"{escaped(key[1].strip())}": ')
        return True
    if (yield from _parse_string(cursor, emit, dialect)) and (yield from cursor.take(r"\s*:")):
        emit('": ')
        return True
    return False


def _parse_scalar(cursor: StreamCursor, emit: Emit, dialect: JsonDialect) -> Parsing[str | None]:
    """Returns what is still to be emitted: a whole number or word, or a string's closing quote."""
    if match := (yield from cursor.take(r"[-+.\w]+")):
        word = _PYTHON_WORDS.get(match[0], match[0])
        return None if _loaded(word) is INVALID else word
    return '"' if (yield from _parse_string(cursor, emit, dialect)) else None


def _parse_string(cursor: StreamCursor, emit: Emit, dialect: JsonDialect) -> Parsing[bool]:
    """Emits all of a string but its closing quote."""
    raw_quotes = [dialect.raw_quote] if dialect.raw_quote else []
    if not (opening := (yield from cursor.take("|".join([*map(escape, raw_quotes), "[\"']"])))):
        return False
    emit('"')
    quote = opening[0]
    markers = markers_of(quote, *raw_quotes, *dialect.breaks, *([] if quote in raw_quotes else ["\\"]))
    kept = decoded = False
    while (marker := (yield from cursor.until(markers, lambda text: emit(escaped(text))))) == "\\":
        if not (code := (yield from cursor.take(_ESCAPE))):
            return False
        if code[0] == quote:
            character = quote
        elif (character := _loaded(f'"\\{code[0]}"')) is not INVALID:
            decoded = True
        elif code[0][0] in _PYTHON_ESCAPES:
            return False
        else:  # The backslash stands for itself, as in the regular expression \d.
            character, kept = f"\\{code[0]}", True
        if kept and decoded:  # In C:\new\dir, the \d shows that the \n may be no line break.
            return False
        emit(escaped(character))
    if marker in dialect.breaks:
        cursor.at -= len(marker)
    return marker == quote
