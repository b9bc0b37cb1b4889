"""The request model of OpenAI's Responses API, and its translation to a chat completion request."""

from collections.abc import Iterator
from functools import cached_property
from itertools import takewhile
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from app.api.rendering import Json
from app.api.responses import tools as offered
from app.api.responses.items import (
    CallItem,
    ForeignItem,
    Item,
    MessageItem,
    ResultItem,
    ToolsItem,
    UpdateItem,
    as_messages,
)
from app.api.responses.options import ReasoningOptions, TextOptions
from app.api.responses.tools import AllowedTools, Callees, CustomTool, NamedChoice, Tool, ToolChoice
from app.api.tool_set import ToolSet
from app.api.translated_body import MAX_ITEMS, TranslatedBody
from app.protocol.attachments import attachment_warnings, refuse_attachments
from app.protocol.body import Many
from app.protocol.chat_messages import HostedTool
from app.protocol.requests import MAX_TOOLS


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

    @model_validator(mode="after")
    def _check_attachments(self) -> Self:
        last, calls = self._items[-1], any(isinstance(item, CallItem) for item in self._items)
        if isinstance(last, MessageItem) and not (self._all_tools or calls):
            refuse_attachments(last.content, f"input.{len(self._items) - 1}.content")
        return self

    @cached_property
    def _items(self) -> list[Item]:
        return [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    @cached_property
    def _all_tools(self) -> list[Tool]:
        changes = (item for item in self._items if isinstance(item, ToolsItem | UpdateItem))
        return [*self.tools, *(tool for item in changes for tool in item.tools)]

    @cached_property
    def callees(self) -> Callees:
        return offered.callees(self._all_tools)

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        for name, (_, callee) in self.callees.items():
            if isinstance(callee, CustomTool) and callee.grammar:
                yield f"The grammar of the custom tool {name!r} is shown to the model, but not enforced."
        members = offered.members(self._all_tools)
        yield from (tool.warning for _, tool in members if isinstance(tool, HostedTool))
        yield from (item.warning for item in self._items if isinstance(item, ForeignItem))
        yield from attachment_warnings(
            item.output if isinstance(item, ResultItem) else item.content
            for item in self._items
            if isinstance(item, ResultItem | MessageItem)
        )

    def chat_fields(self) -> Json:
        # Tools that are added before the conversation begins are listed with the request's own.
        opening = list(takewhile(_precedes_conversation, self._items))
        added = [tool for item in opening if isinstance(item, ToolsItem) for tool in item.tools]
        tools = ToolSet(offered.functions([*self.tools, *added]))
        items = [*(item for item in opening if not isinstance(item, ToolsItem)), *self._items[len(opening) :]]
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages = [*system, *as_messages(items, tools)]
        effort, format = self.reasoning.effort, self.text.format
        for item in self._items:
            if isinstance(item, UpdateItem):
                effort = (item.reasoning and item.reasoning.effort) or effort
                format = (item.text and item.text.format) or format
        schema = format and {"schema": format.json_schema or {}, "strict": format.strict}
        return self._tool_fields(tools) | {
            "messages": messages,
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": effort,
            "response_format": format and {"type": format.type, "json_schema": schema},
        }

    def _tool_fields(self, tools: ToolSet) -> Json:
        functions = tools.for_chat()
        choice: Any = self.tool_choice
        if isinstance(choice, AllowedTools):
            allowed = set(offered.referred(choice.tools, tools.names))
            functions = [each for each in functions if each["function"]["name"] in allowed]
            choice = choice.mode
        elif isinstance(choice, NamedChoice):
            choice = {"function": {"name": choice.function}}
        return {"tools": functions, "tool_choice": choice, "parallel_tool_calls": self.parallel_tool_calls}


def _precedes_conversation(item: Item) -> bool:
    return isinstance(item, ToolsItem) or (
        isinstance(item, MessageItem) and item.role in ("system", "developer")
    )
