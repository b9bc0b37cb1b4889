"""Collects the output parser's deltas, and drops the white space that only surrounds markers."""

import itertools
from collections.abc import Mapping

from app.parsers.deltas import CallStart, CallUnfinished, Delta, ReasoningDelta, TextDelta
from app.parsers.tools.parameter_schema import Schema
from app.parsers.tools.tool_format import CallSink

_SPACE = " \t\r\n"


class DeltaCollector(CallSink):
    """Holds deltas until they are taken. It labels text as reasoning or answer, and limits the tool calls."""

    def __init__(
        self, parameters: Mapping[str, Schema], most_calls: int | None, thinks: bool, continues: bool
    ) -> None:
        self.parameters, self.thinks = parameters, thinks
        self._most_calls, self._calls = most_calls, 0
        self._deltas: list[Delta] = []
        self._space = ""  # Trailing white space is held back, since it is dropped if a marker follows.
        self._skipped = "\n" if thinks and not continues else ""  # what to strip after a marker

    def take(self) -> list[Delta]:
        """Returns the deltas since the last call, with neighbours of the same type merged."""
        deltas: list[Delta] = []
        for kind, run in itertools.groupby(self._deltas, type):
            if kind is CallStart or kind is CallUnfinished:
                deltas += run
            else:
                deltas.append(
                    kind("".join(p.text for p in run if not isinstance(p, CallStart | CallUnfinished)))
                )
        self._deltas = []
        return deltas

    def add_text(self, text: str) -> None:
        """Adds to the reasoning or to the answer's text, whichever is open."""
        if text := text.lstrip(self._skipped):
            self._skipped = ""
            if sure := text.rstrip(_SPACE if self.parameters else "\n" * self.thinks):
                self._flush(self._space + sure)
            self._space += text[len(sure) :]

    def set_thinking(self, thinks: bool) -> None:
        """Notes that a marker has opened or closed the reasoning."""
        self._flush(self._space.rstrip("\n"))
        self.thinks, self._skipped = thinks, "\n"

    def end(self) -> None:
        self._flush(self._space)

    def add_delta(self, delta: Delta) -> None:
        """Adds a delta of a tool call, unless the call is beyond the request's limit."""
        if isinstance(delta, CallStart):
            self._calls += 1
            self._space, self._skipped = "", _SPACE
        if self._calls <= (self._most_calls or self._calls):
            self._deltas.append(delta)

    def _flush(self, text: str) -> None:
        self._space = ""
        if text:
            self._deltas.append(ReasoningDelta(text) if self.thinks else TextDelta(text))
