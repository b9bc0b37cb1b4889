"""The parts of a chat's answer, in the order in which the model wrote them. Every API shows these."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Thought:
    text: str


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Call:
    """Begins a call. Its arguments come before any other piece."""

    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """More of the JSON object of the latest call."""

    text: str


@dataclass(frozen=True, slots=True)
class Unfinished:
    """Ends the latest call, which was cut off or went bad. Its arguments stay unterminated JSON."""


Piece = Thought | Text | Call | Arguments | Unfinished
