"""Rewrites GBNF's rules so that more of them can be lexemes. The grammar allows the same texts as before."""

import contextlib
import graphlib
from collections.abc import Mapping
from dataclasses import replace

from engine.grammar.gbnf.syntax import (
    Alternatives,
    Concatenation,
    Expression,
    Reference,
    Repetition,
    TokenId,
    leaves,
)

_EMPTY = Concatenation(())


def simplified(rules: Mapping[str, Expression]) -> dict[str, Expression]:
    return _with_runs_lifted({name: _as_loop(name, rule) for name, rule in _used(rules).items()})


def _references(expression: Expression) -> set[str]:
    return {leaf.name for leaf in leaves(expression) if isinstance(leaf, Reference)}


def _used(rules: Mapping[str, Expression]) -> dict[str, Expression]:
    used, pending = {}, ["root"]
    while pending:
        if (name := pending.pop()) not in used:
            used[name] = rules[name]
            pending += sorted(_references(rules[name]))
    return used


def regular_rules(rules: Mapping[str, Expression]) -> list[str]:
    """Returns the rules that lead to no recursion and no token. Each can be a regular expression."""
    order = graphlib.TopologicalSorter({name: _references(rule) for name, rule in rules.items()})
    with contextlib.suppress(graphlib.CycleError):  # The rules outside the cycles still become ready.
        order.prepare()
    regular: list[str] = []
    while ready := order.get_ready():
        plain = [name for name in ready if not any(isinstance(leaf, TokenId) for leaf in leaves(rules[name]))]
        regular += plain
        order.done(*plain)
    return sorted(regular)


def _as_loop(name: str, rule: Expression) -> Expression:
    """Rewrites a tail-recursive rule, such as `ws ::= ([ ] ws)?`, as a repetition, which is far faster."""

    def parted(expression: Expression) -> tuple[list[Expression], list[Expression]]:
        """Returns the prefixes that end in the recursive reference, and the alternatives that do not."""
        match expression:
            case Reference(other) if other == name:
                return [_EMPTY], []
            case Repetition(part, 0, 1) if name in _references(part):
                return parted(Alternatives((part, _EMPTY)))
            case Alternatives(parts):
                halves = list(map(parted, parts))
                return [e for loops, _ in halves for e in loops], [e for _, exits in halves for e in exits]
            case Concatenation(parts) if parts and (ending := parted(parts[-1]))[0]:
                loop, *exits = (Concatenation((*parts[:-1], _either(half))) for half in ending if half)
                return [loop], [*exits]
        return [], [expression]

    if name not in _references(rule):
        return rule
    loops, exits = parted(rule)
    if not (loops and exits) or any(name in _references(each) for each in (*loops, *exits)):
        return rule
    return Concatenation((Repetition(_either(loops), 0, None), _either(exits)))


def _either(parts: list[Expression]) -> Expression:
    return parts[0] if len(parts) == 1 else Alternatives(tuple(parts))


def _with_runs_lifted(rules: Mapping[str, Expression]) -> dict[str, Expression]:
    """Inlines the run in `node ::= [^<]+ | tag` wherever `node` is used, so it stays a lexeme in `node*`."""
    regular, kept, lifted = set(regular_rules(rules)), dict(rules), dict[str, Expression]()

    def is_run(expression: Expression) -> bool:
        body = rules[expression.name] if isinstance(expression, Reference) else expression
        return isinstance(body, Repetition) and body.most is None and _references(expression) <= regular

    for name, rule in rules.items():
        if name not in regular and name != "root" and isinstance(rule, Alternatives):
            runs, others = list(filter(is_run, rule.parts)), [part for part in rule.parts if not is_run(part)]
            if len(runs) == 1 and others:
                kept[name], lifted[name] = _either(others), Alternatives((*runs, Reference(name)))

    def substituted(expression: Expression) -> Expression:
        match expression:
            case Reference(name):
                return lifted.get(name, expression)
            case Repetition(part):
                return replace(expression, part=substituted(part))
            case Concatenation(parts) | Alternatives(parts):
                return replace(expression, parts=tuple(map(substituted, parts)))
        return expression

    return {name: substituted(rule) for name, rule in kept.items()} if lifted else kept
