"""Turns structured output (a JSON schema, regex, choice or grammar) into Lark rules for llguidance."""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from app.grammar.schema_rewriting import enforceable
from app.protocol.structured_outputs import StructuredOutputs
from engine.errors import RequestError
from engine.grammar.matcher import nested

# White space is bounded, because a model that may write any amount can do so until it runs out of tokens.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_INDENTED = {"whitespace_pattern": r"\x0A[\x20\x09]{0,32}|\x20"}
# After each white space token a mask considers every optional property, so a wide object gets fewer indents.
_EVENLY_INDENTED, _WIDE = {"whitespace_pattern": r"\x0A(\x20\x20){0,4}|\x20"}, 100

MAX_GRAMMAR_BYTES = 256 << 10

Rules = list[str]  # Lark rules, of which the first is named `answer`


def check_size(size: int) -> None:
    if size > MAX_GRAMMAR_BYTES:
        raise RequestError(f"The schema, pattern or choices are larger than {MAX_GRAMMAR_BYTES >> 10} KiB.")


def check_schema_size(schema: Mapping[str, Any]) -> None:
    """Refuses a schema that is too large to walk. Half of it may be text that the grammar leaves out."""
    check_size(len(json.dumps(schema, ensure_ascii=False, separators=(",", ":"))) // 2)


def structure_rules(structure: StructuredOutputs, warnings: list[str]) -> Rules:
    check_size(sum(map(len, [structure.regex or "", structure.grammar or "", *(structure.choice or ())])))
    if structure.regex is not None:
        return [f"answer: /{regex_to_lark(structure.regex, '')}/"]
    if structure.grammar is not None:
        return [f"answer: {nested(structure.grammar)}"]
    if structure.choice is not None:
        return ["answer: " + " | ".join(map(literal, structure.choice))]
    schema = {"type": "object"} if structure.json_schema is None else structure.json_schema
    # One-line JSON forces more tokens but tempts the model to write `{}`, so it needs a required property.
    return [f"answer: {json_rule(schema, structure.strict, warnings, bool(schema.get('required')))}"]


def json_rule(schema: Mapping[str, Any], strict: bool, warnings: list[str], one_line: bool = True) -> str:
    """A Lark rule's body for a schema. An unenforceable keyword is a warning, or an error if `strict`."""
    check_schema_size(schema)
    schema, losses, width = enforceable(schema)
    if losses and strict:
        raise RequestError(f"In the schema, {losses[0]} cannot be enforced. Remove it, or turn strict off.")
    warnings += [f"In the schema, {loss} is not enforced." for loss in losses]
    layout = _ONE_LINE if one_line else _EVENLY_INDENTED if width > _WIDE else _INDENTED
    styled = {**schema, "x-guidance": {**layout, "coerce_one_of": True}}
    return "%json " + json.dumps(styled, ensure_ascii=False, separators=(",", ":"))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
