"""Rewrites a JSON schema into one that llguidance takes, and says what that loses."""

import json
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from itertools import groupby
from typing import Any
from urllib.parse import unquote

from app.api.one_of import Prover
from app.api.patterns import loosened
from engine.errors import RequestError

Schema = dict[str, Any]

_MOST_LOSSES, _LONGEST_PLACE = 64, 200
_MOST_OPTIONAL = 600  # in a row; a mask weighs them all, and somewhat more exceed what llguidance allows it
_LARGEST = 10**18  # of the bounds on a number
_NAMED_PARTS = ("properties", "patternProperties")
_PARTS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
# With the values that ask for nothing.
_UNENFORCED: dict[str, tuple[Any, ...]] = {
    "not": (False,),
    "if": (),
    "then": (True, {}),
    "else": (True, {}),
    "uniqueItems": (False,),
    "contains": (),
    "minContains": (0,),
    "maxContains": (),
    "propertyNames": (True, {}),
    "dependencies": ({},),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
    "unevaluatedItems": (True, {}),
    "unevaluatedProperties": (True, {}),
    "$dynamicRef": (),
    "$recursiveRef": (),
}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_ANY_TEXT = {"unknown", "password", "binary"}
_REMARKS = {"title", "description", "examples", "default", "$comment"}


def enforceable(schema: Mapping[str, Any]) -> tuple[Schema, list[str], int]:
    """The new schema, the losses, and the width of its widest object.

    Only places that hold a schema are visited, so a property or a constant may look like a keyword.
    """
    root: Schema = json.loads(json.dumps(schema))
    losses: list[str] = []
    keys, width = _Keys(root), 0
    overlapping = set(map(id, _overlapping(root)))  # The proofs need the keywords that are dropped.
    for place, node in _nodes(root):
        width = max(width, checked_width(node))
        _rewrite(node, keys)
        lost = ["oneOf"] * (id(node) in overlapping) + list(_drop(node))
        losses += [f"{each} at {place}" for each in lost]
    if len(losses) > _MOST_LOSSES:
        losses[_MOST_LOSSES:] = [f"a rest of {len(losses) - _MOST_LOSSES} keywords"]
    return root, losses, width


def has_overlapping_one_of(schema: Mapping[str, Any]) -> bool:
    return any(_overlapping(dict(schema)))


def _overlapping(root: Schema) -> Iterator[Schema]:
    """The nodes whose `oneOf` a grammar cannot enforce, since it allows any value of any branch."""
    prover = Prover(lambda reference: resolved(reference, root))
    for _, node in _nodes(root):
        if isinstance(node.get("oneOf"), list) and not prover.is_exclusive(node):
            yield node


def _nodes(root: Schema) -> Iterator[tuple[str, Schema]]:
    """Each schema within the root once, with its place. A node may be changed before its parts are found."""
    places: list[tuple[str, Any]] = [("#", root)]
    seen: set[int] = set()
    for place, node in places:  # which grows: references may chain further than Python recurses
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            place = place if len(place) <= _LONGEST_PLACE else f"...{place[-_LONGEST_PLACE:]}"
            yield place, node
            places += _parts(node, place, root)


def checked_width(node: Mapping[str, Any]) -> int:
    """The most optional properties that it has in a row."""
    named, required = node.get("properties"), node.get("required")
    needed = set(map(str, required)) if isinstance(required, list) else set()
    runs = groupby(named if isinstance(named, dict) else (), needed.__contains__)
    names = max((list(run) for is_needed, run in runs if not is_needed), key=len, default=[])
    if len(names) > _MOST_OPTIONAL:
        raise RequestError(
            f"The schema has {len(names)} optional properties in a row, from {names[0][:64]!r} on, "
            f"and at most {_MOST_OPTIONAL} can be enforced. Require some, or group them in objects."
        )
    return len(names)


def _parts(node: Schema, place: str, root: Schema) -> Iterator[tuple[str, Any]]:
    for keyword in _NAMED_PARTS:
        if isinstance(named := node.get(keyword), dict):
            yield from ((f"{place}/{keyword}/{name}", part) for name, part in named.items())
    for keyword in _PARTS:
        if isinstance(parts := node.get(keyword), list):
            yield from ((f"{place}/{keyword}/{index}", part) for index, part in enumerate(parts))
        elif parts:
            yield f"{place}/{keyword}", parts
    if isinstance(reference := node.get("$ref"), str):
        yield reference, resolved(reference, root)


def resolved(reference: str, root: Mapping[str, Any]) -> Any:
    """None for a reference that leads nowhere, which llguidance will name."""
    start, *steps = unquote(reference).split("/")
    node: Any = root if start == "#" else None
    try:
        for step in steps:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return node


class _Keys:
    """Each `propertyNames` is rewritten once and referred to, or a shared one would multiply the schema."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._rewritten: dict[int, tuple[Any, Schema | None]] = {}  # with the original, which keeps its id

    def allowing(self, names: Any) -> Schema | None:
        if isinstance(names, dict) and isinstance(names.get("$ref"), str) and len(names) == 1:
            names = resolved(names["$ref"], self._root)
        if id(names) not in self._rewritten:
            if keys := _as_keys(names):
                name = f"x-keys-{len(self._rewritten)}"
                self._root[name] = keys | {"additionalProperties": False}
                keys = {"$ref": f"#/{name}"}
            self._rewritten[id(names)] = names, keys
        return self._rewritten[id(names)][1]


def _rewrite(node: Schema, keys: _Keys) -> None:
    """Says in other words what llguidance can enforce in those."""
    if node.get("not") in (True, {}):  # zod's `never` and `undefined`
        del node["not"]
        node["allOf"] = [False]
    names, others = keys.allowing(node.get("propertyNames")), node.get("allOf", [])
    if names is not None and isinstance(others, list):
        del node["propertyNames"]
        if names:
            node["allOf"] = [*others, names]
    if (format := node.get("format")) in ("uuid1", "uuid3", "uuid4", "uuid5") and "pattern" not in node:
        pattern = f"^H{{8}}-H{{4}}-{format[-1]}H{{3}}-[89ab]H{{3}}-H{{12}}$"
        node |= {"format": "unknown", "pattern": pattern.replace("H", "[0-9a-f]")}


def _as_keys(names: Any) -> Schema | None:
    """The keywords that allow the keys which `propertyNames` does: none for any key. None if none do."""
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return None
    match [(keyword, value) for keyword, value in names.items() if keyword not in {"type", *_REMARKS}]:
        case []:
            return {}
        case [("const", str(key))]:
            return {"properties": {key: True}}
        case [("enum", list(keys))]:
            return {"properties": {key: True for key in keys if isinstance(key, str)}}
        case [("pattern", str(pattern))] if loosened(pattern) == (pattern, None):
            return {"patternProperties": {pattern: True}}
    return None


def _drop(node: Schema) -> Iterator[str]:
    """Removes what llguidance refuses, and names those parts of it that asked for something."""
    for keyword in [keyword for keyword in node if keyword in _UNENFORCED]:
        if node.pop(keyword) not in _UNENFORCED[keyword]:
            yield keyword
    if isinstance(format := node.get("format"), str) and format not in _FORMATS:
        del node["format"]
        kinds = node.get("type", "string")
        if format not in _ANY_TEXT and "string" in (kinds if isinstance(kinds, list) else [kinds]):
            yield f"the format {format[:_LONGEST_PLACE]}"
    if isinstance(node.get("pattern"), str):
        node["pattern"], lost = loosened(node["pattern"])
        if node["pattern"] is None:
            del node["pattern"]
        if lost:
            yield f"the {lost} in the pattern" if "pattern" in node else f"the pattern with a {lost}"
    yield from _drop_counts(node)
    yield from _drop_numbers(node)


def _drop_counts(node: Schema) -> Iterator[str]:
    """Properties can be counted only if none of the named ones is optional."""
    named, required = node.get("properties"), node.get("required", [])
    if not (isinstance(named, dict) and isinstance(required, list)):
        return
    if optional := named.keys() - map(str, required):
        if isinstance(least := node.pop("minProperties", 0), int) and least > len(required):
            yield "minProperties"
        if isinstance(most := node.pop("maxProperties", None), int) and (
            node.get("additionalProperties") is not False or most < len(required) + len(optional)
        ):
            yield "maxProperties"


def _drop_numbers(node: Schema) -> Iterator[str]:
    for keyword in [keyword for keyword in node if re.fullmatch("(m|exclusiveM)(in|ax)imum", keyword)]:
        if isinstance(bound := node[keyword], int | float) and abs(bound) > _LARGEST:
            if (bound > 0) == keyword.endswith("aximum"):  # a tighter bound keeps the answer valid
                node[keyword] = _LARGEST if bound > 0 else -_LARGEST
            else:
                del node[keyword]
                yield keyword
    if isinstance(step := node.get("multipleOf"), float) and len(f"{Decimal(repr(step)):f}") > 11:
        del node["multipleOf"]
        yield "multipleOf"
