"""Calls that a model writes inside its thinking. Most are only considered, and must not be made."""

from app.api.cursor import Cursor, Reading, markers_of
from app.api.pieces import Arguments, Call, Piece, Unfinished
from app.api.tools import ToolFormat
from app.api.tools.call_reader import CallReader
from app.api.transcript import Transcript


class ThinkingCalls:
    """Passes on one stretch of thinking, and keeps the latest calls in it until their fate is known.

    The text of those calls is held back for as long as nothing else follows them.
    """

    def __init__(self, format: ToolFormat, transcript: Transcript) -> None:
        self.parameters = transcript.parameters
        self._format, self._transcript, self._cursor = format, transcript, Cursor()
        self._held: list[str] = []
        self._pieces: list[Piece] = []
        self._reading = self._read()

    @property
    def are_last(self) -> bool:
        """Whether the thinking ends with whole calls."""
        return bool(self._held) and Unfinished() not in self._pieces

    def add(self, text: str, last: bool = False) -> None:
        self._cursor.add(text, last)
        next(self._reading, None)

    def make(self) -> None:
        """Turns the latest calls into calls of the answer."""
        if not self.are_last:  # A bad call may have swallowed thinking, which must not be lost.
            self.release()
        for piece in self._pieces:
            self._transcript.add(piece)

    def release(self) -> None:
        """Leaves what was held back in the thinking."""
        self._transcript.say("".join(self._held))
        self._held = []

    def call(self, name: str) -> None:
        self._pieces.append(Call(name))

    def arguments(self, text: str) -> None:
        if text:
            self._pieces.append(Arguments(text))

    def unfinished(self) -> None:
        self._pieces.append(Unfinished())

    def _read(self) -> Reading[None]:
        cursor, calls = self._cursor, CallReader(self._format, self._cursor, self)
        while marker := (yield from cursor.until(markers_of(*self._format.openings), self._think)):
            start, earlier = cursor.at - len(marker), len(self._pieces)
            if (yield from calls.read()):
                if not self._held:
                    del self._pieces[:earlier]
                self._held.append(cursor.text[start : cursor.at])
            else:
                self._think(marker)

    def _think(self, text: str) -> None:
        if self._held and text.isspace():
            self._held.append(text)
        else:
            self.release()
            self._transcript.say(text)
