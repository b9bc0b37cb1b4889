"""Reads the prompts in a CSV or TSV table with a header, as spreadsheets and data frames save it."""

import csv
import io
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from app.files import records
from app.files.prompt import Prompt, PromptError

_log = logging.getLogger(__name__)
_SEPARATORS = ",;\t|"
_ONE_COLUMN = "\0"  # No text has this separator, so a table of one column keeps its commas.
_PROMPT_COLUMNS = ("prompt", "prompts", "user_prompt", "messages", "conversations")
_FALLBACK_COLUMNS = ("text", "question", "instruction", "input", "query")
_NAME = re.compile(r"(?:[^\W\d]|#)[\w#:./()%-]*(?: [\w#()%/-]+){0,3}|")
_MOST_TITLE_ROWS = 10


@dataclass(frozen=True, slots=True)
class _Header:
    line: int
    separator: str
    names: list[str]
    titles: list[int]  # The numbers of the non-empty lines above the header.


def is_table(text: str) -> bool:
    """Detects a table by its content. Prose has a space after its commas, and a header has none."""
    header, first = _find_header(text), text.lstrip().partition("\n")[0]
    if not header or header.titles or header.separator == _ONE_COLUMN or re.search("[,;|] ", first):
        return False
    rows = list(islice(_rows(text, header.separator, None), 2))
    fits = len(rows) == 2 and len(rows[1][1]) >= len(header.names)
    return fits or not {*header.names}.isdisjoint(_PROMPT_COLUMNS)


def read(text: str, path: Path) -> list[Prompt]:
    if not (header := _find_header(text)):
        first = text.lstrip().partition("\n")[0][:80]
        raise PromptError(
            f'{path}, line 1: expected a header with a column named "prompt", and found {first!r}. Add one, '
            "or name the file .txt if each line is a prompt."
        )
    names = header.names
    column = _prompt_column(names, f"{path}, line {header.line}")
    for line in header.titles:
        _log.warning("%s, line %d is above the header, and is left out.", path, line)
    prompts = []
    for line, cells in _rows(text, header.separator, path):
        if line <= header.line or _names(cells) == names:  # Concatenated files repeat the header.
            continue
        where = f"{path}, line {line}"
        if len(cells) < len(names) or any(cells[len(names) :]):
            raise PromptError(
                f"{where}: this row has {len(cells)} cells, and the header has {len(names)}. Put double "
                f"quotes around a prompt that has a line break or {header.separator!r} in it."
            )
        prompts += _from_row(dict(zip(names, cells, strict=False)), column, where)
    return prompts


def _from_row(row: dict[str, str], column: str, where: str) -> list[Prompt]:
    if not (text := row[column]):
        raise PromptError(f'{where}: the column "{column}" is empty.')
    if column == "instruction" and row.get("input"):  # Alpaca's layout
        text += f"\n\n{row['input']}"
    try:
        chat = column in ("messages", "conversations")
        messages = json.loads(text) if chat else [{"role": "user", "content": text}]
    except (ValueError, RecursionError):
        raise PromptError(f'{where}: the column "{column}" is not JSON.') from None
    system = row.get("system") or row.get("system_prompt")
    return records.read({"messages": messages, "category": row.get("category"), "system": system}, where)


def _prompt_column(names: list[str], where: str) -> str:
    found = [name for name in names if name in _PROMPT_COLUMNS] or [
        name for name in names if name in _FALLBACK_COLUMNS
    ]
    if sorted(found) == ["input", "instruction"]:
        return "instruction"
    if len(found) > 1:
        raise PromptError(f'{where}: any of the columns {found} could be the prompt. Name only one "prompt".')
    return found[0]


def _find_header(text: str) -> _Header | None:
    """Finds the first row that names a prompt column, with at most a title and notes above it."""
    found = []
    for separator in _SEPARATORS + _ONE_COLUMN:
        titles: list[int] = []
        for line, cells in islice(_rows(text, separator, None), _MOST_TITLE_ROWS + 1):
            names = _names(cells)
            if {*names} & {*_PROMPT_COLUMNS, *_FALLBACK_COLUMNS} and all(map(_NAME.fullmatch, cells)):
                if len(cells) > 1 or separator == _ONE_COLUMN:
                    found.append(_Header(line, separator, names, titles))
                break
            if sum(map(bool, cells)) > 1 and not cells[0].startswith(("#", "sep=")):
                break
            titles.append(line)
    return min(found, key=lambda header: (header.line, -len(header.names)), default=None)


def _names(cells: list[str]) -> list[str]:
    names = [re.sub("[ -]", "_", cell.lower()) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _rows(text: str, separator: str, path: Path | None) -> Iterator[tuple[int, list[str]]]:
    """Yields each non-empty row with its line number. Bad quoting raises if `path` is given, else stops."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader, line = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True), 1
    try:
        for row in reader:
            if any(cells := [cell.lstrip("\ufeff").strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        if path:
            raise PromptError(
                f"{path}, line {line}: a quoted cell is not closed, or has text after its closing quote. "
                'Inside quotes, write " as "".'
            ) from None
