"""Reads the calls that follow an opening marker, with a bound on the work that false starts can cause."""

from app.api.cursor import Cursor, Reading
from app.api.tools.format import Calls, ToolFormat

_MOST_READINGS = 2  # of the text so far, by calls that turn out to be none


class CallReader:
    def __init__(self, format: ToolFormat, cursor: Cursor, calls: Calls) -> None:
        self._format, self._cursor, self._calls = format, cursor, calls
        self._wasted = self._furthest = 0  # the characters that such calls have read, and how far they got

    def read(self) -> Reading[bool]:
        """Leaves the cursor after the last call. If there is none, it stays where it was."""
        format, cursor, called, end = self._format, self._cursor, False, self._cursor.at
        if end < self._furthest and self._wasted > _MOST_READINGS * self._furthest:
            return False
        yield from cursor.take(format.lead_pattern)
        while (yield from format.read(cursor, self._calls)):
            if (yield from cursor.ends_within(format.closing_pattern)):
                cursor.at = len(cursor.text)
            yield from cursor.take(format.closing_pattern)
            called, end = True, cursor.at
            if format.next_pattern is None or not (yield from cursor.take(format.next_pattern)):
                break
        self._wasted += cursor.at - end
        self._furthest, cursor.at = max(self._furthest, cursor.at), end
        return called
