"""Parts a model's thinking from its answer, as they arrive."""

from typing import Literal

OPEN, CLOSE = "<think>", "</think>"
Phase = Literal["undecided", "thinking", "answering"]


def phase_after(prompt_ending: str) -> Phase:
    """A chat template may open the thinking for the model, or close it to skip it."""
    ending = prompt_ending.rstrip()
    return "thinking" if ending.endswith(OPEN) else "answering" if ending.endswith(CLOSE) else "undecided"


class Reasoning:
    def __init__(self, phase: Phase) -> None:
        self._phase, self._held = phase, ""
        self._after_tag = phase == "thinking"  # where line breaks are only layout

    def add(self, text: str, last: bool) -> tuple[str, str]:
        """Thinking, and answer."""
        text, self._held, thought = self._held + text, "", ""
        if self._phase == "undecided":
            if text.lstrip().startswith(OPEN):
                text, self._phase, self._after_tag = text.lstrip()[len(OPEN) :], "thinking", True
            elif OPEN.startswith(text.lstrip()) and not last:
                text, self._held = "", text
            else:
                self._phase = "answering"
        if self._phase == "thinking":
            thought, closed, text = self._trim(text).partition(CLOSE)
            if closed:
                thought, self._phase, self._after_tag = thought.rstrip("\n"), "answering", True
            elif not last:
                begun = max(n for n in range(len(CLOSE)) if thought.endswith(CLOSE[:n]))
                sure = len(thought[: len(thought) - begun].rstrip("\n"))
                thought, self._held = thought[:sure], thought[sure:]
        return thought, self._trim(text)

    def _trim(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        return text
