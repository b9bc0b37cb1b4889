"""The deltas that the output parser emits, in the model's order. Every chat API renders these."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    text: str


@dataclass(frozen=True, slots=True)
class TextDelta:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    """Starts a tool call. All of its argument deltas come before any other delta."""

    name: str


@dataclass(frozen=True, slots=True)
class ArgumentsDelta:
    """The next part of the JSON arguments of the latest tool call."""

    text: str


@dataclass(frozen=True, slots=True)
class CallUnfinished:
    """Ends the latest tool call, which was cut off or malformed. Its arguments stay unterminated JSON."""


Delta = ReasoningDelta | TextDelta | CallStart | ArgumentsDelta | CallUnfinished
