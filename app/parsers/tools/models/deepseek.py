"""DeepSeek's tool calls. V3 and R1 put the arguments in a code block, and V3.1 straight after the name."""

from dataclasses import replace

from app.parsers.tools.json_format import JsonFormat

_BEGIN, _SEPARATOR, _END, _BEGIN_ALL, _END_ALL = (
    f"<\uff5ctool▁{name}\uff5c>" for name in ("call▁begin", "sep", "call▁end", "calls▁begin", "calls▁end")
)

V3_1 = JsonFormat(
    template_patterns=(_BEGIN_ALL,),
    openings=(_BEGIN_ALL, _BEGIN),
    lead=_BEGIN,
    heads=(f"NAME{_SEPARATOR}",),
    tail=_END,
    between=_BEGIN,
    after=_END_ALL,
    closing=_END,
    lead_pattern=rf"\s*(?:{_BEGIN})?",
    head_pattern=rf"([^<\n]{{1,256}}){_SEPARATOR}\s*",
    closing_pattern=rf"\s*(?:```\s*)?(?:{_END}\s*)?(?:{_END_ALL})?",
)
V3 = replace(
    V3_1,
    template_patterns=(_BEGIN_ALL, "```json"),
    heads=(f"function{_SEPARATOR}NAME\n```json\n",),
    tail=f"\n```{_END}",
    between=f"\n{_BEGIN}",
    head_pattern=rf"function{_SEPARATOR}([^<\n]{{1,256}})\n\s*(?:```(?:json)?\s*)?",
)
