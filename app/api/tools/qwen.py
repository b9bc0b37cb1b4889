"""Qwen3-Coder, and Qwen3.5 and later: <function=...> around a <parameter=...> for each argument."""

from app.api.tools.tagged_calls import TaggedFormat

XML = TaggedFormat(
    signs=("<tool_call>", "<function="),
    openings=("<tool_call>",),
    head="\n<function=NAME>\n",
    before_key="<parameter=",
    before_value=">\n",
    after_value="\n</parameter>\n",
    tail="</function>\n</tool_call>",
    between="\n<tool_call>",
    head_pattern=r"<function=([^>\n]{1,256})>",
    key_pattern=r"\s*<parameter=([^>\n]+)>\n?",
    tail_pattern=r"\s*(?:</function>(?:\s*</tool_call>)?|</tool_call>)",
)
