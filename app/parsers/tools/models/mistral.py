"""Mistral's tool calls: a JSON list in older models, and a name before the arguments in newer ones."""

from dataclasses import replace

from app.parsers.tools.json_format import JsonFormat

# Both formats parse both styles. They differ in what they write, and in their grammars.
NAMED = JsonFormat(
    template_patterns=(r"\[TOOL_CALLS\]", r"\[ARGS\]"),
    openings=("[TOOL_CALLS]",),
    heads=("NAME[ARGS]",),
    between="[TOOL_CALLS]",
    wrapped=True,
    lead_pattern=r"\s*(?:\[\s*)?",
    head_pattern=r"([^\[{\n]{1,256})(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*",
    closing_pattern=r"\s*\]?",
    next_pattern=r",\s*",
)
LISTED = replace(
    NAMED,
    template_patterns=(r"\[TOOL_CALLS\]",),
    lead="[",
    heads=('{"name": "NAME", "arguments": ',),
    tail="}",
    between=", ",
    after="]",
)
