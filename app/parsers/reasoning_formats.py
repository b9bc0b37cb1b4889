"""Each model family's reasoning markers: how to detect them in a template, and count the tokens inside."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

# A model is "undecided" at the start of its output if it may still open its reasoning.
Phase = Literal["undecided", "thinking", "answering"]


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    """One family's reasoning markers. The output parser, the grammar and the thinking budget all use them."""

    opening: str
    closing: str
    anywhere: bool = True  # If False, reasoning opens only at the start, as the markers are ordinary text.
    layout: tuple[str, ...] = ()  # markup that is neither reasoning nor answer, and is stripped
    after: str = ""  # the text that must follow `closing`
    before_answer: tuple[str, ...] = ("",)  # the headers, one of which must precede the answer

    @property
    def markup(self) -> str:
        return "".join([self.opening, self.closing, *self.layout])

    def phase_after(self, prompt: str, begun: str = "") -> Phase:
        """Finds if the prompt opened or closed the reasoning. `begun` is the client's start of the answer."""
        ending = prompt.rstrip()[-len(begun.rstrip()) - len(self.markup) :]
        if begun.strip():
            return "thinking" if ending.rfind(self.opening) > ending.rfind(self.closing) else "answering"
        if ending.endswith(self.opening):
            return "thinking"
        return "answering" if ending.endswith(self.closing) else "undecided"


THINK = ReasoningFormat("<think>", "</think>", anywhere=False)
MISTRAL = ReasoningFormat("[THINK]", "[/THINK]")
GEMMA = ReasoningFormat("<|channel>thought", "<channel|>")
HARMONY = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    layout=(
        "<|start|>assistant",
        *(f"<|channel|>{channel}" for channel in ("analysis", "commentary", "final")),
        *(f"{space}<|constrain|>{kind}" for space in ("", " ") for kind in ("json", "JSON")),
        "<|message|>",
        "<|return|>",
    ),
    after="<|start|>assistant",
    before_answer=("<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
)

# The keys are vLLM's names for `reasoning_parser`.
PARSERS = {
    **dict.fromkeys(["deepseek_r1", "deepseek_v3", "glm45", "qwen3"], THINK),
    "gemma4": GEMMA,
    "mistral": MISTRAL,
    "openai_gptoss": HARMONY,
}


def recognise(template: str, parser: str = "auto") -> ReasoningFormat | None:
    if parser != "auto":
        return PARSERS.get(parser)
    signs = {"<|channel|>": HARMONY, "<channel|>": GEMMA, "[THINK]": MISTRAL, "</think>": THINK}
    return next((thinking for sign, thinking in signs.items() if sign in template), None)


def count_reasoning_tokens(
    tokens: Sequence[int], token_bytes: Callable[[int], bytes], thinking: ReasoningFormat | None, phase: Phase
) -> int:
    """Counts the tokens that start between the reasoning markers. The output starts in `phase`."""
    if not thinking or (phase == "answering" and not thinking.anywhere):
        return 0
    spellings = list(map(token_bytes, tokens))
    starts = list(accumulate(map(len, spellings), initial=0))[:-1]
    opening, closing = re.escape(thinking.opening), re.escape(thinking.closing)
    openings = [r"\A" if phase == "thinking" else rf"\A\s*{opening}", *[opening] * thinking.anywhere]
    thoughts = re.finditer(
        rf"(?s)(?:{'|'.join(openings)})(.*?)(?:{closing}|\Z)".encode(), b"".join(spellings)
    )
    return sum(bisect_left(starts, each.end(1)) - bisect_left(starts, each.start(1)) for each in thoughts)
