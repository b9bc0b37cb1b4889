"""gpt-oss's tool calls: a message whose header names a function. `HarmonyParser` parses the headers."""

from app.parsers.tools.json_format import JsonFormat

HARMONY = JsonFormat(
    template_patterns=(r"<\|channel\|>", r"<\|call\|>"),
    openings=(" to=functions.",),
    preludes=("", "<|channel|>commentary"),
    heads=(
        "NAME<|channel|>commentary json<|message|>",
        "NAME<|channel|>commentary <|constrain|>json<|message|>",
        "NAME <|constrain|>json<|message|>",
    ),
    between="",
    ends=("<|call|>",),
    closing="<|end|>",
    is_harmony=True,
)
