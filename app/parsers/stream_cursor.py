"""The scanner on which the streaming parsers are built.

A parser is a generator that calls the cursor's methods with `yield from`. A method that cannot decide yet
yields until more text arrives, so the result does not depend on how the text was split into chunks.
"""

import functools
from collections.abc import Callable, Generator
from typing import TypeVar

import regex

T = TypeVar("T")
Parsing = Generator[None, None, T]  # a parsing step that yields to wait for text, and returns a T

_LONGEST_MATCH = 2048  # in characters; a pattern is matched from its start again after each chunk

_compiled = functools.cache(regex.compile)
_NOT_SPACE = regex.compile(r"\S")


class Markers:
    """A set of strings to search for, such as "<tool_call>", with all their prefixes. It may be thousands."""

    def __init__(self, *markers: str) -> None:
        self.whole = frozenset(markers)
        self.begun = frozenset(marker[:end] for marker in markers for end in range(1, len(marker)))
        self.first = regex.compile("|".join({regex.escape(marker[0]) for marker in markers}) or "(?!)")


markers_of = functools.lru_cache(256)(Markers)


class StreamCursor:
    """A position, `at`, in a text that is still growing. `ended` is True once the last chunk has come."""

    def __init__(self) -> None:
        self.text, self.at, self.ended = "", 0, False

    def add(self, text: str, last: bool) -> None:
        whole, self.text = self.text, ""
        whole += text  # CPython extends a string in place if nothing else refers to it.
        self.text, self.ended = whole, last

    def take(self, pattern: str) -> Parsing[regex.Match[str] | None]:
        """Consumes a match at the cursor. The pattern must not look ahead, or match arbitrary text."""
        compiled, end = _compiled(pattern), self.at + _LONGEST_MATCH
        while (
            not self.ended and len(self.text) < end and compiled.fullmatch(self.text, self.at, partial=True)
        ):
            yield
        if match := compiled.match(self.text, self.at, end):
            self.at = match.end()
        return match

    def sees(self, pattern: str) -> Parsing[bool]:
        """Whether the pattern matches at the cursor, which does not move."""
        start = self.at
        match = yield from self.take(pattern)
        self.at = start
        return match is not None

    def ends_within(self, pattern: str) -> Parsing[bool]:
        """Whether the text has ended, and all that remains of it is a match or the start of a match."""
        yield from self.sees(pattern)
        if not self.ended or len(self.text) >= self.at + _LONGEST_MATCH:
            return False
        return _compiled(pattern).fullmatch(self.text, self.at, partial=True) is not None

    def skip_space(self) -> Parsing[None]:
        """Consumes white space, and waits for the next character or the end of the text."""
        while True:
            found = _NOT_SPACE.search(self.text, self.at)
            self.at = found.start() if found else len(self.text)
            if found or self.ended:
                return
            yield

    def until(self, markers: Markers, emit: Callable[[str], None]) -> Parsing[str | None]:
        """Emits the text up to the next marker, and consumes and returns the marker. None means the end."""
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

    def _longest(self, markers: Markers) -> Parsing[str | None]:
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
