"""Detects whether a prompt file is JSON, a table or plain lines, and reads it."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from app.files import records, tables
from app.files.prompt import Prompt, PromptError
from app.files.text import read_text

_BLANK = re.compile(r"[\s\ufeff]*")  # Concatenated files keep their byte order marks.
_RECORD_START = re.compile(
    r'[\s\[]*\{\s*"(prompt|text|turns|messages|conversations?|role|custom_id|question_id|category|id)"\s*:'
)


def read_prompts(path: Path) -> list[Prompt]:
    text, suffix = re.sub("\r\n?", "\n", read_text(path)), path.suffix.lower()
    lines = [(n, line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        prompts = []
    elif suffix in (".jsonl", ".json", ".ndjson") or _is_json(text, lines[0][1]):
        prompts = [each for record, where in _records(text, path) for each in records.read(record, where)]
    elif suffix in (".csv", ".tsv") or tables.is_table(text):
        prompts = tables.read(text, path)
    else:
        prompts = [Prompt("text", line, origin=f"{path}, line {n}") for n, line in lines]
    if not prompts:
        raise PromptError(f"{path} has no prompts.")
    return prompts


def _is_json(text: str, first_line: str) -> bool:
    """Damaged JSON counts too, so that it is refused instead of being sent as one prompt per line."""
    if _RECORD_START.match(text) and not _words_follow_a_value(first_line):
        return True
    return isinstance(_parsed(first_line), dict) or isinstance(_parsed(text), list | dict)


def _words_follow_a_value(line: str) -> bool:
    """Whether text follows the line's first JSON value, as in a plain prompt that asks about some JSON."""
    try:
        return bool(re.match(r"[^{]*\w", line[json.JSONDecoder().raw_decode(line)[1] :]))
    except (ValueError, RecursionError):
        return False


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _records(text: str, path: Path) -> Iterator[tuple[Any, str]]:
    values = list(_values(text, path))
    if len(values) == 1 and isinstance(whole := values[0][0], list) and not records.is_conversation(whole):
        return ((record, f"{path}, entry {n}") for n, record in enumerate(whole, 1))
    return iter(values)


def _values(text: str, path: Path) -> Iterator[tuple[Any, str]]:
    """Yields consecutive JSON values with their places. A value may span lines, as jq prints it."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while (blank := _BLANK.match(text, end)) and blank.end() < len(text):
        line, start = line + text.count("\n", start, blank.end()), blank.end()
        where = f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise PromptError(f"{where}: this is not a JSON object. {cause}.") from None
        except (ValueError, RecursionError):
            raise PromptError(f"{where}: this JSON is nested too deeply, or has too long a number.") from None
        yield value, where
