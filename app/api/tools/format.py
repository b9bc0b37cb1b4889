"""What every format of tool calls can do: write a call, read one, and state its grammar."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from regex import escape

from app.api.cursor import Cursor, Reading, markers_of
from app.api.lark import Lark
from app.api.tools.parameters import Schema

EXAMPLE_CALL = "NAME", {"ARGUMENT": "VALUE"}  # shown to a model whose template knows no tools
_INNER_OBJECT = re.compile(r"\}[\s\]]*,")


class Calls(Protocol):
    """Where a format puts the calls that it reads."""

    parameters: Mapping[str, Schema]  # of each function that may be called

    def call(self, name: str) -> None: ...

    def arguments(self, text: str) -> None: ...

    def unfinished(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class ToolFormat(ABC):
    """Calls are written as: the first opening, `lead`, the calls with `between` between them, `after`."""

    signs: tuple[str, ...]  # patterns that its chat templates all have
    openings: tuple[str, ...]  # any after the first include `lead`; with none, calls replace the text
    lead: str = ""
    between: str  # empty if a turn has only one call
    after: str = ""
    preludes: tuple[str, ...] = ("",)  # what a model may write before the opening
    ends: tuple[str, ...] = ()  # tokens with which the model waits for the results

    closing: str = ""  # the marker that ends a call, if the format has one
    in_headers: bool = False  # whether an answer is a series of messages, whose headers make them calls

    # Reading is more lenient than writing.
    lead_pattern: str = r"\s*"
    closing_pattern: str = r"\s*"  # after each call
    next_pattern: str | None = None  # before a further call that has no opening of its own

    def is_in(self, template: str) -> bool:
        return all(re.search(sign, template) for sign in self.signs)

    def write(self, name: str, arguments: Any) -> str:
        """A call as the model would write it."""
        return "".join([*self.openings[:1], self.lead, self.body(name, arguments), self.after])

    @property
    def markup(self) -> str:
        return "".join([self.write(*EXAMPLE_CALL), self.between, *self.openings])

    @abstractmethod
    def body(self, name: str, arguments: Any) -> str:
        """One call, without what the format puts around its calls."""

    @abstractmethod
    def rule(self, name: str, schema: Schema, lark: Lark) -> str:
        """The grammar of a body."""

    @abstractmethod
    def read(self, cursor: Cursor, calls: Calls) -> Reading[bool]:
        """Reads a body. If it is no call, `calls` gets nothing and the cursor may be anywhere."""

    def finish(self, cursor: Cursor, calls: Calls, end: str | None) -> Reading[None]:
        """Ends a call that has begun. `end` is the rest of its arguments, or None if they went bad."""
        if end is not None:
            calls.arguments(end)
            return
        calls.unfinished()
        if not (yield from cursor.sees(rf"\s*{any_of(self.openings)}")):
            yield from self._skip_rest(cursor)

    def stops_here(self, cursor: Cursor, start: int) -> Reading[bool]:
        """Whether a call really ends at the brace just read, which a stray quote or brace can bring early.

        A marker must follow, or a line that is not more of the call. The call's JSON began at `start`.
        """
        end, spare = cursor.at, (yield from cursor.take(r"[\s}]*"))
        # A spare brace is harmless, unless it may have closed an inner object early and moved what followed.
        if spare and "}" in spare[0] and _INNER_OBJECT.search(cursor.text, start, end):
            return False
        following = any_of([self.closing, *self.openings, *self.ends])
        further = rf"|{self.closing_pattern}{self.next_pattern}\{{" if self.next_pattern else ""
        return (yield from cursor.sees(rf'[^\n"}}]*(?:\n|{following}){further}'))

    def _skip_rest(self, cursor: Cursor) -> Reading[None]:
        """Passes the rest of a bad call, so that a call which one of its values quotes is not made."""
        ends = [self.closing] if self.closing else [f"}}{opening}" for opening in self.openings]
        markers, quoting = markers_of(*ends, *self.openings, *self.ends), False
        while marker := (yield from cursor.until(markers, lambda _: None)):
            if marker in self.ends or (marker in ends and not quoting):
                cursor.at -= len(marker.removeprefix("}"))
                return
            quoting = marker not in ends


def any_of(markers: Iterable[str]) -> str:
    """A pattern for any of the markers, or the end of the text."""
    return "(?:" + "|".join([*(escape(marker) for marker in markers if marker), r"\Z"]) + ")"
