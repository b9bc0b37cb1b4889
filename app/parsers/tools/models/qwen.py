"""Qwen's XML tool calls (Qwen3-Coder, and 3.5 on): <function=...> around a <parameter=...> per argument."""

from app.parsers.tools.tagged_format import TaggedFormat

XML = TaggedFormat(
    template_patterns=("<tool_call>", "<function="),
    openings=("<tool_call>", "<function="),  # These models often leave out <tool_call>.
    lead="\n<function=",
    head="NAME>\n",
    before_key="<parameter=",
    before_value=">\n",
    after_value="\n</parameter>\n",
    tail="</function>\n</tool_call>",
    between="\n<tool_call>\n<function=",
    closing="</tool_call>",
    lead_pattern=r"\s*(?:<function=)?",
    head_pattern=r"([^<>\n]{1,256})>",
    key_pattern=r"\s*<parameter=([^<>\n]+)>\n?",
    tail_pattern=r"\s*(?:</function>\s*(?:</?tool_call>|<function=|\Z)|</tool_call>)",
    closing_pattern=r"\s*(?:</function>\s*)?(?:</tool_call>)?",
)
