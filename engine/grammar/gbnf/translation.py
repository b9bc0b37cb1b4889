"""Writes GBNF's rules as Lark's rules and terminals."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Mapping

from engine.grammar.gbnf.lexemes import LexemeSplitter, Occurrence, TooIntricateError
from engine.grammar.gbnf.simplification import regular_rules, simplified
from engine.grammar.gbnf.syntax import (
    FIRST_RULE,
    Alternatives,
    Characters,
    Concatenation,
    Expression,
    Reference,
    Repetition,
    TokenId,
    parse,
    parts_of,
)

_LARK = re.compile(r"(?m)^[ \t]*(%llguidance\b|start\s*:)")


def is_gbnf(grammar: str) -> bool:
    """A grammar that is neither GBNF nor Lark counts as GBNF."""
    return bool(FIRST_RULE.match(grammar)) or not _LARK.search(grammar)


def to_lark(grammar: str, token_id: Callable[[str], int | None], ends: Collection[int]) -> str:
    """`ends` are the tokens that end an answer. Raises ValueError with the cause."""
    rules = simplified(parse(grammar, token_id))
    regular, writer = regular_rules(rules), _Writer(rules, ends)
    if "root" in regular:  # The whole answer is one lexeme, so no lexemes can conflict.
        return writer.grammar({"root": writer.lexeme(rules["root"])}, regular)
    with contextlib.suppress(TooIntricateError, RecursionError):
        places = LexemeSplitter(rules, regular).places
        return writer.grammar({name: writer.in_lexemes(place) for name, place in places.items()}, regular)
    writer = _Writer(rules, ends)
    return writer.grammar({name: writer.in_characters(rule) for name, rule in rules.items()}, ())


class _Writer:
    """Writes the Lark text. Rules are numbered, since the case of a name matters in Lark and not in GBNF."""

    def __init__(self, rules: Mapping[str, Expression], ends: Collection[int]) -> None:
        self._ends = ends
        self._rules, self._numbers = rules, {name: number for number, name in enumerate(rules)}
        self._lexemes: dict[str, str] = {}

    def grammar(self, bodies: Mapping[str, str], regular: Iterable[str]) -> str:
        lines = [f"start: rule_{self._numbers['root']}"]
        lines += [f"rule_{self._numbers[name]}: {body}" for name, body in bodies.items()]
        lines += [f"{name}: {body}" for body, name in self._lexemes.items()]
        lines += [f"RULE_{self._numbers[name]}: {self._terminal(self._rules[name])}" for name in regular]
        return "\n".join(lines)

    def lexeme(self, expression: Expression) -> str:
        return self._lexemes.setdefault(self._terminal(expression), f"LEXEME_{len(self._lexemes)}")

    def in_lexemes(self, place: Occurrence) -> str:
        if place.is_lexical:
            return self.lexeme(place.expression)
        if isinstance(place.expression, Reference) and place.parts:
            return self.in_lexemes(place.parts[0])
        return self._joined(place.expression, map(self.in_lexemes, place.parts))

    def in_characters(self, expression: Expression) -> str:
        return self._joined(expression, map(self.in_characters, parts_of(expression)))

    def _terminal(self, expression: Expression) -> str:
        if isinstance(expression, Reference):
            return f"RULE_{self._numbers[expression.name]}"
        parts = parts_of(expression)
        if (
            isinstance(expression, Concatenation)
            and parts
            and all(isinstance(part, Characters) for part in parts)
        ):
            return f"/{''.join(_pattern(part) for part in parts if isinstance(part, Characters))}/"
        return self._joined(expression, map(self._terminal, parts))

    def _joined(self, expression: Expression, parts: Iterable[str]) -> str:
        """Returns the Lark for an expression, given the Lark for each of its parts."""
        match expression:
            case Characters():
                return f"/{_pattern(expression)}/"
            case TokenId(id, negated=True):  # An end token here would end the answer before the grammar.
                return f"<[^{','.join(map(str, sorted({id, *self._ends})))}]>"
            case TokenId(id):
                return f"<[{id}]>"
            case Reference(name):
                return f"rule_{self._numbers[name]}"
            case Repetition(_, least, most):
                return f"({''.join(parts)}{{{least},{'' if most is None else most}}})"
            case Alternatives():
                return f"({' | '.join(parts)})"
        return f"({' '.join(parts)})" if expression.parts else '""'


def _pattern(characters: Characters) -> str:
    def spelled(point: int) -> str:
        return chr(point) if point < 128 and chr(point).isalnum() else f"\\x{{{point:x}}}"

    match characters.ranges:
        case ():
            return r"[^\s\S]"
        case ((first, last),) if first == last:
            return spelled(first)
    return "[" + "".join(f"{spelled(first)}-{spelled(last)}" for first, last in characters.ranges) + "]"
