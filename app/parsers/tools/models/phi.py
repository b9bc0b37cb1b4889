"""Phi-4-mini's tool calls: a JSON list in its own tags, or after "functools" with vLLM's template."""

from app.parsers.tools.json_format import JsonFormat

PHI_4_MINI = JsonFormat(
    template_patterns=(r"<\|/tool\|>|functools\[",),
    openings=("<|tool_call|>", "functools["),
    lead="[",
    heads=('{"name": "NAME", "arguments": ',),
    tail="}",
    between=", ",
    after="]<|/tool_call|>",
    wrapped=True,
    closing="<|/tool_call|>",
    lead_pattern=r"\s*(?:\[\s*)?",
    closing_pattern=r"\s*(?:\]\s*)?(?:<\|/tool_call\|>)?",
    next_pattern=r",\s*",
)
