"""The body of a Responses request, and the chat that it means."""

from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, field_validator

from app.api.body import Body, Many
from app.api.rendering import Json
from app.api.requests import MAX_TOOLS
from app.api.responses.items import Item, ToolsItem, as_messages
from app.api.responses.tools import (
    AllowedTools,
    Callee,
    CustomTool,
    NamedChoice,
    Namespace,
    Tool,
    ToolChoice,
    full_name,
)
from app.api.translated import MAX_ITEMS, TranslatedBody


class TextFormat(Body):
    model_config = ConfigDict(extra="allow")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextOptions(Body):
    format: TextFormat | None = None


class ReasoningOptions(Body):
    effort: str | None = Field(default=None, max_length=32)


class ResponsesBody(TranslatedBody):
    input: str | Annotated[Many[Item], Field(min_length=1, max_length=MAX_ITEMS)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Many[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    metadata: dict[str, Any] = Field({}, max_length=64)
    include: Many[str] = []
    top_logprobs: int = 0
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False

    @field_validator("previous_response_id", "conversation", "prompt", "background")
    @classmethod
    def _refuse_storage(cls, value: Any) -> Any:
        if value:
            raise ValueError(
                "this server stores nothing; send the whole history as input, and wait for the answer"
            )
        return value

    @field_validator("include", "top_logprobs")
    @classmethod
    def _refuse_logprobs(cls, value: list[str] | int) -> list[str] | int:
        if "message.output_text.logprobs" in value if isinstance(value, list) else value:
            raise ValueError("log-probabilities are given only by /v1/chat/completions and /v1/completions")
        return value

    @field_validator("text")
    @classmethod
    def _check_schema(cls, text: TextOptions) -> TextOptions:
        if text.format and text.format.type == "json_schema" and text.format.json_schema is None:
            raise ValueError("format.schema is missing")
        return text

    @cached_property
    def callees(self) -> dict[str, tuple[str | None, Callee]]:
        """The tools, each with its namespace, by the names under which the model sees them."""
        added = [tool for item in self.input if isinstance(item, ToolsItem) for tool in item.tools]
        found: list[tuple[str | None, Callee]] = []
        for tool in [*self.tools, *added]:
            found += (
                [(tool.name, each) for each in tool.tools] if isinstance(tool, Namespace) else [(None, tool)]
            )
        return {full_name(namespace, tool.name): (namespace, tool) for namespace, tool in found}

    @property
    def warnings(self) -> list[str]:
        return [
            f"The grammar of the custom tool {name!r} is shown to the model, but not enforced."
            for name, (_, tool) in self.callees.items()
            if isinstance(tool, CustomTool) and tool.grammar
        ]

    def chat_fields(self) -> Json:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        text, format = self.input, self.text.format
        messages = [{"role": "user", "content": text}] if isinstance(text, str) else as_messages(text)
        return self._tool_fields() | {
            "messages": [*system, *messages],
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort,
            "response_format": format
            and {
                "type": format.type,
                "json_schema": {"schema": format.json_schema or {}, "strict": format.strict},
            },
        }

    def _tool_fields(self) -> Json:
        functions = {name: {"name": name} | tool.as_function() for name, (_, tool) in self.callees.items()}
        choice: Any = self.tool_choice
        if isinstance(choice, AllowedTools):
            allowed = {each.function for each in choice.tools}
            functions, choice = (
                {name: each for name, each in functions.items() if name in allowed},
                choice.mode,
            )
        elif isinstance(choice, NamedChoice):
            choice = {"function": {"name": choice.function}}
        return {
            "tools": [{"function": function} for function in functions.values()],
            "tool_choice": choice,
            "parallel_tool_calls": self.parallel_tool_calls,
        }
