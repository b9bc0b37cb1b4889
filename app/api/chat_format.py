"""What a model's files say about how to prompt it, and how it answers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from app.api import reasoning
from app.api.reasoning import Thinking
from app.api.tools import ToolFormat, recognise
from app.api.tools.hermes import HERMES
from app.config import ServerConfig
from engine.errors import ConfigError


@dataclass(frozen=True, slots=True)
class ChatFormat:
    """What the model's files say about how to prompt it."""

    templates: Mapping[str, str]  # "default", and perhaps "tool_use"
    special_tokens: Mapping[str, Any]  # and the other variables that a template gets by default
    sampling_defaults: Mapping[str, float]
    tools: ToolFormat | None  # None if the model writes calls in a format that is not known
    thinking: Thinking | None

    @classmethod
    def of(cls, tokenizer: Any, config: ServerConfig, sampling_defaults: Mapping[str, float]) -> "ChatFormat":
        override = config.chat_template
        template = tokenizer.chat_template if override is None else _read_template(override)
        templates = template if isinstance(template, dict) else {"default": template} if template else {}
        text = "".join(templates.values())
        knows_tools = bool(re.search(r"""{[{%][^}]*(?<!['".])\btools\b""", text))
        format = recognise(text, config.tool_call_parser) or (None if knows_tools else HERMES)
        thinking = reasoning.recognise(text, config.reasoning_parser)
        variables = dict(tokenizer.special_tokens_map) | config.default_chat_template_kwargs
        return cls(templates, variables, sampling_defaults, format, thinking)


def _read_template(setting: str) -> str:
    try:
        template = setting if "{" in setting else Path(setting).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"chat_template is neither a template nor a readable file: {error}") from None
    return template
