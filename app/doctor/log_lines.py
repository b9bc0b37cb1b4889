"""Reads the acceptance lines of Outrider, vLLM, SGLang, llama.cpp and LMDeploy from a log of any size."""

import contextlib
import gzip
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, Any

from app.files.text import text_stream

_GZIP = b"\x1f\x8b"
_LONGEST_LINE = 1 << 16
_COLOUR = re.compile(r"(?:\x1b|\\u001[bB]|\\x1[bB]|\\033|#033|\^\[)\[[0-9;?]*[A-Za-z]")
_NUMBER = r"\d{1,15}(?:\.\d{1,20})?"
_UNCOUNTED_DRAFTS = 100  # The number of drafts assumed for a line that gives no counts.
_SGLANG_INTERVAL = 40  # SGLang's default number of decode passes between two log lines.
_SGLANG_SIZE = "speculative_num_draft_tokens"  # In the start-up line: a round's draft tokens, plus one.
_LLAMA_POSITIONS = "(?:acc per pos|acceptance rate per position)"
_WANTED = re.compile(f"Spec|accept len:|draft acceptance|acc per pos|{_SGLANG_SIZE}")
SGLANG, LLAMA_CPP = "SGLang", "llama.cpp"


@dataclass(frozen=True, slots=True)
class MetricsLine:
    """One log line's acceptance metrics. A missing count is 0, and missing `rates` are empty."""

    number: int
    drafts: float
    drafted: float
    accepted: float
    length: float  # tokens per round
    rates: tuple[float, ...]  # by position
    fixed_depth: bool = True
    speedup: float | None = None
    cumulative: bool = False  # Whether the counts run from the server's start.
    counted: bool = True
    rate: float | None = None  # The acceptance rate, if the line states it without token counts.
    engine: str = ""  # Set only for engines whose flags the advice must name.


def read_lines(stream: IO[bytes]) -> Iterator[MetricsLine | None]:
    """Yields each metrics line, or None for one that counts no drafts or is truncated."""
    held: MetricsLine | None = None  # llama.cpp may give its positions on the next line
    size = 0.0
    for number, text in _wanted_lines(stream):
        size = _field(text, f"{_SGLANG_SIZE}'?") or size
        if held and "acc per pos" in text:
            held = _with_positions(held, text)
        elif marker := next((marker for marker in _FORMATS if marker in text), None):
            if held:
                yield held
            if (held := _FORMATS[marker](number, text.partition(marker)[2])) is None:
                yield None
        elif "accept len:" in text:
            yield _sglang(number, text, size)
    if held:
        yield held


def _wanted_lines(stream: Any) -> Iterator[tuple[int, str]]:
    stream = stream if hasattr(stream, "peek") else io.BufferedReader(stream)
    text, number = text_stream(gzip.GzipFile(fileobj=stream) if stream.peek(2)[:2] == _GZIP else stream), 1
    while line := text.readline(_LONGEST_LINE):
        line = line.replace("\0", "")  # Log rotation leaves NULs, as does UTF-16 without a BOM.
        if _WANTED.search(line):
            yield number, _COLOUR.sub("", _unwrap(line.lstrip("\ufeff")))
        number += line.endswith("\n")


def _unwrap(line: str) -> str:
    """Docker and log shippers keep a line inside a JSON object."""
    with contextlib.suppress(ValueError, RecursionError, AttributeError):
        return next((v for v in json.loads(line).values() if isinstance(v, str) and _WANTED.search(v)), line)
    return line


def _field(text: str, name: str) -> float | None:
    found = re.search(rf"{name}\s*[:=]\s*({_NUMBER})", text)
    return float(found[1]) if found else None


def _rates(text: str, name: str) -> tuple[float, ...]:
    found = re.search(rf"{name}\s*[:=]\s*[\[(]?((?:{_NUMBER}[,\s]*)+)", text)
    return tuple(min(1.0, float(rate)) for rate in re.findall(_NUMBER, found[1])) if found else ()


def _vllm(number: int, text: str) -> MetricsLine | None:
    accepted, drafted = _field(text, "Accepted"), _field(text, "Drafted")
    rates = _rates(text, "Per-position acceptance rate")
    length = _field(text, "Mean acceptance length")
    if not rates:
        return _without_positions(number, text, length)
    # Some releases leave the bonus token out of the length. Any other difference means a cut line.
    whole = not length or any(abs(bonus + sum(rates) - length) <= 0.05 for bonus in (0, 1))
    if accepted is None or not drafted or accepted > drafted or not whole:
        return None
    drafts, efficiency = _field(text, "Drafts"), _field(text, "System efficiency")
    if drafts and efficiency:  # This is Outrider's line, whose depth may vary with the controller.
        depth = (accepted + drafts) / efficiency / drafts - 1
        fixed = depth >= 0.75 * len(rates) and drafted / drafts <= 1.02 * depth + 0.02
        return MetricsLine(
            number, drafts, drafted, accepted, 1 + accepted / drafts, rates, fixed, _field(text, "Speedup")
        )
    drafts = drafted / len(rates)
    # A lookup's drafts may be shorter than the depth, and then the rates tell the number of drafts.
    if sum(rates) and abs(accepted / drafts - sum(rates)) > 0.001 * len(rates):
        drafts = max(1, round(accepted / sum(rates)))
    return MetricsLine(number, drafts, drafted, accepted, 1 + accepted / drafts, rates)


def _without_positions(number: int, text: str, length: float | None) -> MetricsLine | None:
    accepted, drafted = _field(text, "Accepted"), re.search(rf"Drafted: ({_NUMBER}) tokens", text)
    if accepted is not None and drafted:
        return _from_counts(number, accepted, float(drafted[1]), length)
    if (percent := re.search(rf"Draft acceptance rate: ({_NUMBER})%", text)) and float(percent[1]) <= 100:
        drafts, length = (_UNCOUNTED_DRAFTS, length) if length and length >= 1 else (0, 0.0)
        return MetricsLine(number, drafts, 0, 0, length, (), counted=False, rate=float(percent[1]) / 100)
    return None


def _from_counts(number: int, accepted: float, drafted: float, length: float | None) -> MetricsLine | None:
    if not drafted or accepted > drafted:
        return None
    if length and length > 1 and accepted:
        return MetricsLine(number, max(1, round(accepted / (length - 1))), drafted, accepted, length, ())
    return MetricsLine(number, 0, drafted, accepted, 0.0, (), counted=False)


def _llama_cpp(number: int, text: str) -> MetricsLine | None:
    counts = re.search(rf"({_NUMBER}) accepted /\s*({_NUMBER}) generated", text)
    length = _field(text, "mean (?:len|acceptance length)")
    line = counts and _from_counts(number, float(counts[1]), float(counts[2]), length)
    return _with_positions(replace(line, engine=LLAMA_CPP), text) if line else None


def _with_positions(line: MetricsLine, text: str) -> MetricsLine:
    rates = _rates(text, _LLAMA_POSITIONS)
    return replace(line, rates=rates) if rates and abs(1 + sum(rates) - line.length) <= 0.05 else line


def _sglang(number: int, text: str, size: float) -> MetricsLine | None:
    """SGLang logs no draft count, but each running request took part in each pass since the last line."""
    length, rate = _field(text, "accept len"), _field(text, "accept rate")
    if not length or length < 1:
        return None
    drafts = _SGLANG_INTERVAL * (_field(text, "#running-req") or 1)
    drafted = drafts * (size - 1) if size >= length else 0
    accepted, rate = drafts * (length - 1), rate if rate is None else min(1.0, rate)
    return MetricsLine(number, drafts, drafted, accepted, length, (), counted=False, rate=rate, engine=SGLANG)


def _old_vllm(number: int, text: str) -> MetricsLine | None:
    """Old vLLM's acceptance rate counts tokens after a rejection, so the length comes from the efficiency."""
    rate, efficiency = _field(text, "Draft acceptance rate"), _field(text, "System efficiency")
    depth = int(_field(text, "Number of speculative tokens") or 0)
    if rate is None or not efficiency or not 0 < depth <= 256:
        return None
    stated = _field(text, "Number of draft tokens(?: tokens)?")
    drafted, length = stated or _UNCOUNTED_DRAFTS * depth, efficiency * (depth + 1)
    low, high = 0.0, 1.0
    for _ in range(40):  # Bisects for the constant per-token rate that gives this length.
        middle = (low + high) / 2
        low, high = (middle, high) if sum(middle**n for n in range(depth + 1)) < length else (low, middle)
    rates = tuple(low**n for n in range(1, depth + 1))
    drafts, accepted, counted = drafted / depth, rate * drafted, bool(stated)
    return MetricsLine(number, drafts, drafted, accepted, length, rates, cumulative=counted, counted=counted)


def _lmdeploy(number: int, text: str) -> MetricsLine | None:
    drafts, drafted, accepted = (
        _field(text, f"num_{n}") for n in ("drafts", "draft_tokens", "accepted_tokens")
    )
    rates = _rates(text, "per_position_acceptance_rate")
    if not drafts or not drafted or accepted is None or not rates:
        return None
    return MetricsLine(number, drafts, drafted, accepted, 1 + accepted / drafts, rates)


_FORMATS = {
    "SpecDecoding metrics:": _vllm,
    "Speculative metrics:": _old_vllm,
    "SpeculativeDecodingStats(": _lmdeploy,
    "draft acceptance": _llama_cpp,
}
