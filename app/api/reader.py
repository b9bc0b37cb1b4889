"""Parts an answer into thinking, text and calls as it arrives. What is not a call stays text."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from regex import escape

from app.api.cursor import Cursor, Markers, Reading, markers_of
from app.api.harmony_messages import HarmonyMessages
from app.api.pieces import Piece
from app.api.reasoning import HARMONY, Phase, Thinking
from app.api.thinking_calls import ThinkingCalls
from app.api.tools import ToolFormat
from app.api.tools.call_reader import CallReader
from app.api.tools.parameters import Schema
from app.api.transcript import Transcript


@dataclass(frozen=True, slots=True)
class Expected:
    """What an answer may hold."""

    thinking: Thinking | None = None
    phase: Phase = "answering"
    continues: bool = False  # whether the prompt ends within the answer's own text
    format: ToolFormat | None = None  # None where the answer is not searched for calls
    parameters: Mapping[str, Schema] = field(default_factory=dict)  # of each function that may be called
    most_calls: int | None = None
    calls_in_thinking: bool = True
    hidden: tuple[str, ...] = ()  # special tokens that the engine spells only because markers are among them


class Reader:
    """Reads one answer. A call either has whole, valid JSON arguments, or ends with `Unfinished`."""

    def __init__(self, expected: Expected) -> None:
        self._expected, self._cursor, self._cut_off = expected, Cursor(), False
        self._transcript = Transcript(
            expected.parameters, expected.most_calls, expected.phase == "thinking", expected.continues
        )
        self._calls = expected.format and CallReader(expected.format, self._cursor, self._transcript)
        self._reading = self._read()

    def add(self, text: str, last: bool, cut_off: bool = False) -> list[Piece]:
        """`cut_off` says that a limit on tokens ended the answer, and not the model."""
        self._cut_off = cut_off
        self._cursor.add(text, last)
        next(self._reading, None)
        return self._transcript.take()

    def _read(self) -> Reading[None]:
        expected, cursor, transcript = self._expected, self._cursor, self._transcript
        thinking, format = expected.thinking, expected.format
        if format.in_headers if format else thinking is HARMONY:
            messages = HarmonyMessages(
                cursor, transcript, thinking is not None, expected.calls_in_thinking, expected.hidden
            )
            yield from messages.read(within_message=expected.continues or transcript.thinks)
        else:
            undecided = expected.phase == "undecided"
            if thinking and undecided and (yield from cursor.take(rf"\s*{escape(thinking.opening)}")):
                transcript.switch(True)
            while (yield from self._read_thinking() if transcript.thinks else self._read_answer()):
                transcript.switch(not transcript.thinks)
        transcript.end()

    def _read_thinking(self) -> Reading[bool]:
        """Whether the thinking was closed."""
        expected, cursor, transcript = self._expected, self._cursor, self._transcript
        thinking, format = expected.thinking, expected.format
        assert thinking
        calls = ThinkingCalls(format, transcript) if format and expected.calls_in_thinking else None
        markers, think = self._markers(thinking.closing), calls.add if calls else transcript.say
        while (marker := (yield from cursor.until(markers, think))) and marker != thinking.closing:
            pass
        if calls:
            calls.add("", last=True)
            if marker:  # A model that goes on to an answer has made up its mind there.
                meant = calls.are_last and (yield from self._is_over())
            else:  # The model forgot to close its thinking, unless it was still at it.
                meant = calls.are_last or not self._cut_off
            if meant:
                calls.make()
                return False
            calls.release()
        return marker is not None

    def _is_over(self) -> Reading[bool]:
        """Whether the model ends its answer with nothing but white space after the cursor."""
        cursor, start = self._cursor, self._cursor.at
        yield from cursor.skip_space()
        is_over, cursor.at = cursor.at == len(cursor.text), start
        return is_over and not self._cut_off

    def _read_answer(self) -> Reading[bool]:
        """Whether thinking has begun."""
        thinking, format, calls = self._expected.thinking, self._expected.format, self._calls
        openings = format.openings if format else ()
        if calls and not openings:
            yield from calls.read()
        markers = self._markers(*openings)
        while marker := (yield from self._cursor.until(markers, self._transcript.say)):
            if thinking and thinking.anywhere and marker in (thinking.opening, thinking.closing):
                if marker == thinking.opening:
                    return True
                self._transcript.switch(False)
            elif calls and marker in openings and not (yield from calls.read()):
                self._transcript.say(marker)
        return False

    def _markers(self, *sought: str) -> Markers:
        """These markers, and those that are left out of the text wherever they are."""
        thinking, format = self._expected.thinking, self._expected.format
        layout = (
            [thinking.opening, thinking.closing, *thinking.layout] if thinking and thinking.anywhere else []
        )
        return markers_of(*sought, *layout, *(format.ends if format else ()), *self._expected.hidden)
