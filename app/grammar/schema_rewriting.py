"""Rewrites a JSON schema into one that llguidance accepts, and lists the keywords that go unenforced."""

import json
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from itertools import groupby
from typing import Any
from urllib.parse import unquote

from app.grammar.one_of_overlap import OneOfProver
from app.grammar.regex_dialect import loosened
from engine.errors import RequestError

Schema = dict[str, Any]

_MOST_LOSSES, _LONGEST_PLACE = 64, 200
_MOST_OPTIONAL = 600  # optional properties in a row; each mask considers all, and llguidance limits that
_LARGEST = 10**18  # the largest magnitude of a numeric bound
_NAMED_PARTS = ("properties", "patternProperties")
_PARTS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
# These are the keywords that llguidance refuses, each with the values for which dropping it loses nothing.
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
_ANNOTATIONS = {"title", "description", "examples", "default", "$comment"}


def enforceable(schema: Mapping[str, Any]) -> tuple[Schema, list[str], int]:
    """Returns the new schema, the unenforced keywords, and the most optional properties in a row.

    Only subschemas are visited, so a property's name or a constant may look like a keyword.
    """
    root: Schema = json.loads(json.dumps(schema))
    losses: list[str] = []
    keys, width = _PropertyNames(root), 0
    overlapping = set(map(id, _overlapping(root)))  # This must precede the dropping of keywords.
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
    """Yields the nodes whose `oneOf` branches may overlap. A grammar treats `oneOf` as `anyOf`."""
    prover = OneOfProver(lambda reference: resolved(reference, root))
    for _, node in _nodes(root):
        if isinstance(node.get("oneOf"), list) and not prover.is_exclusive(node):
            yield node


def _nodes(root: Schema) -> Iterator[tuple[str, Schema]]:
    """Yields each subschema once, with its path. The caller may edit a node before its children are read."""
    places: list[tuple[str, Any]] = [("#", root)]
    seen: set[int] = set()
    for place, node in places:  # The list grows, since references may chain deeper than Python recurses.
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            place = place if len(place) <= _LONGEST_PLACE else f"...{place[-_LONGEST_PLACE:]}"
            yield place, node
            places += _parts(node, place, root)


def checked_width(node: Mapping[str, Any]) -> int:
    """Returns the length of the node's longest run of optional properties, and refuses too long a run."""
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
    """Follows a `$ref`. It returns None for a broken reference, which llguidance will report."""
    start, *steps = unquote(reference).split("/")
    node: Any = root if start == "#" else None
    try:
        for step in steps:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return node


class _PropertyNames:
    """Rewrites each `propertyNames` once, behind a `$ref`, since copies would inflate the schema."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._rewritten: dict[int, tuple[Any, Schema | None]] = {}  # Holding the original reserves its id.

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


def _rewrite(node: Schema, keys: _PropertyNames) -> None:
    """Replaces keywords that llguidance refuses with equivalent keywords that it accepts."""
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
    """Restates `propertyNames` in other keywords. Returns {} if any key is allowed, or None if it cannot."""
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return None
    match [(keyword, value) for keyword, value in names.items() if keyword not in {"type", *_ANNOTATIONS}]:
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
    """Removes the keywords that llguidance refuses, and yields those that constrained the value."""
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
    """llguidance can count an object's properties only if none of the named properties is optional."""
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
            if (bound > 0) == keyword.endswith("aximum"):  # A tighter bound keeps the output valid.
                node[keyword] = _LARGEST if bound > 0 else -_LARGEST
            else:
                del node[keyword]
                yield keyword
    if isinstance(step := node.get("multipleOf"), float) and len(f"{Decimal(repr(step)):f}") > 11:
        del node["multipleOf"]
        yield "multipleOf"
