"""Reads text that is still arriving. A step that cannot be decided yet yields until there is more.

So a parser made of these steps gives the same result however the text is cut up.
"""

import functools
from collections.abc import Callable, Generator
from typing import TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]

_LONGEST_MATCH = 2048  # characters; a pattern is tried afresh as each piece arrives

_compiled = functools.cache(regex.compile)
_NOT_SPACE = regex.compile(r"\S")


class Markers:
    """Strings to look for. There may be thousands."""

    def __init__(self, *markers: str) -> None:
        self.whole = frozenset(markers)
        self.begun = frozenset(marker[:end] for marker in markers for end in range(1, len(marker)))
        self.first = regex.compile("|".join({regex.escape(marker[0]) for marker in markers}) or "(?!)")


markers_of = functools.lru_cache(256)(Markers)


class Cursor:
    def __init__(self) -> None:
        self.text, self.at, self.ended = "", 0, False

    def add(self, text: str, last: bool) -> None:
        whole, self.text = self.text, ""
        whole += text  # CPython extends a string in place if nothing else refers to it
        self.text, self.ended = whole, last

    def take(self, pattern: str) -> Reading[regex.Match[str] | None]:
        """Passes a match that begins here. The pattern must not look ahead, or match any text at all."""
        compiled, end = _compiled(pattern), self.at + _LONGEST_MATCH
        while (
            not self.ended and len(self.text) < end and compiled.fullmatch(self.text, self.at, partial=True)
        ):
            yield
        if match := compiled.match(self.text, self.at, end):
            self.at = match.end()
        return match

    def sees(self, pattern: str) -> Reading[bool]:
        start = self.at
        match = yield from self.take(pattern)
        self.at = start
        return match is not None

    def ends_within(self, pattern: str) -> Reading[bool]:
        """Whether all the rest of the text is a match, or the start of one."""
        yield from self.sees(pattern)
        if not self.ended or len(self.text) >= self.at + _LONGEST_MATCH:
            return False
        return _compiled(pattern).fullmatch(self.text, self.at, partial=True) is not None

    def skip_space(self) -> Reading[None]:
        """Passes any amount of white space, and waits for what follows it."""
        while True:
            found = _NOT_SPACE.search(self.text, self.at)
            self.at = found.start() if found else len(self.text)
            if found or self.ended:
                return
            yield

    def until(self, markers: Markers, emit: Callable[[str], None]) -> Reading[str | None]:
        """Emits the text before the next marker, and passes that. None if the text ends first."""
        while True:
            found = markers.first.search(self.text, self.at)
            self._emit(found.start() if found else len(self.text), emit)
            if found:
                if marker := (yield from self._longest(markers)):
                    self.at += len(marker)
                    return marker
                self._emit(self.at + 1, emit)
            elif self.ended:
                return None
            else:
                yield

    def _emit(self, end: int, emit: Callable[[str], None]) -> None:
        if end > self.at:
            emit(self.text[self.at : end])
            self.at = end

    def _longest(self, markers: Markers) -> Reading[str | None]:
        longest, end = None, self.at
        while end == self.at or self.text[self.at : end] in markers.begun:
            while end == len(self.text):
                if self.ended:
                    return longest
                yield
            end += 1
            if self.text[self.at : end] in markers.whole:
                longest = self.text[self.at : end]
        return longest
