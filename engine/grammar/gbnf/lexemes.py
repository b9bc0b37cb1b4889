"""Decides which parts of a grammar can be lexemes without changing the texts that it allows.

llguidance is fast inside a lexeme. But its lexer is greedy, and never ends a lexeme while any candidate can
take the next character, so `[a-z]+ "s"` as two lexemes matches nothing. Lexemes of one character are always
safe, and slow. This module starts with the largest lexemes, and splits those where the lexer could go wrong.

It finds such conflicts on an automaton with a state for each character of the grammar. The automaton does not
count repetitions or remember callers, so it allows more texts than the grammar and misses no conflict.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from engine.grammar.gbnf.syntax import (
    Alternatives,
    Characters,
    Concatenation,
    Expression,
    Reference,
    Repetition,
    parts_of,
)

_MOST_STEPS = 400_000  # This many steps take some tenths of a second.
_TOKEN = 1 << 0xFF  # No character begins with this byte, so it stands for any token.


class TooIntricateError(Exception):
    """The search for conflicts would take too long."""


@dataclass(eq=False, slots=True)
class Occurrence:
    """One use of an expression. A regular rule is written out wherever it is used."""

    expression: Expression
    parent: "Occurrence | None"
    parts: list["Occurrence"] = field(default_factory=list)
    is_lexical: bool = True  # whether it lies within one lexeme
    # These are the leaves that its text can begin and end with, and whether it can be empty.
    first: list["Occurrence"] = field(default_factory=list)
    last: list["Occurrence"] = field(default_factory=list)
    nullable: bool = False
    first_bytes: int = _TOKEN  # A leaf has a bit here for each byte that it can begin with.

    def split(self) -> Iterator["Occurrence"]:
        """Makes the parts separate lexemes. Yields this occurrence and the ancestors that this splits too."""
        place: Occurrence | None = self
        while place and place.is_lexical:
            place.is_lexical = False
            yield place
            place = place.parent


class LexemeSplitter:
    """Analyses one grammar. `places` has a tree of occurrences for each non-regular rule."""

    def __init__(self, rules: Mapping[str, Expression], regular: Collection[str]) -> None:
        self._rules, self._regular, self._steps = rules, regular, 0
        # The leaves that can follow a leaf, each with the concatenation or repetition that links the two.
        self._next: dict[Occurrence, list[tuple[list[Occurrence], Occurrence]]] = defaultdict(list)
        self._callers: dict[str, list[Occurrence]] = defaultdict(list)
        self.places = {name: self._place(rules[name], None) for name in rules if name not in regular}
        self._ends = {leaf: name for name, place in self.places.items() for leaf in place.last}
        # This occurrence stands for entering or leaving a rule.
        self._between = Occurrence(Concatenation(()), None, is_lexical=False)
        self._moves: dict[Occurrence, list[tuple[Occurrence, Occurrence]]] = {}
        self._split_conflicts(self._rivals())

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise TooIntricateError

    def _place(self, expression: Expression, parent: Occurrence | None) -> Occurrence:
        place = Occurrence(expression, parent)
        is_inlined = isinstance(expression, Reference) and expression.name in self._regular
        inner = [self._rules[expression.name]] if isinstance(expression, Reference) and is_inlined else []
        parts = place.parts = [self._place(part, place) for part in inner or parts_of(expression)]
        if isinstance(expression, Concatenation):
            place.nullable = True
            for part in parts:
                self._link(place.last, part.first, place)
                place.first += part.first if place.nullable else []
                place.last = place.last + part.last if part.nullable else part.last
                place.nullable &= part.nullable
        elif isinstance(expression, Alternatives | Repetition) or is_inlined:
            place.first = [leaf for part in parts for leaf in part.first]
            place.last = [leaf for part in parts for leaf in part.last]
            place.nullable = any(part.nullable for part in parts)
            if isinstance(expression, Repetition):
                place.nullable |= expression.least == 0
                self._loop(place, expression)
        else:
            place.first = place.last = [place]
            if isinstance(expression, Reference):
                self._callers[expression.name].append(place)
            if isinstance(expression, Characters):
                self._spend(len(expression.ranges))
                place.first_bytes = _first_bytes(expression)
            else:
                list(place.split())
        self._spend(3 + (len(place.first) + len(place.last)) // 8)
        return place

    def _loop(self, place: Occurrence, repetition: Repetition) -> None:
        """Links a repetition's end to its start, but leaves out the steps that no text needs.

        In `([a-z]+ | tag)*`, two runs of letters in a row are also one run, so the run can stay a lexeme.
        """
        linked = set()
        pending = list(place.parts) if repetition.most is None and repetition.least <= 1 else []
        while pending:
            part = pending.pop()
            if isinstance(part.expression, Alternatives | Reference):
                pending += part.parts
            elif isinstance(part.expression, Repetition) and part.expression.most is None:
                self._spend(len(place.first))
                own = set(part.first)
                self._link(part.last, [leaf for leaf in place.first if leaf not in own], place)
                linked.update(part.last)
        if repetition.most != 1:
            self._link([leaf for leaf in place.last if leaf not in linked], place.first, place)

    def _link(self, leaves: list[Occurrence], following: list[Occurrence], owner: Occurrence) -> None:
        self._spend(len(leaves))
        for leaf in leaves:
            self._next[leaf].append((following, owner))

    def _moves_from(self, leaf: Occurrence) -> list[tuple[Occurrence, Occurrence]]:
        """Returns the characters and tokens that can follow a leaf, each with the owner of that step."""
        if leaf not in self._moves:
            self._moves[leaf] = self._reached(list(self._steps_from(leaf)))
        return self._moves[leaf]

    def _steps_from(self, leaf: Occurrence) -> Iterator[tuple[Occurrence | str, Occurrence]]:
        """Yields (next leaf, owner) pairs. A rule's name in place of a leaf means the end of that rule."""
        for following, owner in self._next[leaf]:
            yield from ((each, owner) for each in following)
        if leaf in self._ends:
            yield self._ends[leaf], self._between

    def _reached(
        self, pending: list[tuple[Occurrence | str, Occurrence]]
    ) -> list[tuple[Occurrence, Occurrence]]:
        """Follows the steps into rules and out of them, until each reaches a character or a token."""
        moves, seen = [], set()
        while pending:
            self._spend(1)
            if (step := pending.pop()) in seen:
                continue
            seen.add(step)
            target, owner = step
            if isinstance(target, str):
                pending += [each for caller in self._callers[target] for each in self._steps_from(caller)]
            elif isinstance(target.expression, Reference):
                called = self.places[target.expression.name]
                pending += [(leaf, self._between) for leaf in called.first]
                pending += [(target.expression.name, self._between)] * called.nullable
            else:
                moves.append((target, owner))
        return moves

    def _rivals(self) -> set[frozenset[Occurrence]]:
        """Returns sets of rivals: the owners of all the steps that one character can take after some text."""
        rivals: set[frozenset[Occurrence]] = set()
        seen: set[frozenset[Occurrence]] = set()
        pending = [self._reached([(leaf, self._between) for leaf in self.places["root"].first])]
        while pending:
            for moves in self._by_character(pending.pop()):
                rivals.add(frozenset(owner for _, owner in moves))
                if (state := frozenset(leaf for leaf, _ in moves)) not in seen:
                    seen.add(state)
                    pending.append([move for leaf in state for move in self._moves_from(leaf)])
                    self._spend(len(pending[-1]))
        return rivals

    def _by_character(
        self, moves: list[tuple[Occurrence, Occurrence]]
    ) -> Iterator[list[tuple[Occurrence, Occurrence]]]:
        """Groups the moves that the lexer cannot tell apart by their first byte."""
        alike: dict[int, list[tuple[Occurrence, Occurrence]]] = defaultdict(list)
        for move in moves:
            alike[move[0].first_bytes].append(move)
        classes = {_TOKEN * 2 - 1}
        for bits in alike:
            self._spend(len(classes))
            classes = {half for each in classes for half in (each & bits, each & ~bits) if half}
        for each in classes:
            if together := [move for bits, group in alike.items() if bits & each for move in group]:
                self._spend(len(together))
                yield together

    def _split_conflicts(self, rivals: set[frozenset[Occurrence]]) -> None:
        """If one step on a character begins a new lexeme, then all of its rivals must do so too."""
        among: dict[Occurrence, list[frozenset[Occurrence]]] = defaultdict(list)
        for owners in rivals:
            for owner in owners:
                among[owner].append(owners)
        pending = [owner for owner in among if not owner.is_lexical]
        while pending:
            for owners in among[pending.pop()]:
                if owners in rivals:
                    rivals.remove(owners)
                    pending += [place for owner in owners for place in owner.split()]


def _first_bytes(characters: Characters) -> int:
    bits = 0
    for first, last in characters.ranges:
        bits |= (2 << chr(last).encode()[0]) - (1 << chr(first).encode()[0])
    return bits
