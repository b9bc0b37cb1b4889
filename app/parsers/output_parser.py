"""The streaming parser that splits a model's output into reasoning, text and tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from regex import escape

from app.parsers.calls_in_reasoning import CallsInReasoning
from app.parsers.delta_collector import DeltaCollector
from app.parsers.deltas import Delta
from app.parsers.harmony_parser import HarmonyParser
from app.parsers.reasoning_formats import HARMONY, Phase, ReasoningFormat
from app.parsers.stream_cursor import Markers, Parsing, StreamCursor, markers_of
from app.parsers.tools import ToolFormat
from app.parsers.tools.parameter_schema import Schema
from app.parsers.tools.tool_call_parser import ToolCallParser


@dataclass(frozen=True, slots=True)
class ParserConfig:
    """What one request's output may contain, and the state in which the prompt leaves the model."""

    thinking: ReasoningFormat | None = None
    phase: Phase = "answering"
    continues: bool = False  # True if the prompt ends inside the assistant's own text.
    format: ToolFormat | None = None  # None if tool calls are not parsed
    parameters: Mapping[str, Schema] = field(default_factory=dict)  # the schema of each callable function
    most_calls: int | None = None
    calls_in_thinking: bool = True
    hidden: tuple[str, ...] = ()  # special tokens to strip, which are detokenised only to keep the markers


class OutputParser:
    """Turns one generation's text into deltas as it arrives. Markup that is no valid call stays text.

    A tool call either gets complete, valid JSON arguments, or ends with `CallUnfinished`.
    """

    def __init__(self, expected: ParserConfig) -> None:
        self._expected, self._cursor, self._cut_off = expected, StreamCursor(), False
        self._collector = DeltaCollector(
            expected.parameters, expected.most_calls, expected.phase == "thinking", expected.continues
        )
        self._calls = expected.format and ToolCallParser(expected.format, self._cursor, self._collector)
        self._parsing = self._parse()

    def add(self, text: str, last: bool, cut_off: bool = False) -> list[Delta]:
        """Parses the next chunk. `cut_off` means that a token limit ended the output, and not the model."""
        self._cut_off = cut_off
        self._cursor.add(text, last)
        next(self._parsing, None)
        return self._collector.take()

    def _parse(self) -> Parsing[None]:
        expected, cursor, collector = self._expected, self._cursor, self._collector
        thinking, format = expected.thinking, expected.format
        if format.is_harmony if format else thinking is HARMONY:
            messages = HarmonyParser(
                cursor, collector, thinking is not None, expected.calls_in_thinking, expected.hidden
            )
            yield from messages.parse(within_message=expected.continues or collector.thinks)
        else:
            undecided = expected.phase == "undecided"
            if thinking and undecided and (yield from cursor.take(rf"\s*{escape(thinking.opening)}")):
                collector.set_thinking(True)
            while (yield from self._parse_thinking() if collector.thinks else self._parse_answer()):
                collector.set_thinking(not collector.thinks)
        collector.end()

    def _parse_thinking(self) -> Parsing[bool]:
        """Parses reasoning, and returns True if it was closed and an answer may follow."""
        expected, cursor, collector = self._expected, self._cursor, self._collector
        thinking, format = expected.thinking, expected.format
        assert thinking
        calls = CallsInReasoning(format, collector) if format and expected.calls_in_thinking else None
        markers, think = self._markers(thinking.closing), calls.add if calls else collector.add_text
        while (marker := (yield from cursor.until(markers, think))) and marker != thinking.closing:
            pass
        if calls:
            calls.add("", last=True)
            if marker:  # Calls in closed reasoning count only if nothing at all follows them.
                meant = calls.are_last and (yield from self._is_over())
            else:  # Calls in unclosed reasoning count, unless a token limit cut it off after other text.
                meant = calls.are_last or not self._cut_off
            if meant:
                calls.emit_calls()
                return False
            calls.release()
        return marker is not None

    def _is_over(self) -> Parsing[bool]:
        """Whether the model ended its output with nothing but white space after the cursor."""
        cursor, start = self._cursor, self._cursor.at
        yield from cursor.skip_space()
        is_over, cursor.at = cursor.at == len(cursor.text), start
        return is_over and not self._cut_off

    def _parse_answer(self) -> Parsing[bool]:
        """Parses text and tool calls, and returns True if the model opens its reasoning again."""
        thinking, format, calls = self._expected.thinking, self._expected.format, self._calls
        openings = format.openings if format else ()
        if calls and not openings:
            yield from calls.parse()
        markers = self._markers(*openings)
        while marker := (yield from self._cursor.until(markers, self._collector.add_text)):
            if thinking and thinking.anywhere and marker in (thinking.opening, thinking.closing):
                if marker == thinking.opening:
                    return True
                self._collector.set_thinking(False)
            elif calls and marker in openings and not (yield from calls.parse()):
                self._collector.add_text(marker)
        return False

    def _markers(self, *sought: str) -> Markers:
        """The `sought` markers, plus the markers that are stripped from the text wherever they appear."""
        thinking, format = self._expected.thinking, self._expected.format
        layout = (
            [thinking.opening, thinking.closing, *thinking.layout] if thinking and thinking.anywhere else []
        )
        return markers_of(*sought, *layout, *(format.ends if format else ()), *self._expected.hidden)
