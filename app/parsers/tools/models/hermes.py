"""Hermes tool calls, a JSON object in <tool_call> tags: Qwen2.5, Qwen3, SmolLM3, and the fallback format."""

from app.parsers.tools.json_format import JsonFormat

HERMES = JsonFormat(
    template_patterns=("<tool_call>",),
    openings=("<tool_call>",),
    heads=('\n{"name": "NAME", "arguments": ',),
    tail="}\n</tool_call>",
    between="\n<tool_call>",
    wrapped=True,
    closing="</tool_call>",
    closing_pattern=r"\s*(?:</tool_call>)?",
)
