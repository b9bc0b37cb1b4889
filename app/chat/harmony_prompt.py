"""Adapts tool schemas to gpt-oss's chat template, and adds a response format to its prompt."""

import json
from collections.abc import Mapping
from typing import Any

_DEVELOPER, _END = "<|start|>developer<|message|>", "<|end|>"
_KINDS = {"description": str, "properties": dict, "required": list, "oneOf": list, "enum": list}
_DEEPEST = 32  # The template calls itself for each level of a schema, and Python's stack is short.


def renderable(tool: dict[str, Any]) -> dict[str, Any]:
    """Strips from a tool what the template cannot render. One bad tool would fail the whole template."""
    function = tool["function"]
    return tool | {"function": function | {"parameters": _renderable(function.get("parameters"), 0)}}


def _renderable(schema: Any, depth: int) -> dict[str, Any]:
    if not isinstance(schema, dict) or depth > _DEEPEST:
        return {}
    kept: dict[str, Any] = {
        key: value for key, value in schema.items() if isinstance(value, _KINDS.get(key, object))
    }
    # Beside these keywords, the template joins a parameter's default to its text as a string.
    is_joined = depth == 1 and (kept.get("enum") or kept.get("oneOf"))
    if is_joined and not isinstance(kept.get("default", ""), str):
        kept["default"] = json.dumps(kept["default"], ensure_ascii=False)
    if "properties" in kept:
        kept["properties"] = {key: _renderable(part, depth + 1) for key, part in kept["properties"].items()}
    if "oneOf" in kept:
        kept["oneOf"] = [_renderable(part, depth + 1) for part in kept["oneOf"]]
    if "items" in kept:
        kept["items"] = _renderable(kept["items"], depth + 1)
    return kept


def with_response_format(prompt: str, schema: Mapping[str, Any], name: str = "response") -> str:
    """The rendered prompt with the schema at the end of its developer message, where gpt-oss expects it."""
    system, end, rest = prompt.partition(_END)
    if not end:
        return prompt
    instructions = ""
    if rest.startswith(_DEVELOPER):
        instructions, _, rest = rest.removeprefix(_DEVELOPER).partition(_END)
    shown = json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
    sections = [instructions.rstrip("\n"), "# Response Formats", f"## {name}", shown]
    return system + _END + _DEVELOPER + "\n\n".join(filter(None, sections)) + _END + rest
