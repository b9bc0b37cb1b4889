"""Inspects a function's parameter schema, which may be malformed, for the formats that are not plain JSON."""

import json
import re
from collections.abc import Mapping
from typing import Any

from app.grammar.lark_builder import ANY, matching
from app.grammar.schema_rewriting import checked_width, resolved

Schema = Mapping[str, Any]

TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
_MOST_STEPS = 1024  # References may form a loop.
_MOST_BRANCHES = 1 << 16  # Each pass through such a loop may list the same values again.
_HARMLESS = {"title", "description", "default", "examples", "type", "$defs"}  # safe to override in a merge
_COMBINING = {"allOf", "not", "if", "$ref"}
_OF_OBJECTS = {
    "patternProperties",
    "propertyNames",
    "minProperties",
    "maxProperties",
    "dependentRequired",
    "dependentSchemas",
}
_BEYOND = {
    "string": {"format"},
    "object": _OF_OBJECTS,
    "array": {"prefixItems", "contains", "uniqueItems"},
}


def part(schema: Schema, keyword: str, kind: type) -> Any:
    """The keyword's value, or an empty `kind` if the value is missing or of another type."""
    return schema[keyword] if isinstance(schema.get(keyword), kind) else kind()


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Expands a schema's unions and references into branches, each with one `type` and perhaps a `const`."""
    found: list[Schema] = []
    pending = [schema]
    for _ in range(_MOST_STEPS):
        if not pending:
            return found
        if len(found) > _MOST_BRANCHES:
            break
        each = pending.pop()
        each = dict(each) if isinstance(each, Mapping) else {}
        if (target := _referred(each.get("$ref"), root)) is not None:
            del each["$ref"]
            pending.append(_both(target, each))
        elif key := _union(each):
            options = [o if isinstance(o, Mapping) else {} for o in each.pop(key)[:_MOST_STEPS]]
            pending += [_both(each, option) for option in reversed(options)]
        elif values := [each["const"]] if "const" in each else part(each, "enum", list):
            found += [{"type": TYPES[type(value)], "const": value} for value in values]
        else:
            named = each["type"] if isinstance(each.get("type"), list) else [each.get("type")]
            kinds = [kind for kind in TYPES.values() if kind in named]
            kinds += ["null"] * bool(kinds and each.get("nullable") is True)
            found += [each | {"type": kind} for kind in kinds or TYPES.values()]
    return found + [{"type": kind, "$ref": ""} for kind in TYPES.values()]


def _both(first: Schema, second: Schema) -> Schema:
    """Merges two schemas. Where they disagree on a keyword, the first one's value is kept in an `allOf`."""
    lost = {
        key: first[key] for key in first if key not in _HARMLESS and first[key] != second.get(key, first[key])
    }
    return {**first, **second} | ({"allOf": [lost, {}]} if lost else {})


def _union(schema: Schema) -> str | None:
    single = ["allOf"] * (len(part(schema, "allOf", list)) == 1)
    return next((key for key in ("anyOf", "oneOf", *single) if part(schema, key, list)), None)


def _referred(reference: Any, root: Schema) -> Schema | None:
    target = resolved(reference, root) if isinstance(reference, str) else None
    return target if isinstance(target, Mapping) else None


def members(schema: Schema) -> list[tuple[str, Any, bool]]:
    """Each property's key and schema, and whether it is required."""
    checked_width(schema)
    required = dict.fromkeys(key for key in part(schema, "required", list) if isinstance(key, str))
    properties = part(schema, "properties", dict)
    return [(key, properties.get(key), key in required) for key in dict.fromkeys([*properties, *required])]


def json_only_keywords(branch: Schema) -> set[str]:
    """The keywords of a branch that only llguidance's JSON grammar could enforce."""
    return (_COMBINING | _BEYOND.get(branch["type"], set())) & branch.keys()


def standing_alone(schema: Schema, root: Schema) -> Schema:
    """Makes a subschema self-contained, by embedding `root` if the subschema has references."""
    if '"$ref": "#' not in json.dumps(schema):
        return schema
    joined = json.dumps({**schema, "$defs": {"root": root}})
    return dict(json.loads(joined.replace('"$ref": "#', '"$ref": "#/$defs/root')))


def string_terminal(branch: Schema) -> str:
    """A Lark terminal for a string without escapes, with the branch's pattern and length limits."""
    terminals = []
    if pattern := part(branch, "pattern", str):
        start = "" if pattern.startswith("^") else "(?s:.*)"
        end = "" if re.search(r"(?<!\\)\$$", pattern) else "(?s:.*)"
        terminals.append(matching(f"{start}(?:{pattern[not start : len(pattern) - (not end)]}){end}"))
    if "minLength" in branch or "maxLength" in branch:
        most = part(branch, "maxLength", int) if "maxLength" in branch else ""
        terminals.append(f"/(?s:.{{{part(branch, 'minLength', int)},{most}}})/")
    return " & ".join(terminals) or ANY


def declared(root: Schema) -> set[str]:
    """The names of a function's parameters."""
    return {key for each in branches(root, root) for key in part(each, "properties", dict)}


def allowed(key: str, root: Schema) -> list[Schema]:
    """The branches that a function's schema allows for the parameter `key`."""
    schemas = [
        part(each, "properties", dict).get(key, each.get("additionalProperties"))
        for each in branches(root, root)
        if each["type"] == "object"
    ]
    return branches({"anyOf": schemas}, root)
