"""Buffers the engine's outputs until the client can be sent them."""

from dataclasses import dataclass, field

from engine.messages import PackedLogprobs
from engine.requests.request import Ending, Output


@dataclass(slots=True)
class OutputBuffer:
    """The outputs of one generation that have not been rendered yet, joined into one."""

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
        """True if `max_tokens`, the context length or an abort ended the generation."""
        return self.ending is not None and self.ending.reason != "stop"

    def add(self, output: Output) -> int:
        """Appends an output, and returns how many log-probabilities the buffer has gained."""
        before = self.logprobs.numbers + self.prompt_logprobs.numbers
        if output.prompt_logprobs and not self.tokens:  # A resumed request scores its prompt again.
            self.prompt_logprobs = output.prompt_logprobs
        if not self.tokens:
            self.cached_tokens = output.cached_tokens
        if output.logprobs:
            self.logprobs.extend(output.logprobs)
        self.tokens += output.tokens
        self.texts.append(output.text)
        self.ending = output.ending
        return self.logprobs.numbers + self.prompt_logprobs.numbers - before
