"""Finds tool calls inside a model's reasoning. Most are only drafts, and must not become real calls."""

from app.parsers.delta_collector import DeltaCollector
from app.parsers.deltas import CallUnfinished, Delta
from app.parsers.stream_cursor import Parsing, StreamCursor, markers_of
from app.parsers.tools.tool_call_parser import ToolCallParser
from app.parsers.tools.tool_format import CallSink, ToolFormat


class CallsInReasoning(CallSink):
    """Forwards one block of reasoning, and keeps its latest tool calls until `OutputParser` decides on them.

    The text of those calls is held back for as long as only white space follows them.
    """

    def __init__(self, format: ToolFormat, collector: DeltaCollector) -> None:
        self.parameters = collector.parameters
        self._format, self._collector, self._cursor = format, collector, StreamCursor()
        self._held: list[str] = []
        self._deltas: list[Delta] = []
        self._parsing = self._parse()

    @property
    def are_last(self) -> bool:
        """Whether the reasoning so far ends with complete tool calls."""
        return bool(self._held) and CallUnfinished() not in self._deltas

    def add(self, text: str, last: bool = False) -> None:
        self._cursor.add(text, last)
        next(self._parsing, None)

    def emit_calls(self) -> None:
        """Emits the latest calls as real tool calls."""
        if not self.are_last:  # A malformed call may have swallowed reasoning, which must not be lost.
            self.release()
        for delta in self._deltas:
            self._collector.add_delta(delta)

    def release(self) -> None:
        """Emits the text that was held back as ordinary reasoning."""
        self._collector.add_text("".join(self._held))
        self._held = []

    def add_delta(self, delta: Delta) -> None:
        self._deltas.append(delta)

    def _parse(self) -> Parsing[None]:
        cursor, calls = self._cursor, ToolCallParser(self._format, self._cursor, self)
        while marker := (yield from cursor.until(markers_of(*self._format.openings), self._think)):
            start, earlier = cursor.at - len(marker), len(self._deltas)
            if (yield from calls.parse()):
                if not self._held:
                    del self._deltas[:earlier]
                self._held.append(cursor.text[start : cursor.at])
            else:
                self._think(marker)

    def _think(self, text: str) -> None:
        if self._held and text.isspace():
            self._held.append(text)
        else:
            self.release()
            self._collector.add_text(text)
