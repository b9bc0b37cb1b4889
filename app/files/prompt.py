"""The `Prompt` that every format of prompt file is read into."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from engine.errors import ConfigError


class PromptError(ConfigError):
    """A prompt file is invalid. The message, which is for the user, names the file and the line or entry."""


@dataclass(frozen=True, slots=True)
class Prompt:
    category: str
    text: str  # the last user turn
    history: tuple[dict[str, Any], ...] = field(default=(), hash=False)  # the messages before it
    tools: tuple[dict[str, Any], ...] = field(default=(), hash=False)
    completion: bool = False  # Whether the file marks this prompt as a completion, not a chat.
    origin: str = field(default="", compare=False)  # its file and line

    @property
    def messages(self) -> list[dict[str, Any]]:
        return [*self.history, {"role": "user", "content": self.text}]

    @property
    def key(self) -> str:
        """A digest of the prompt. Saved benchmark reports hold it, and are merged by it."""
        alone = not (self.history or self.tools)
        content = self.text if alone else json.dumps([self.messages, self.tools], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:12]

    def bare_text(self, taker: str) -> str:
        """Returns the text, or raises if this is a conversation. `taker` names the caller in the message."""
        if self.history or self.tools:
            raise PromptError(f"{self.origin}: this is a conversation, and {taker} takes only bare prompts.")
        return self.text
