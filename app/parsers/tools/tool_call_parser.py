"""Parses the tool calls that follow an opening marker, in any `ToolFormat`."""

from app.parsers.stream_cursor import Parsing, StreamCursor
from app.parsers.tools.tool_format import CallSink, ToolFormat

_MOST_RESCANS = 2  # Failed attempts may scan the text this many times over, which keeps parsing linear.


class ToolCallParser:
    """Drives a format's `parse` over consecutive calls, and backtracks if the marker opened no call."""

    def __init__(self, format: ToolFormat, cursor: StreamCursor, calls: CallSink) -> None:
        self._format, self._cursor, self._calls = format, cursor, calls
        self._wasted = self._furthest = 0  # characters that failed attempts scanned, and how far they got

    def parse(self) -> Parsing[bool]:
        """Returns whether it found a call. The cursor ends after the last call, or else where it began."""
        format, cursor, called, end = self._format, self._cursor, False, self._cursor.at
        if end < self._furthest and self._wasted > _MOST_RESCANS * self._furthest:
            return False
        yield from cursor.take(format.lead_pattern)
        while (yield from format.parse(cursor, self._calls)):
            if (yield from cursor.ends_within(format.closing_pattern)):
                cursor.at = len(cursor.text)
            yield from cursor.take(format.closing_pattern)
            called, end = True, cursor.at
            if format.next_pattern is None or not (yield from cursor.take(format.next_pattern)):
                break
        self._wasted += cursor.at - end
        self._furthest, cursor.at = max(self._furthest, cursor.at), end
        return called
