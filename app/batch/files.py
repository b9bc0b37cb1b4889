"""Reads the requests of an OpenAI batch file, and keeps the file of their results."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from app.files.text import decode, read_text
from engine.errors import ConfigError
from engine.host.folders import write_whole

_RESULT_START = b'{"id": '


@dataclass(frozen=True, slots=True)
class BatchRow:
    custom_id: str
    url: str
    body: dict[str, Any]


def read_rows(path: Path) -> list[BatchRow]:
    rows: dict[str, BatchRow] = {}
    for where, _, record in _records(read_text(path), path):
        custom_id, url, body = (record.get(key) for key in ("custom_id", "url", "body"))
        if not (isinstance(custom_id, str) and isinstance(url, str) and isinstance(body, dict)):
            raise ConfigError(f'{where} needs a string in "custom_id" and in "url", and an object in "body".')
        if custom_id in rows:
            raise ConfigError(f"{where} repeats the custom_id {custom_id!r}.")
        rows[custom_id] = BatchRow(custom_id, url, body)
    if not rows:
        raise ConfigError(f"{path} has no requests.")
    return list(rows.values())


class ResultFile:
    """Gets each result as soon as it is known, so that a run that is cut off loses only those under way."""

    def __init__(self, path: Path, rows: Sequence[BatchRow]) -> None:
        """Takes in the results that the file has. A file with anything else is refused, and left as it is."""
        self._path, self._rows = path.resolve(), rows
        self._lines: dict[str, str] = {}
        self.failures = 0
        raw, ids = path.read_bytes() if path.is_file() else b"", {row.custom_id for row in rows}
        for where, line, record in _records(decode(_without_cut_line(raw), str(path)), path):
            if not (
                "response" in record and isinstance(name := record.get("custom_id"), str) and name in ids
            ):
                raise ConfigError(f"{where} is no result of this batch. Name another output file.")
            self._note(name, line, record)
        self.rewrite()  # This also shows, before a model is loaded, that the file can be written.

    @property
    def pending(self) -> list[BatchRow]:
        return [row for row in self._rows if row.custom_id not in self._lines]

    def add(self, result: dict[str, Any]) -> None:
        line = json.dumps(result)
        with self._path.open("a", encoding="utf-8") as file:
            file.write(f"{line}\n")
        self._note(result["custom_id"], line, result)

    def rewrite(self) -> None:
        """Puts the results in the order of the requests."""
        if self._path.is_file() or not self._path.exists():  # A pipe or a device cannot be replaced.
            text = "".join(f"{line}\n" for row in self._rows if (line := self._lines.get(row.custom_id)))
            write_whole(self._path, lambda partial: partial.write_text(text, encoding="utf-8"))

    def _note(self, custom_id: str, line: str, result: dict[str, Any]) -> None:
        self._lines[custom_id] = line
        self.failures += bool(result.get("error"))


def _without_cut_line(raw: bytes) -> bytes:
    """A run that was killed may have written only the start of its last result."""
    whole, _, last = raw.rpartition(b"\n")
    if not last or last[: len(_RESULT_START)] != _RESULT_START[: len(last)]:
        return raw
    try:
        json.loads(last)
    except ValueError:
        return whole
    return raw


def _records(text: str, path: Path) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yields the place, the text and the object of each line that is not blank."""
    for number, line in enumerate(map(str.strip, re.split(r"\r\n?|\n", text)), 1):
        if not line:
            continue
        where = f"Line {number} of {path}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{where} is not JSON: {error}") from None
        if not isinstance(record, dict):
            raise ConfigError(f"{where} is not a JSON object.")
        yield where, line, record
