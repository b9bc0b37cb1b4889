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


Piece = Thought | Text | Call | Arguments
