"""gpt-oss: a message whose header names a function, before or after its channel."""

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
    breaks=("<|call|>", "<|end|>"),
    head_pattern=r"([^\s<]{1,256})(?: ?(?:<\|channel\|>|<\|constrain\|>| )\w+){0,3} ?<\|message\|>\s*",
)
