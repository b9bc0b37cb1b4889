"""Forces a model's reasoning to end once it has used the request's budget of reasoning tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tokenizers import Tokenizer

UNLIMITED = 1 << 31
_WINDOW = 32  # tokens, which is more than any marker takes
_LONGEST_CHARACTER = 4  # tokens


@dataclass(frozen=True, slots=True)
class ThinkingBudget:
    tokens: int
    opening: str  # The marker with which the answer may start to think. It is empty if the prompt has it.
    closing: str
    forced: tuple[int, ...]  # The tokens that end the thinking when the budget is spent.


class _State(NamedTuple):
    phase: Literal["undecided", "thinking", "closing", "answering"]
    tokens: int = 0  # the tokens so far in this phase
    recent: tuple[int, ...] = ()


class ThinkingTracker:
    """Tracks an answer's reasoning. Its state depends only on the tokens, not on drafts or restarts."""

    def __init__(self, budget: ThinkingBudget, tokenizer: Tokenizer) -> None:
        self._budget, self._tokenizer, self._followed = budget, tokenizer, 0
        self._state = _State("undecided") if budget.opening else self._thinking()

    def follow(self, tokens: Sequence[int], prompt_length: int) -> None:
        if self._state.phase != "answering":
            self._state = self._after(tokens[prompt_length + self._followed :])
            self._followed = len(tokens) - prompt_length

    @property
    def free_tokens(self) -> int:
        """How many of the next tokens are certain not to be forced."""
        state, budget = self._state, self._budget.tokens
        free = {"undecided": budget + 1, "thinking": max(0, budget - state.tokens), "closing": 0}
        return free.get(state.phase, UNLIMITED)

    def forced(self, path: Sequence[int]) -> int | None:
        """The token that must follow the committed ones and then `path`, if there is one."""
        state = self._after(path)
        return self._budget.forced[state.tokens] if state.phase == "closing" else None

    def _after(self, tokens: Sequence[int]) -> _State:
        state = self._state
        for token in tokens:
            if state.phase == "answering":
                break
            state = self._next(state, token)
        return state

    def _next(self, state: _State, token: int) -> _State:
        budget, count = self._budget, state.tokens + 1
        if state.phase == "closing":
            return _State("closing", count) if count < len(budget.forced) else _State("answering")
        recent = (*state.recent[-_WINDOW:], token)
        text = self._tokenizer.decode(recent, skip_special_tokens=False)
        if state.phase == "undecided":
            if text.lstrip().startswith(budget.opening):
                return self._thinking()
            return _State("undecided" if budget.opening.startswith(text.lstrip()) else "answering", 0, recent)
        if budget.closing in text:
            return _State("answering")
        # A character that has begun is finished first, since a grammar takes only whole characters.
        allowed = budget.tokens + (_LONGEST_CHARACTER - 1) * text.endswith("\ufffd")
        return _State("thinking", count, recent) if count < allowed else _State("closing")

    def _thinking(self) -> _State:
        return _State("thinking" if self._budget.tokens else "closing")
