"""Llama's tool calls, from 3.1 on: bare JSON objects in place of the answer."""

from app.parsers.tools.json_format import JsonFormat

LLAMA_3 = JsonFormat(
    template_patterns=("ipython",),
    openings=(),
    preludes=("", "<|python_tag|>"),
    heads=('{"name": "NAME", "parameters": ',),
    tail="}",
    between="; ",
    ends=("<|eom_id|>",),
    wrapped=True,
    lead_pattern=r"\s*(?:<\|python_tag\|>\s*)?",
    closing_pattern=r"[\s;]*",
    next_pattern=r"(?:<\|python_tag\|>\s*)?",
)
