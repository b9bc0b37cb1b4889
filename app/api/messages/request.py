"""The request models of Anthropic's Messages API, and their translation to a chat completion request."""

from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from app.api.messages.tools import Tool, ToolChange, first_tools
from app.api.messages.turns import Effort, MessagesTurn, Texts, ToolResult, ToolUse
from app.api.rendering import Json
from app.api.tool_set import ToolSet
from app.api.translated_body import MAX_ITEMS, TranslatedBody, text_of
from app.protocol.attachments import attachment_warnings, refuse_attachments
from app.protocol.body import Body, Many
from app.protocol.chat_messages import HostedTool
from app.protocol.requests import MAX_STOPS, MAX_TOOLS, Stop

# Claude Code begins its system prompt with this line. It differs between requests, and would spoil the cache.
_BILLING_LINE = "x-anthropic-billing-header:"


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("name is missing")
        return self

    def for_chat(self) -> str | Json:
        if self.type == "tool":
            return {"function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class OutputFormat(Body):
    ignored_keys = frozenset({"name"})

    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Effort):
    format: OutputFormat | None = None


class ThinkingConfig(Body):
    ignored_keys = frozenset({"display"})

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0, lt=2**31)


class CountBody(TranslatedBody):
    """The body of /v1/messages/count_tokens, which is that of /v1/messages with `max_tokens` optional."""

    messages: Many[MessagesTurn] = Field(min_length=1, max_length=MAX_ITEMS)
    system: str | Texts = ""
    stop_sequences: Many[Stop] = Field([], max_length=MAX_STOPS)
    tools: Many[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # where older clients put `output_config.format`
    mcp_servers: Any = None
    container: Any = None

    @model_validator(mode="after")
    def _check_attachments(self) -> Self:
        if not (self.tools or any(turn.blocks(ToolUse) for turn in self.messages)):
            refuse_attachments(self.messages[-1].content, f"messages.{len(self.messages) - 1}.content")
        return self

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        added = (change.tool.definition for turn in self.messages for change in turn.blocks(ToolChange))
        yield from (tool.warning for tool in (*self.tools, *added) if isinstance(tool, HostedTool))
        for name in ("mcp_servers", "container"):
            if getattr(self, name):
                yield HostedTool(type=name).warning
        results = (result for turn in self.messages for result in turn.blocks(ToolResult))
        yield from attachment_warnings([self.system, *(each.content for each in (*self.messages, *results))])

    def chat_fields(self) -> Json:
        tools = first_tools(self.tools)
        messages = [*self._system(), *self._turns(tools)] or [{"role": "user", "content": ""}]
        last, format = messages[-1], self.output_config.format or self.output_format
        prefilled = last["role"] == "assistant" and "tool_calls" not in last
        if prefilled and not last["content"]:
            messages, prefilled = messages[:-1], False
        configs = [self.output_config, *(turn.output_config for turn in self.messages)]
        effort = next((config.effort for config in reversed(configs) if config and config.effort), None)
        switches = {}
        if self.thinking and self.thinking.type == "disabled":
            effort = "none"
        elif self.thinking:
            switches = {"enable_thinking": True, "thinking": True}  # Templates use either name.
        return {
            "messages": messages,
            "continue_final_message": prefilled,
            "stop": self.stop_sequences or None,
            "tools": tools.for_chat(),
            "tool_choice": self.tool_choice.for_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "chat_template_kwargs": switches | self.chat_template_kwargs,
            "reasoning_effort": effort,
            "thinking_token_budget": self.thinking and self.thinking.budget_tokens,
            "response_format": format
            and {"type": "json_schema", "json_schema": {"schema": format.json_schema}},
        }

    def _turns(self, tools: ToolSet) -> Iterator[Json]:
        last_user = max((at for at, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        for at, turn in enumerate(self.messages):
            if not (turn.role == "system" and turn.clear_at == "next_user_message" and at < last_user):
                yield from turn.as_messages(tools)

    def _system(self) -> list[Json]:
        system = self.system
        if isinstance(system, list):
            system = text_of([block for block in system if not block.text.startswith(_BILLING_LINE)])
        return [{"role": "system", "content": system}] if system else []


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=1)
