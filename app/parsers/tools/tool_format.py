"""The base class of the tool call formats, and the sink to which they report the calls that they parse."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from regex import escape

from app.grammar.lark_builder import LarkBuilder
from app.parsers.deltas import ArgumentsDelta, CallStart, CallUnfinished, Delta
from app.parsers.stream_cursor import Parsing, StreamCursor, markers_of
from app.parsers.tools.parameter_schema import Schema

EXAMPLE_CALL = "NAME", {"ARGUMENT": "VALUE"}  # shown to a model whose template has no tool support
_INNER_OBJECT = re.compile(r"\}[\s\]]*,")


class CallSink(ABC):
    """Receives the tool calls that a format parses, and turns them into deltas."""

    parameters: Mapping[str, Schema]  # the schema of each callable function, by name

    @abstractmethod
    def add_delta(self, delta: Delta) -> None: ...

    def call(self, name: str) -> None:
        self.add_delta(CallStart(name))

    def arguments(self, text: str) -> None:
        if text:
            self.add_delta(ArgumentsDelta(text))

    def unfinished(self) -> None:
        self.add_delta(CallUnfinished())


@dataclass(frozen=True, kw_only=True)
class ToolFormat(ABC):
    """One family's syntax for tool calls: it writes a call, parses one as it streams, and gives its grammar.

    The syntax is `openings[0]`, `lead`, the calls' bodies separated by `between`, and then `after`.
    """

    template_patterns: tuple[str, ...]  # regexes that all match a chat template of this format
    # The markers that start a call. All but the first include `lead`. With none, a call starts the answer.
    openings: tuple[str, ...]
    lead: str = ""
    between: str  # empty if a turn can have only one call
    after: str = ""
    preludes: tuple[str, ...] = ("",)  # what a model may write before the opening
    ends: tuple[str, ...] = ()  # stop tokens with which the model waits for the tools' results

    closing: str = ""  # the marker that ends a call, if the format has one
    is_harmony: bool = False  # True for gpt-oss, where a message's header makes it a call.

    # Parsing uses these patterns, which accept more than the exact syntax above.
    lead_pattern: str = r"\s*"
    closing_pattern: str = r"\s*"  # after each call
    next_pattern: str | None = None  # before a further call that has no opening of its own

    def is_in(self, template: str) -> bool:
        return all(re.search(sign, template) for sign in self.template_patterns)

    def write(self, name: str, arguments: Any) -> str:
        """A tool call as the model would write it."""
        return "".join([*self.openings[:1], self.lead, self.body(name, arguments), self.after])

    @property
    def markup(self) -> str:
        return "".join([self.write(*EXAMPLE_CALL), self.between, *self.openings])

    @abstractmethod
    def body(self, name: str, arguments: Any) -> str:
        """The text of one call, without the opening, `lead` and `after`."""

    @abstractmethod
    def rule(self, name: str, schema: Schema, lark: LarkBuilder) -> str:
        """A Lark expression for the body of a call to this function."""

    @abstractmethod
    def parse(self, cursor: StreamCursor, calls: CallSink) -> Parsing[bool]:
        """Parses one body. If that is no call, it returns False, emits nothing, and may move the cursor."""

    def finish(self, cursor: StreamCursor, calls: CallSink, end: str | None) -> Parsing[None]:
        """Ends a call that has started. `end` is the rest of its JSON arguments, or None if malformed."""
        if end is not None:
            calls.arguments(end)
            return
        calls.unfinished()
        if not (yield from cursor.sees(rf"\s*{any_of(self.openings)}")):
            yield from self._skip_rest(cursor)

    def stops_here(self, cursor: StreamCursor, start: int) -> Parsing[bool]:
        """Whether a call really ends at the brace just parsed, which a stray quote or brace can bring early.

        A marker must follow, or a line that is not more of the call. The call's JSON began at `start`.
        """
        end, spare = cursor.at, (yield from cursor.take(r"[\s}]*"))
        # A spare brace is harmless, unless it may have closed an inner object early and moved what followed.
        if spare and "}" in spare[0] and _INNER_OBJECT.search(cursor.text, start, end):
            return False
        following = any_of([self.closing, *self.openings, *self.ends])
        further = rf"|{self.closing_pattern}{self.next_pattern}\{{" if self.next_pattern else ""
        return (yield from cursor.sees(rf'[^\n"}}]*(?:\n|{following}){further}'))

    def _skip_rest(self, cursor: StreamCursor) -> Parsing[None]:
        """Skips the rest of a malformed call, so that a call quoted in one of its values is not emitted."""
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
