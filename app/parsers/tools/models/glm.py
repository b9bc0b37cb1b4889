"""GLM's tool calls: a name, then <arg_key> and <arg_value> tags, with no line breaks from GLM-4.7 on."""

from dataclasses import replace

from app.parsers.tools.tagged_format import TaggedFormat

GLM_4_7 = TaggedFormat(
    template_patterns=("<tool_call>", "<arg_key>"),
    openings=("<tool_call>",),
    head="NAME",
    before_key="<arg_key>",
    before_value="</arg_key><arg_value>",
    after_value="</arg_value>",
    tail="</tool_call>",
    between="<tool_call>",
    ends=("<|observation|>",),
    head_pattern=r"([^<\n]{1,256})",
    key_pattern=r"\s*<arg_key>([^<\n]+)</arg_key>\s*<arg_value>",
    tail_pattern=r"\s*</tool_call>",
    remnant_pattern=r"\s*(?:<arg_|<tool_call>|[^<\n]*</arg_key>)",
    closing="</tool_call>",
    closing_pattern=r"\s*(?:</tool_call>)?",
)
GLM_4_5 = replace(
    GLM_4_7,
    template_patterns=("<tool_call>", r"</arg_key>(\n|\\n)"),
    preludes=("", "\n"),
    head="NAME\n",
    before_value="</arg_key>\n<arg_value>",
    after_value="</arg_value>\n",
    between="\n<tool_call>",
)
