"""Serialises JSON lazily in short slices, since one long `json.dumps` would stall every stream."""

import json
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

_SLICE_SECONDS = 0.005
_PLACEHOLDER = uuid.uuid4().hex  # the placeholder of a postponed value, which is replaced before it is sent


@dataclass(frozen=True, slots=True)
class LazyList:
    """A JSON list whose items are computed only as they are serialised, `at_once` at a time."""

    items: Iterable[Any]
    at_once: int = 32


class EncodedJson:
    """A value that is serialised once, on construction, however often it is sent."""

    def __init__(self, value: Any) -> None:
        self.text = json.dumps(value, separators=(",", ":"))


def json_pieces(value: Any, before: str = "", after: str = "", ascii_only: bool = False) -> Iterator[str]:
    """Yields the value's JSON between `before` and `after`, split at each `LazyList` or `EncodedJson`."""
    return _items([value], before, after, ascii_only)


def _items(values: list[Any], before: str, after: str, ascii_only: bool) -> Iterator[str]:
    postponed: list[LazyList | EncodedJson] = []

    def postpone(later: LazyList | EncodedJson) -> str:
        postponed.append(later)
        return _PLACEHOLDER

    text = json.dumps(values, default=postpone, ensure_ascii=ascii_only, separators=(",", ":"))
    *leading, last = f"{before}{text[1:-1]}{after}".split(f'"{_PLACEHOLDER}"')
    for lead, later in zip(leading, postponed, strict=True):
        if isinstance(later, EncodedJson):
            yield lead + later.text
            continue
        yield f"{lead}["
        items, comma = iter(later.items), ""
        while batch := list(islice(items, later.at_once)):
            yield from _items(batch, comma, "", ascii_only)
            comma = ","
        yield "]"
    yield last


def next_slice(pieces: Iterator[str]) -> tuple[str, bool]:
    """Joins the pieces that take a few milliseconds of CPU time to make, and says whether more may follow."""
    made, deadline = [], time.thread_time() + _SLICE_SECONDS
    for piece in pieces:
        made.append(piece)
        if time.thread_time() > deadline:
            return "".join(made), True
    return "".join(made), False
