"""gpt-oss's tool calls: a message whose header names a function. `HarmonyParser` parses the headers."""

from app.api.tools.json_calls import JsonFormat

HARMONY = JsonFormat(
    signs=(r"<\|channel\|>", r"<\|call\|>"),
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
    in_headers=True,
)
