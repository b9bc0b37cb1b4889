"""What a generation has written and its client has not yet been sent."""

from dataclasses import dataclass, field

from engine.messages import PackedLogprobs
from engine.rounds.request import Ending, Output


@dataclass(slots=True)
class Backlog:
    tokens: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    logprobs: PackedLogprobs = field(default_factory=PackedLogprobs)
    prompt_logprobs: PackedLogprobs = field(default_factory=PackedLogprobs)
    ending: Ending | None = None
    cached_tokens: int = 0

    @property
    def text(self) -> str:
        return "".join(self.texts)

    @property
    def cut_off(self) -> bool:
        """True if a limit on tokens ended the answer."""
        return self.ending is not None and self.ending.reason == "length"

    def add(self, output: Output) -> int:
        """Returns how many log-probabilities that added."""
        before = self.logprobs.numbers + self.prompt_logprobs.numbers
        if output.prompt_logprobs and not self.tokens:  # a resumed request scores its prompt again
            self.prompt_logprobs = output.prompt_logprobs
        if not self.tokens:
            self.cached_tokens = output.cached_tokens
        if output.logprobs:
            self.logprobs.extend(output.logprobs)
        self.tokens += output.tokens
        self.texts.append(output.text)
        self.ending = output.ending
        return self.logprobs.numbers + self.prompt_logprobs.numbers - before
