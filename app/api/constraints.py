"""What a request demands of its answer, as a grammar in llguidance's dialect of Lark."""

from collections.abc import Mapping, Sequence

from app.api import reasoning
from app.api.conversation import Function
from app.api.schemas import Rules, json_rule, literal
from app.api.tools import ToolFormat
from engine.errors import RequestError

MAX_GRAMMAR_BYTES = 256 << 10


def call_rules(
    functions: Sequence[Function],
    format: ToolFormat,
    several: bool,
    markers: Mapping[str, int],
    warnings: list[str],
) -> Rules:
    calls, rules = [], []
    for index, function in enumerate(functions):
        head = f'{{"name": {literal(function.name)}, "{format.arguments}": '
        calls.append(f'{literal(head)} arguments{index} "}}"')
        schema = {"type": "object"} | (function.parameters or {"additionalProperties": False})
        rules.append(f"arguments{index}: {json_rule(schema, bool(function.strict), warnings)}")
    call = f"({' | '.join(calls)})"
    if format.anywhere:
        call = rf'{_marker(format.opening, markers)} "\n" {call} "\n" {_marker(format.closing, markers)}'
    return [f"answer: call {f'({literal(format.separator)} call)*' * several}", f"call: {call}", *rules]


def either(first: Rules, second: Rules) -> Rules:
    """`second` must be a single rule."""
    return [f"{first[0]} | other", *first[1:], second[0].replace("answer", "other", 1)]


def grammar(rules: Rules, phase: reasoning.Phase, markers: Mapping[str, int]) -> str:
    """A model that thinks first may think freely. `markers` are the tokenizer's added tokens."""
    start = ["start: answer"]
    if phase != "answering":
        thinking = r'thought "\n"~0..2'
        if phase == "undecided":
            thinking = f"({_marker(reasoning.OPEN, markers)} {thinking})?"
        thought = r"thought[lazy]: /(?s:.*)<\/think>/"
        if reasoning.CLOSE in markers:
            thought = f"thought: /(?s:.*)/ {_marker(reasoning.CLOSE, markers)}"
        start = [f"start: {thinking} answer", thought]
    text = "\n".join([*start, *rules])
    if len(text.encode()) > MAX_GRAMMAR_BYTES:
        raise RequestError(f"The schema, pattern or choices are larger than {MAX_GRAMMAR_BYTES >> 10} KiB.")
    return text


def _marker(text: str, markers: Mapping[str, int]) -> str:
    return f"<[{markers[text]}]>" if text in markers else literal(text)
