"""Parses GBNF, which describes a text character by character."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

Ranges = tuple[tuple[int, int], ...]  # sorted, inclusive ranges of code points

_LAST = 0x10FFFF
_SURROGATES = (0xD800, 0xDFFF)
_NAME = r"[\w-]+"
_SPACE = r"(?:[ \t]|#[^\r\n]*)*+"
_SPACE_AND_LINES = r"(?:[ \t\r\n]|#[^\r\n]*)*+"
_CHARACTER = r'\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[-trn\\"\[\]])|[^\\]'
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

FIRST_RULE = re.compile(f"{_SPACE_AND_LINES}{_NAME}{_SPACE}::=")


@dataclass(frozen=True, slots=True)
class Characters:
    """Any one of these characters."""

    ranges: Ranges


@dataclass(frozen=True, slots=True)
class TokenId:
    """One token of the vocabulary or, if negated, any token but that one."""

    id: int
    negated: bool


@dataclass(frozen=True, slots=True)
class Reference:
    name: str


@dataclass(frozen=True, slots=True)
class Concatenation:
    parts: tuple["Expression", ...]


@dataclass(frozen=True, slots=True)
class Alternatives:
    parts: tuple["Expression", ...]


@dataclass(frozen=True, slots=True)
class Repetition:
    part: "Expression"
    least: int
    most: int | None


Expression = Characters | TokenId | Reference | Concatenation | Alternatives | Repetition


def parts_of(expression: Expression) -> tuple[Expression, ...]:
    if isinstance(expression, Repetition):
        return (expression.part,)
    return expression.parts if isinstance(expression, Concatenation | Alternatives) else ()


def leaves(expression: Expression) -> Iterator[Expression]:
    pending = [expression]
    while pending:
        if parts := parts_of(each := pending.pop()):
            pending += parts
        else:
            yield each


def parse(text: str, token_id: Callable[[str], int | None]) -> dict[str, Expression]:
    """Returns the rules by their names. Raises ValueError with the cause."""
    rules = _Parser(text, token_id).rules()
    used = [leaf.name for rule in rules.values() for leaf in leaves(rule) if isinstance(leaf, Reference)]
    if missing := [name for name in ["root", *used] if name not in rules]:
        raise ValueError(f"rule {missing[0]!r} not found")
    return rules


class _Parser:
    def __init__(self, text: str, token_id: Callable[[str], int | None]) -> None:
        self._text, self._token_id, self._at = text, token_id, 0

    def rules(self) -> dict[str, Expression]:
        rules = {}
        while self._take(_SPACE_AND_LINES) and self._at < len(self._text):
            name = self._expect(f"({_NAME}){_SPACE}::={_SPACE_AND_LINES}", "a rule's name and ::=")[1]
            rules[name] = self._alternatives(_SPACE)
            self._expect(r"[\r\n]|\Z", "the end of the line")
        return rules

    def _alternatives(self, space: str) -> Expression:
        """A line break is space only inside parentheses and after a bar. Elsewhere it ends the rule."""
        parts = [self._series(space)]
        while self._take(rf"\|{_SPACE_AND_LINES}"):
            parts.append(self._series(space))
        return parts[0] if len(parts) == 1 else Alternatives(tuple(parts))

    def _series(self, space: str) -> Expression:
        parts: list[Expression] = []
        while self._take(space):
            if parts and (counts := self._counts(space)):
                parts[-1] = Repetition(parts[-1], *counts) if counts[1] != 0 else Concatenation(())
            elif item := self._item():
                parts.append(item)
            else:
                break
        return parts[0] if len(parts) == 1 else Concatenation(tuple(parts))

    def _counts(self, space: str) -> tuple[int, int | None] | None:
        if sign := self._take("[*+?]"):
            return _COUNTS[sign[0]]
        if not self._take(r"\{"):
            return None
        counts = self._expect(rf"{space}([0-9]+){space}(,{space}([0-9]*){space})?\}}", "{m}, {m,} or {m,n}")
        least, most = int(counts[1]), int(counts[3]) if counts[3] else None
        if most is not None and most < least:
            raise self._error("a repetition's second number to be the larger")
        return least, most if counts[2] else least

    def _item(self) -> Expression | None:
        if self._take('"'):
            characters = []
            while not self._take('"'):
                point = self._character()
                characters.append(Characters(((point, point),)))
            return characters[0] if len(characters) == 1 else Concatenation(tuple(characters))
        if opening := self._take(r"\[\^?"):
            return self._set(negated="^" in opening[0])
        if self._take(r"\("):
            group = self._alternatives(_SPACE_AND_LINES)
            self._expect(r"\)", "a closing parenthesis")
            return group
        if self._take(r"\."):
            return Characters(_others(()))
        if token := self._take(r"(!?)(<\[([0-9]+)\]>|<[^>]*>)"):
            if (id := int(token[3]) if token[3] else self._token_id(token[2])) is None:
                raise ValueError(f"{token[2]} is not one of the model's tokens")
            return TokenId(id, bool(token[1]))
        return Reference(name[0]) if (name := self._take(_NAME)) else None

    def _set(self, negated: bool) -> Expression:
        ranges = []
        while not self._take(r"\]"):
            first = self._character(in_set=True)
            ranges.append((first, self._character(in_set=True) if self._take(r"-(?!\])") else first))
        if not ranges:  # To llama.cpp, [] and [^] are the empty text.
            return Concatenation(())
        return Characters(_others(ranges) if negated else _others(_others(ranges)))

    def _character(self, in_set: bool = False) -> int:
        written = self._expect(_CHARACTER, "a character, a known escape or a closing mark")[0]
        point = int(written[2:], 16) if written[2:] else ord(_ESCAPES.get(written[1:], written[-1]))
        if not in_set and (point > _LAST or _SURROGATES[0] <= point <= _SURROGATES[1]):
            raise self._error("a character that Unicode has")
        return point

    def _take(self, pattern: str) -> re.Match[str] | None:
        if match := re.compile(pattern).match(self._text, self._at):
            self._at = match.end()
        return match

    def _expect(self, pattern: str, what: str) -> re.Match[str]:
        if match := self._take(pattern):
            return match
        raise self._error(what)

    def _error(self, what: str) -> ValueError:
        line = self._text.count("\n", 0, self._at) + 1
        return ValueError(f"expected {what} in line {line}, at {self._text[self._at : self._at + 20]!r}")


def _others(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """The characters that are in none of the ranges."""
    others, start = [], 0
    for first, last in sorted([*ranges, _SURROGATES, (_LAST + 1, _LAST + 1)]):
        if first <= last and first <= _LAST + 1:
            others += [(start, first - 1)] * (start < first)
            start = max(start, last + 1)
    return tuple(others)
