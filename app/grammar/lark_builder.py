"""Helps to write the rules of a grammar in llguidance's dialect of Lark."""

import json
import re
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from llguidance import regex_to_lark

from app.grammar.schema_rules import check_size, json_rule, literal
from engine.errors import RequestError

ANY = "/(?s:.*)/"
_BUILD_SECONDS = 2.0  # of CPU time; with `$ref`, a small schema can expand into a vast grammar
_MARKER = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")


def either(choices: Iterable[str]) -> str:
    """An expression for any one of the choices. An empty choice makes the expression optional."""
    distinct = dict.fromkeys(choices)
    given = " | ".join(filter(None, distinct))
    return given and f"({given}){'?' * ('' in distinct)}"


def matching(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, '')}/"


def without(markers: Collection[str]) -> str:
    """A terminal for any text that contains none of the markers."""
    return f"({ANY} & ~({ANY} {either(map(literal, markers))} {ANY}))"


class LarkBuilder:
    """Collects one grammar's rules, within limits on size and time. Its methods return Lark expressions.

    A marker such as `<tool_call>` is matched by its token id if it is in `tokens`, and as text otherwise.
    """

    def __init__(self, tokens: Mapping[str, int], warnings: list[str]) -> None:
        self.rules: list[str] = []
        self.strict = False  # True while the current function's schema must be enforced in full.
        self._tokens = {text: token for text, token in tokens.items() if _MARKER.fullmatch(text)}
        self._warnings = warnings
        self._names: dict[str, str] = {}
        self._count = self._size = 0
        self._deadline = time.thread_time() + _BUILD_SECONDS

    def name(self) -> str:
        self._count += 1
        return f"part_{self._count}"

    def rule(self, body: str, attributes: str = "") -> str:
        """Adds a rule with this body, unless the grammar has one already, and returns the rule's name."""
        if attributes + body not in self._names:
            name = self._names[attributes + body] = self.name()
            self._add(f"{name}{attributes}: {body}")
        return self._names[attributes + body]

    def terminal(self, body: str) -> str:
        if f"/{body}" not in self._names:
            name = self._names[f"/{body}"] = self.name().upper()
            self._add(f"{name}: {body}")
        return self._names[f"/{body}"]

    def text(self, text: str) -> str:
        self._check_time()
        return " ".join(self._spell(part) for part in self._parts(text))

    def tokens_in(self, text: str) -> list[str]:
        return [part for part in self._parts(text) if part in self._tokens]

    def closed(self, terminal: str, closing: str) -> str:
        """`terminal`, then `closing`. The lexer is greedy, so a closing's leading text joins the terminal."""
        first, *rest = self._parts(closing)
        if first in self._tokens:
            return f"{self.terminal(terminal)} {self.text(closing)}"
        return " ".join([self.terminal(f"({terminal}) {literal(first)}"), *map(self._spell, rest)])

    def through(self, marker: str) -> str:
        """Any text up to and including the first `marker`, be that its own token or spelled out as text."""
        spelled = self.rule(self.terminal(f"{ANY} {literal(marker)}"), "[lazy]")
        if marker not in self._tokens:
            return spelled
        return either([spelled, f"{self.terminal(ANY)} {self.text(marker)}"])

    def json(self, schema: Mapping[str, Any]) -> str:
        self._check_time()
        return self.rule(json_rule(schema, self.strict, self._warnings))

    def unenforced(self, keywords: Collection[str]) -> None:
        for keyword in sorted(keywords):
            message = f"The keyword {json.dumps(keyword)} cannot be enforced in this model's tool calls."
            if self.strict:
                raise RequestError(f"{message} Remove it, or set strict to false.", param="tools")
            if message not in self._warnings:
                self._warnings.append(message)

    def _add(self, rule: str) -> None:
        self._size += len(rule)
        check_size(self._size)
        self.rules.append(rule)

    def _check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise RequestError(
                f"The tools' schemas take more than {_BUILD_SECONDS:g} s to turn into a grammar.",
                param="tools",
            )

    def _parts(self, text: str) -> list[str]:
        parts = [""]
        for part in _MARKER.split(text):
            if part in self._tokens:
                parts += [part, ""]
            else:
                parts[-1] += part
        return list(filter(None, parts))

    def _spell(self, part: str) -> str:
        return f"<[{self._tokens[part]}]>" if part in self._tokens else literal(part)
