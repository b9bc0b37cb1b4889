"""Finds a model's chat templates, and detects its formats for tool calls and reasoning."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateSyntaxError

from app.chat import template_runner
from app.chat.chat_template import ChatTemplate
from app.config.server import ServerConfig
from app.files.text import TextError, read_text
from app.parsers import reasoning_formats
from app.parsers.reasoning_formats import ReasoningFormat
from app.parsers.tools import ToolFormat, recognise
from app.parsers.tools.models.hermes import HERMES
from engine.errors import ConfigError


@dataclass(frozen=True, slots=True)
class ChatFormat:
    """How to prompt one model and parse its output. It is made at start-up, from the tokenizer and config."""

    templates: Mapping[str, str]  # "default", and perhaps "tool_use"
    special_tokens: Mapping[str, Any]  # Template variables: these tokens and default_chat_template_kwargs.
    sampling_defaults: Mapping[str, float]
    tools: ToolFormat | None  # None if the model's tool call format is not supported
    thinking: ReasoningFormat | None

    @classmethod
    def of(cls, tokenizer: Any, config: ServerConfig, sampling_defaults: Mapping[str, float]) -> "ChatFormat":
        override = config.chat_template
        template = tokenizer.chat_template if override is None else _read_template(override)
        templates = template if isinstance(template, dict) else {"default": template} if template else {}
        for name in sorted(templates.keys() & {"default", "tool_use"}):
            _check_syntax(templates[name], name, overridden=override is not None)
        text = "".join(templates.values())
        knows_tools = bool(re.search(r"""{[{%][^}]*(?<!['".])\btools\b""", text))
        format = recognise(text, config.tool_call_parser) or (None if knows_tools else HERMES)
        thinking = reasoning_formats.recognise(text, config.reasoning_parser)
        variables = dict(tokenizer.special_tokens_map) | config.default_chat_template_kwargs
        return cls(templates, variables, sampling_defaults, format, thinking)

    def probe(self) -> None:
        """Probes the templates' capabilities now and caches them, so that no request has to wait for that."""
        for with_tools in (False, True) if self.templates.get("default") else ():
            ChatTemplate.choose(self.templates, self.special_tokens, with_tools)


def _check_syntax(source: str, name: str, overridden: bool) -> None:
    try:
        template_runner.compile_template(source)
    except (TemplateSyntaxError, SyntaxError, RecursionError) as error:  # Python raises the last two.
        cause = f": {error.msg if isinstance(error, SyntaxError) else 'it is nested too deeply'}"
        if isinstance(error, TemplateSyntaxError):
            line = "".join(source.split("\n")[error.lineno - 1 : error.lineno]).strip()
            cause = f" at line {error.lineno}, {line[:120]!r}: {error.message}"
        if overridden:
            raise ConfigError(f"chat_template does not parse{cause}") from None
        raise ConfigError(
            f"The model's {name} chat template does not parse{cause.rstrip('.')}. "
            "Set chat_template to another."
        ) from None


def _read_template(setting: str) -> str:
    try:
        return setting if "{" in setting else read_text(setting)
    except TextError as error:
        raise ConfigError(f"chat_template is neither a template nor a readable file: {error}") from None
