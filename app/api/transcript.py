"""Collects the pieces of an answer as it is read, without the white space that only lays out its markup."""

import itertools
from collections.abc import Mapping

from app.api.pieces import Arguments, Call, Piece, Text, Thought, Unfinished
from app.api.tools.parameters import Schema

_SPACE = " \t\r\n"


class Transcript:
    """`parameters` has the schema of each function that may be called."""

    def __init__(
        self, parameters: Mapping[str, Schema], most_calls: int | None, thinks: bool, continues: bool
    ) -> None:
        self.parameters, self.thinks = parameters, thinks
        self._most_calls, self._calls = most_calls, 0
        self._pieces: list[Piece] = []
        self._space = ""  # This is held back, since it is only layout if markup follows.
        self._skipped = "\n" if thinks and not continues else ""  # These are layout after the latest markup.

    def take(self) -> list[Piece]:
        """The pieces since the last time, with the texts of neighbours of one kind joined."""
        pieces: list[Piece] = []
        for kind, run in itertools.groupby(self._pieces, type):
            if kind is Call or kind is Unfinished:
                pieces += run
            else:
                pieces.append(kind("".join(p.text for p in run if not isinstance(p, Call | Unfinished))))
        self._pieces = []
        return pieces

    def say(self, text: str) -> None:
        """Adds to the thinking or to the text, whichever is under way."""
        if text := text.lstrip(self._skipped):
            self._skipped = ""
            if sure := text.rstrip(_SPACE if self.parameters else "\n" * self.thinks):
                self._flush(self._space + sure)
            self._space += text[len(sure) :]

    def switch(self, thinks: bool) -> None:
        """A marker has begun or ended the thinking."""
        self._flush(self._space.rstrip("\n"))
        self.thinks, self._skipped = thinks, "\n"

    def end(self) -> None:
        self._flush(self._space)

    def call(self, name: str) -> None:
        self.add(Call(name))

    def arguments(self, text: str) -> None:
        if text:
            self.add(Arguments(text))

    def unfinished(self) -> None:
        self.add(Unfinished())

    def add(self, piece: Piece) -> None:
        """Adds a piece of a call, unless the request allows no more calls."""
        if isinstance(piece, Call):
            self._calls += 1
            self._space, self._skipped = "", _SPACE
        if self._calls <= (self._most_calls or self._calls):
            self._pieces.append(piece)

    def _flush(self, text: str) -> None:
        self._space = ""
        if text:
            self._pieces.append(Thought(text) if self.thinks else Text(text))
