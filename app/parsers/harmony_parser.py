"""Parses gpt-oss's Harmony output: messages whose headers mark them as reasoning, text or a tool call."""

import re
from typing import NamedTuple

from app.parsers.delta_collector import DeltaCollector
from app.parsers.stream_cursor import Parsing, StreamCursor, markers_of
from app.parsers.tools.models.harmony import HARMONY

_HEADER = r"(?:\s*+(?:<\|(?:start|channel|constrain)\|>|[^\s<{]++)){0,12}+\s*+<\|message\|>"
_BROKEN_HEADER = r"(?:<\|start\|>(?:assistant|\w*))?(?:<\|channel\|>(analysis|commentary|final|\w*))?"
_STARTS, _ENDS = ("<|start|>", "<|channel|>"), ("<|end|>", "<|call|>", "<|return|>")
_STRAY = ("<|message|>", "<|constrain|>")
_CHANNEL = re.compile(r"<\|channel\|>([^\s<]*)")
_NEITHER = re.compile(r"<\|(?:start|message)\|>|<\|constrain\|>\s*(?!to=)[^\s<]*")
_CUT_MARKER = re.compile(r"<[^<>]*\Z")
_BUILT_IN = ("python", "browser", "container")  # The model uses these tools as part of its reasoning.


class HarmonyHeader(NamedTuple):
    channel: str
    recipient: str

    @classmethod
    def parse(cls, text: str) -> "HarmonyHeader":
        """The recipient may come before or after the channel, and even without its `to=`."""
        channel = found[1] if (found := _CHANNEL.search(text)) else ""
        words = [word for word in _NEITHER.sub(" ", _CHANNEL.sub(" ", text)).split() if word != "assistant"]
        named = [word.removeprefix("to=") for word in words if word.startswith("to=")]
        # A bare word on the final channel is a content type, as in `final json`.
        return cls(channel, next(iter(named or ([] if channel == "final" else words)), ""))


class HarmonyParser:
    """Parses a Harmony output for `OutputParser`. Unless `splits_reasoning`, the analysis channel is text."""

    def __init__(
        self,
        cursor: StreamCursor,
        collector: DeltaCollector,
        splits_reasoning: bool,
        calls_in_thinking: bool,
        hidden: tuple[str, ...],
    ) -> None:
        self._cursor, self._collector = cursor, collector
        self._splits_reasoning, self._calls_in_thinking = splits_reasoning, calls_in_thinking
        self._markers = markers_of(*_STARTS, *_ENDS, *_STRAY, *hidden)

    def parse(self, within_message: bool) -> Parsing[None]:
        more = not within_message or (yield from self._parse_content())
        while more:
            yield from self._parse_header()
            more = yield from self._parse_content()

    def _parse_header(self) -> Parsing[None]:
        """Parses a message's header. If that names a function, it also parses the call's arguments."""
        cursor, collector = self._cursor, self._collector
        if not (written := (yield from cursor.take(_HEADER))):
            yield from self._parse_broken_header()
            return
        header, start = HarmonyHeader.parse(written[0]), cursor.at
        if name := self._function(header):
            yield from cursor.skip_space()
            if (yield from HARMONY.parse_arguments(name, cursor, collector)):
                collector.thinks = False
                if (yield from cursor.ends_within(r"<\|call\|>")):
                    cursor.at = len(cursor.text)
                return
            cursor.at = start
        thinks = header.channel == "analysis" or header.recipient.partition(".")[0] in _BUILT_IN
        collector.set_thinking(thinks and self._splits_reasoning)
        is_for_tool = "to=" in written[0] and header.recipient not in ("assistant", "user")
        if is_for_tool and not thinks and header.channel != "final":
            collector.add_text(f"to={header.recipient} ")  # Bare arguments would look like an answer.

    def _parse_broken_header(self) -> Parsing[None]:
        """Handles a header that the end of the text cuts short, or that lacks its `<|message|>`."""
        cursor, collector = self._cursor, self._collector
        if (yield from cursor.ends_within(_HEADER)) and "to=" in (rest := cursor.text[cursor.at :]):
            header, cursor.at = HarmonyHeader.parse(_CUT_MARKER.sub("", rest)), len(cursor.text)
            # A name at the very end of the text may be the prefix of another function's name.
            if (name := self._function(header)) and not rest.endswith(header.recipient):
                collector.call(name)
                collector.unfinished()
        elif (begun := (yield from cursor.take(_BROKEN_HEADER))) and (begun[0] or collector.thinks):
            collector.set_thinking(begun[1] == "analysis" and self._splits_reasoning)

    def _function(self, header: HarmonyHeader) -> str | None:
        names = (header.recipient.removeprefix("functions."), header.recipient)
        return next((name for name in names if name in self._collector.parameters), None)

    def _parse_content(self) -> Parsing[bool]:
        """Parses a message's text, and says whether a message follows. A whole header implies `<|end|>`."""
        cursor, collector = self._cursor, self._collector
        while marker := (yield from cursor.until(self._markers, collector.add_text)):
            if marker in _ENDS:
                collector.set_thinking(False)
                return True
            if marker in _STARTS and (self._calls_in_thinking or not collector.thinks):
                cursor.at -= len(marker)
                if (yield from cursor.sees(_HEADER)):
                    return True
                yield from cursor.take(_BROKEN_HEADER)
        return False
