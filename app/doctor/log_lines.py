"""Reads the acceptance lines of Outrider, vLLM and LMDeploy from a log of any size."""

import codecs
import contextlib
import gzip
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

_LONGEST_LINE = 1 << 16
_COLOUR = re.compile(r"(?:\x1b|\\u001[bB]|\\x1[bB]|\\033|#033|\^\[)\[[0-9;?]*[A-Za-z]")
_NUMBER = r"\d{1,15}(?:\.\d{1,20})?"
_UNCOUNTED_DRAFTS = 100  # the weight of a line that has lost its counts


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    drafts: float
    drafted: float
    accepted: float
    length: float  # tokens per round
    rates: tuple[float, ...]  # by position
    fixed_depth: bool = True
    speedup: float | None = None
    cumulative: bool = False  # whether it counts from the server's start
    counted: bool = True


def read_lines(stream: IO[bytes]) -> Iterator[Line | None]:
    """None for a line of the right kind that counts no draft, or is cut short."""
    text, number = _as_text(stream), 1
    while line := text.readline(_LONGEST_LINE):
        if "Spec" in line:
            plain = _COLOUR.sub("", _unwrap(line))
            for marker, parse in _FORMATS.items():
                if marker in plain:
                    yield parse(number, plain.partition(marker)[2])
        number += line.endswith("\n")


def _as_text(stream: Any) -> io.TextIOWrapper:
    stream = stream if hasattr(stream, "peek") else io.BufferedReader(stream)
    if stream.peek(2)[:2] == b"\x1f\x8b":
        stream = gzip.GzipFile(fileobj=stream)
    start, encoding = stream.peek(256)[:256], "utf-8-sig"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif abs(lean := start[1::2].count(0) - start[::2].count(0)) > len(start) / 4:
        encoding = "utf-16-le" if lean > 0 else "utf-16-be"
    return io.TextIOWrapper(stream, encoding, errors="replace")


def _unwrap(line: str) -> str:
    """Docker and log shippers keep a line inside a JSON object."""
    with contextlib.suppress(ValueError, RecursionError, AttributeError):
        return next((v for v in json.loads(line).values() if isinstance(v, str) and "Spec" in v), line)
    return line


def _field(text: str, name: str) -> float | None:
    found = re.search(rf"{name}\s*[:=]\s*({_NUMBER})", text)
    return float(found[1]) if found else None


def _rates(text: str, name: str) -> tuple[float, ...]:
    found = re.search(rf"{name}\s*[:=]\s*\[?((?:{_NUMBER}[,\s]*)+)", text)
    return tuple(min(1.0, float(rate)) for rate in re.findall(_NUMBER, found[1])) if found else ()


def _current(number: int, text: str) -> Line | None:
    accepted, drafted = _field(text, "Accepted"), _field(text, "Drafted")
    rates = _rates(text, "Per-position acceptance rate")
    if (
        accepted is None
        or not drafted
        or not rates
        or abs(1 + sum(rates) - (_field(text, "Mean acceptance length") or 1 + sum(rates))) > 0.05
    ):
        return None
    drafts, efficiency = _field(text, "Drafts"), _field(text, "System efficiency")
    if drafts and efficiency:  # ours, whose depth may be the controller's
        depth = (accepted + drafts) / efficiency / drafts - 1
        fixed = depth >= 0.75 * len(rates) and drafted / drafts <= 1.02 * depth + 0.02
        return Line(
            number, drafts, drafted, accepted, 1 + accepted / drafts, rates, fixed, _field(text, "Speedup")
        )
    drafts = drafted / len(rates)
    if sum(rates) and abs(accepted / drafts - sum(rates)) > 0.001 * len(
        rates
    ):  # a lookup's drafts may be short
        drafts = max(1, round(accepted / sum(rates)))
    return Line(number, drafts, drafted, accepted, 1 + accepted / drafts, rates)


def _older(number: int, text: str) -> Line | None:
    """Its acceptance rate counts tokens after a rejection too. Only the efficiency gives the length."""
    rate, efficiency = _field(text, "Draft acceptance rate"), _field(text, "System efficiency")
    depth = int(_field(text, "Number of speculative tokens") or 0)
    if rate is None or not efficiency or not 0 < depth <= 256:
        return None
    counted = _field(text, "Number of draft tokens(?: tokens)?")
    drafted, length = counted or _UNCOUNTED_DRAFTS * depth, efficiency * (depth + 1)
    low, high = 0.0, 1.0
    for _ in range(40):  # the one rate at every position that gives this length
        middle = (low + high) / 2
        low, high = (middle, high) if sum(middle**n for n in range(depth + 1)) < length else (low, middle)
    rates = tuple(low**n for n in range(1, depth + 1))
    return Line(
        number,
        drafted / depth,
        drafted,
        rate * drafted,
        length,
        rates,
        cumulative=bool(counted),
        counted=bool(counted),
    )


def _lmdeploy(number: int, text: str) -> Line | None:
    drafts, drafted, accepted = (
        _field(text, f"num_{n}") for n in ("drafts", "draft_tokens", "accepted_tokens")
    )
    rates = _rates(text, "per_position_acceptance_rate")
    if not drafts or not drafted or accepted is None or not rates:
        return None
    return Line(number, drafts, drafted, accepted, 1 + accepted / drafts, rates)


_FORMATS = {
    "SpecDecoding metrics:": _current,
    "Speculative metrics:": _older,
    "SpeculativeDecodingStats(": _lmdeploy,
}
