"""The ways in which models mark their thinking."""

from dataclasses import dataclass
from typing import Literal

Phase = Literal["undecided", "thinking", "answering"]


@dataclass(frozen=True, slots=True)
class Thinking:
    opening: str
    closing: str
    anywhere: bool = True  # else it opens only at the start, as its markers are also ordinary text
    layout: tuple[str, ...] = ()  # markup that is neither thought nor answer
    after: str = ""  # what must follow the closing
    before_answer: tuple[str, ...] = ("",)  # one of these must

    @property
    def markup(self) -> str:
        return "".join([self.opening, self.closing, *self.layout])

    def phase_after(self, prompt: str, begun: str = "") -> Phase:
        """A template may open the thinking, or close it to skip it. `begun` is the answer so far."""
        ending = prompt.rstrip()[-len(begun.rstrip()) - len(self.markup) :]
        if begun.strip():
            return "thinking" if ending.rfind(self.opening) > ending.rfind(self.closing) else "answering"
        if ending.endswith(self.opening):
            return "thinking"
        return "answering" if ending.endswith(self.closing) else "undecided"


THINK = Thinking("<think>", "</think>", anywhere=False)
MISTRAL = Thinking("[THINK]", "[/THINK]")
GEMMA = Thinking("<|channel>thought", "<channel|>")
HARMONY = Thinking(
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

# By vLLM's names for `reasoning_parser`.
PARSERS = {
    **dict.fromkeys(["deepseek_r1", "deepseek_v3", "glm45", "qwen3"], THINK),
    "gemma4": GEMMA,
    "mistral": MISTRAL,
    "openai_gptoss": HARMONY,
}


def recognise(template: str, parser: str = "auto") -> Thinking | None:
    if parser != "auto":
        return PARSERS.get(parser)
    signs = {"<|channel|>": HARMONY, "<channel|>": GEMMA, "[THINK]": MISTRAL, "</think>": THINK}
    return next((thinking for sign, thinking in signs.items() if sign in template), None)
