"""The prompts of a benchmark: built in, or read from a file."""

import codecs
import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from app.bench.errors import BenchError

# Spec-Bench reports MT-bench's eight categories as one group.
_CONVERSATION = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}


@dataclass(frozen=True, slots=True)
class Prompt:
    category: str
    text: str

    @property
    def key(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()[:12]


_NOTICE = (
    "The town library will close for six weeks from the first of March while its roof is replaced. Books "
    "that fall due in that time can be returned at the post office, and no fines will be charged. The "
    "children's reading hour moves to the school hall on Saturdays. The council expects the work to cost "
    "less than planned, and will spend what is left on longer opening hours in the summer."
)
BUILT_IN = [
    Prompt("conversation", "Write a short note to a neighbour, asking them to water my plants next week."),
    Prompt("conversation", "I have an hour, some rice and two eggs. What should I cook, and how?"),
    Prompt("code", "Write a Python function that merges two sorted lists, with a docstring."),
    Prompt("code", "Write a SQL query that lists the five customers with the most orders, and explain it."),
    Prompt(
        "math_reasoning", "A tank holds 240 litres and loses 15 litres an hour. When is it a quarter full?"
    ),
    Prompt(
        "math_reasoning",
        "Pens cost 3 dollars and pads cost 5. What do 7 pens and 4 pads cost? Show the steps.",
    ),
    Prompt("qa", "Why does the sea have tides?"),
    Prompt("qa", "What is the difference between a virus and a bacterium?"),
    Prompt("summarization", f"Summarize this notice: {_NOTICE}"),
    Prompt("rag", f"{_NOTICE}\n\nGoing by this notice, what changes for people who use the library?"),
    Prompt(
        "translation",
        "Translate German to English: Der Zug fährt heute später ab, weil es in der Nacht geschneit hat.",
    ),
    Prompt(
        "translation",
        "Translate French to English: Nous avons visité le marché avant de rentrer à la maison pour dîner.",
    ),
]


def read(path: Path) -> list[Prompt]:
    text = decode(path)
    lines = [(n, line.strip()) for n, line in enumerate(re.split("\r\n|\r|\n", text), 1) if line.strip()]
    if not lines:
        raise BenchError(f"{path} has no prompts.")
    whole = _parse(text)
    if isinstance(whole, list | dict):
        records = whole if isinstance(whole, list) else [whole]
        return [_from_record(record, f"{path}, entry {n}") for n, record in enumerate(records, 1)]
    if path.suffix.lower() in (".jsonl", ".json", ".ndjson") or isinstance(_parse(lines[0][1]), dict):
        return [_from_record(_parse(line.lstrip("\ufeff")), f"{path}, line {n}") for n, line in lines]
    return [Prompt("text", line) for _, line in lines]


def select(prompts: Sequence[Prompt], count: int | None, skip: int = 0) -> list[Prompt]:
    """One from each category in turn, so that any number of them is a fair sample."""
    categories: dict[str, list[Prompt]] = {}
    for prompt in prompts:
        categories.setdefault(prompt.category, []).append(prompt)
    turns = zip_longest(*(own[skip:] for own in categories.values()))
    if not (chosen := [prompt for turn in turns for prompt in turn if prompt][:count]):
        raise BenchError(f"No prompt is left after skipping {skip} of each category.")
    return chosen


def decode(path: Path) -> str:
    raw = path.read_bytes()
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BenchError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    if "\0" in text:
        raise BenchError(f"{path} is not a text file. Save it as UTF-8.")
    return text


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _from_record(record: Any, where: str) -> Prompt:
    record = {"prompt": record} if isinstance(record, str) else record
    if not isinstance(record, dict):
        raise BenchError(f"{where}: this is not a JSON object.")
    text = record.get("turns") or record.get("prompt") or record.get("text")
    text = text[0] if isinstance(text, list) else text
    if not isinstance(text, str) or not text.strip():
        raise BenchError(f'{where}: expected a prompt in "turns", "prompt" or "text".')
    category = str(record.get("category") or "text").strip()
    grouped = "turns" in record and category in _CONVERSATION
    return Prompt("conversation" if grouped else category, text.encode(errors="replace").decode())
