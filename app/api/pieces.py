"""The deltas that the output parser emits, in the model's order. Every chat API renders these."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Thought:
    text: str


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Call:
    """Starts a tool call. All of its argument deltas come before any other delta."""

    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """The next part of the JSON arguments of the latest tool call."""

    text: str


@dataclass(frozen=True, slots=True)
class Unfinished:
    """Ends the latest tool call, which was cut off or malformed. Its arguments stay unterminated JSON."""


Piece = Thought | Text | Call | Arguments | Unfinished
