"""Proves that no value matches two branches of a `oneOf`. Only then can a grammar enforce it as a union."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

Node = dict[str, Any]

_MOST_STEPS = 300_000  # for all the proofs of one schema, which then take some tenths of a second
_DEEPEST = 8  # References may form a loop.
_KINDS = {"null", "boolean", "integer", "fraction", "string", "array", "object"}
_KIND_OF = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


class OneOfProver:
    """Checks the `oneOf`s in one schema, whose `$ref`s `resolve` follows. Any doubt counts as overlap."""

    def __init__(self, resolve: Callable[[str], Any]) -> None:
        self._resolve, self._steps = resolve, 0

    def is_exclusive(self, node: Node) -> bool:
        """Whether the branches of the node's `oneOf` cannot overlap, given the keywords beside it."""
        beside = {key: value for key, value in node.items() if key != "oneOf"}
        branches = [[beside, branch] for branch in node["oneOf"]]
        return all(self._is_empty([*first, *second], 0) for first, second in self._candidate_pairs(branches))

    def _candidate_pairs(self, branches: list[list[Any]]) -> Iterator[tuple[list[Any], list[Any]]]:
        """Yields the pairs of branches that could overlap. Constants or a discriminator rule out most."""
        flat = [self._flattened(branch) or [] for branch in branches]
        tags = [[_values(parts) for parts in flat]]
        if flat and all(_kinds(parts) == {"object"} for parts in flat):
            for key in set.intersection(*map(_required, flat)):
                tags.append([_values(self._flattened(_members(parts, key)) or []) for parts in flat])
        groups = [list(range(len(branches)))]
        for values in (each for each in tags if None not in each):
            sharing: dict[Hashable, list[int]] = defaultdict(list)
            for index, own in enumerate(values):
                for value in own or ():
                    sharing[value].append(index)
            groups = min(groups, list(sharing.values()), key=lambda all: sum(len(each) ** 2 for each in all))
        for group in groups:
            yield from itertools.combinations([branches[index] for index in group], 2)

    def _flattened(self, schemas: Sequence[Any]) -> list[Node] | None:
        """The schemas, and all that their `$ref` and `allOf` include. None if any of them allows no value."""
        parts: dict[int, Node] = {}
        pending = list(schemas)
        while pending and self._steps < _MOST_STEPS:
            self._steps += 1
            if (each := pending.pop()) is False:
                return None
            if isinstance(each, dict) and id(each) not in parts:
                if each.get("not") in (True, {}):
                    return None
                parts[id(each)] = each
                self._steps += len(each) + sum(len(_listed(each, key)) for key in ("enum", "required"))
                pending += _listed(each, "allOf")
                if isinstance(each.get("$ref"), str):
                    pending.append(self._resolve(each["$ref"]))
        return list(parts.values())

    def _is_empty(self, schemas: Sequence[Any], depth: int) -> bool:
        """Whether it is certain that no value fits all of the schemas."""
        parts = self._flattened(schemas)
        if parts is None:
            return True
        if depth > _DEEPEST or self._steps >= _MOST_STEPS:
            return False
        kinds, values = _kinds(parts), _values(parts)
        if values is not None:
            if not any(kind in kinds and _is_within(kind, value, parts) for kind, value in values):
                return True
            kinds &= {kind for kind, _ in values}
        if all(self._has_none(kind, parts, depth) for kind in kinds):
            return True
        for part, keyword in itertools.product(parts, ("anyOf", "oneOf")):
            if options := _listed(part, keyword):
                rest = [_without(each, keyword if each is part else "") for each in parts]
                return all(self._is_empty([*rest, option], depth + 1) for option in options)
        return False

    def _has_none(self, kind: str, parts: list[Node], depth: int) -> bool:
        if kind == "object":
            return any(self._is_empty(_members(parts, key), depth + 1) for key in sorted(_required(parts)))
        least, most = _bounds(kind, parts)
        if kind == "array" and 0 < least <= most:
            places = range(int(min(least, _DEEPEST)))
            return any(self._is_empty([_item(part, at) for part in parts], depth + 1) for at in places)
        return least > most


def _listed(node: Node, keyword: str) -> list[Any]:
    return node[keyword] if isinstance(node.get(keyword), list) else []


def _without(node: Node, keyword: str) -> Node:
    """Copies a flattened schema without `keyword`, and without the `allOf` and `$ref` already followed."""
    return {key: value for key, value in node.items() if key not in (keyword, "allOf", "$ref")}


def _kinds(parts: list[Node]) -> set[str]:
    kinds = set(_KINDS)
    for named in (part["type"] for part in parts if "type" in part):
        names = set(map(str, named if isinstance(named, list) else [named]))
        kinds &= names | ({"integer", "fraction"} if "number" in names else set())
    return kinds


def _values(parts: list[Node]) -> set[tuple[str, Any]] | None:
    """The values that every `const` and `enum` among the parts allows, or None if the parts have neither."""
    lists = [[part["const"]] for part in parts if "const" in part]
    lists += [part["enum"] for part in parts if isinstance(part.get("enum"), list)]
    return set.intersection(*({_comparable(value) for value in each} for each in lists)) if lists else None


def _comparable(value: Any) -> tuple[str, Any]:
    """Pairs a value with its JSON type. In JSON Schema, 1 equals 1.0 but does not equal true."""
    kind = _KIND_OF.get(type(value)) or ("fraction" if value % 1 else "integer")
    if isinstance(value, dict):
        return kind, frozenset((key, _comparable(each)) for key, each in value.items())
    return kind, tuple(map(_comparable, value)) if isinstance(value, list) else value


def _is_within(kind: str, value: Any, parts: list[Node]) -> bool:
    least, most = _bounds(kind, parts)
    size = len(value) if kind in ("string", "array") else value if kind in ("integer", "fraction") else 0
    return bool(least <= size <= most)


def _bounds(kind: str, parts: list[Node]) -> tuple[float, float]:
    """The inclusive range of a number, or of the length of a string or an array."""

    def given(keyword: str) -> list[float]:
        return [part[keyword] for part in parts if type(part.get(keyword)) in (int, float)]

    def exclusive(keyword: str, towards: float) -> list[float]:
        """From 2**52 on a bound stays inclusive, since the next float could skip over valid integers."""
        return [math.nextafter(each, towards) if abs(each) < 2**52 else each for each in given(keyword)]

    lows: list[float] = []
    highs: list[float] = []
    if kind in ("integer", "fraction"):
        lows = given("minimum") + exclusive("exclusiveMinimum", math.inf)
        highs = given("maximum") + exclusive("exclusiveMaximum", -math.inf)
    elif counted := {"string": "Length", "array": "Items"}.get(kind):
        lows, highs = given(f"min{counted}"), given(f"max{counted}")
    return max(lows, default=-math.inf), min(highs, default=math.inf)


def _required(parts: list[Node]) -> set[str]:
    return {key for part in parts for key in _listed(part, "required") if isinstance(key, str)}


def _members(parts: list[Node], key: str) -> list[Any]:
    """The schemas that an object's value under this key must fit."""
    members = []
    for part in parts:
        if isinstance(named := part.get("properties"), dict) and key in named:
            members.append(named[key])
        elif "patternProperties" not in part:
            members.append(part.get("additionalProperties"))
    return members


def _item(part: Node, at: int) -> Any:
    first = _listed(part, "prefixItems") or _listed(part, "items")
    return first[at] if at < len(first) else part.get("items")
