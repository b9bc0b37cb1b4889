"""Reads gpt-oss's answer, which is a series of messages. Each one's header says what the message is."""

import re
from typing import NamedTuple

from app.api.cursor import Cursor, Reading, markers_of
from app.api.tools.harmony import HARMONY
from app.api.transcript import Transcript

_HEADER = r"(?:\s*+(?:<\|(?:start|channel|constrain)\|>|[^\s<{]++)){0,12}+\s*+<\|message\|>"
_BROKEN_HEADER = r"(?:<\|start\|>(?:assistant|\w*))?(?:<\|channel\|>(analysis|commentary|final|\w*))?"
_STARTS, _ENDS = ("<|start|>", "<|channel|>"), ("<|end|>", "<|call|>", "<|return|>")
_STRAY = ("<|message|>", "<|constrain|>")
_CHANNEL = re.compile(r"<\|channel\|>([^\s<]*)")
_NEITHER = re.compile(r"<\|(?:start|message)\|>|<\|constrain\|>\s*(?!to=)[^\s<]*")
_CUT_MARKER = re.compile(r"<[^<>]*\Z")
_BUILT_IN = ("python", "browser", "container")  # The model uses these tools as part of its thinking.


class Header(NamedTuple):
    channel: str
    recipient: str

    @classmethod
    def parse(cls, text: str) -> "Header":
        """The recipient may come before or after the channel, and even without its `to=`."""
        channel = found[1] if (found := _CHANNEL.search(text)) else ""
        words = [word for word in _NEITHER.sub(" ", _CHANNEL.sub(" ", text)).split() if word != "assistant"]
        named = [word.removeprefix("to=") for word in words if word.startswith("to=")]
        # A bare word on the final channel is a content type, as in `final json`.
        return cls(channel, next(iter(named or ([] if channel == "final" else words)), ""))


class HarmonyMessages:
    """With `parts_thinking` off, the analysis is text. `hidden` are special tokens to leave out."""

    def __init__(
        self,
        cursor: Cursor,
        transcript: Transcript,
        parts_thinking: bool,
        calls_in_thinking: bool,
        hidden: tuple[str, ...],
    ) -> None:
        self._cursor, self._transcript = cursor, transcript
        self._parts_thinking, self._calls_in_thinking = parts_thinking, calls_in_thinking
        self._markers = markers_of(*_STARTS, *_ENDS, *_STRAY, *hidden)

    def read(self, within_message: bool) -> Reading[None]:
        more = not within_message or (yield from self._read_content())
        while more:
            yield from self._read_header()
            more = yield from self._read_content()

    def _read_header(self) -> Reading[None]:
        """Reads a call's arguments too."""
        cursor, transcript = self._cursor, self._transcript
        if not (written := (yield from cursor.take(_HEADER))):
            yield from self._read_broken_header()
            return
        header, start = Header.parse(written[0]), cursor.at
        if name := self._function(header):
            yield from cursor.skip_space()
            if (yield from HARMONY.read_arguments(name, cursor, transcript)):
                transcript.thinks = False
                if (yield from cursor.ends_within(r"<\|call\|>")):
                    cursor.at = len(cursor.text)
                return
            cursor.at = start
        thinks = header.channel == "analysis" or header.recipient.partition(".")[0] in _BUILT_IN
        transcript.switch(thinks and self._parts_thinking)
        is_for_tool = "to=" in written[0] and header.recipient not in ("assistant", "user")
        if is_for_tool and not thinks and header.channel != "final":
            transcript.say(f"to={header.recipient} ")  # Without it, the arguments would pass for an answer.

    def _read_broken_header(self) -> Reading[None]:
        """The text ends within the header, or the header has no end and runs into the content."""
        cursor, transcript = self._cursor, self._transcript
        if (yield from cursor.ends_within(_HEADER)) and "to=" in (rest := cursor.text[cursor.at :]):
            header, cursor.at = Header.parse(_CUT_MARKER.sub("", rest)), len(cursor.text)
            # A name that the text ends with may be the start of another function's.
            if (name := self._function(header)) and not rest.endswith(header.recipient):
                transcript.call(name)
                transcript.unfinished()
        elif (begun := (yield from cursor.take(_BROKEN_HEADER))) and (begun[0] or transcript.thinks):
            transcript.switch(begun[1] == "analysis" and self._parts_thinking)

    def _function(self, header: Header) -> str | None:
        names = (header.recipient.removeprefix("functions."), header.recipient)
        return next((name for name in names if name in self._transcript.parameters), None)

    def _read_content(self) -> Reading[bool]:
        """Whether another message follows. A whole header begins one, even if this one was not ended."""
        cursor, transcript = self._cursor, self._transcript
        while marker := (yield from cursor.until(self._markers, transcript.say)):
            if marker in _ENDS:
                transcript.switch(False)
                return True
            if marker in _STARTS and (self._calls_in_thinking or not transcript.thinks):
                cursor.at -= len(marker)
                if (yield from cursor.sees(_HEADER)):
                    return True
                yield from cursor.take(_BROKEN_HEADER)
        return False
