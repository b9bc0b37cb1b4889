"""The body of a Messages request, and the chat that it means."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from app.api.body import Body, Many
from app.api.messages.turns import Texts, Turn
from app.api.rendering import Json
from app.api.requests import MAX_STOPS, MAX_TOOLS, Stop
from app.api.translated import MAX_ITEMS, TranslatedBody, by_type, text_of

_HOSTED = "this server runs no tools, and offers the model only those that have an input_schema"
# Claude Code begins its system prompt with this line. It differs between requests, and would spoil the cache.
_BILLING_LINE = "x-anthropic-billing-header:"


class Tool(Body):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: dict[str, Any] = Field(alias="input_schema")
    strict: bool | None = None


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
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = Field(default=None, max_length=32)
    format: OutputFormat | None = None


class ThinkingConfig(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class CountBody(TranslatedBody):
    messages: Many[Turn] = Field(min_length=1, max_length=MAX_ITEMS)
    system: str | Texts = ""
    stop_sequences: Many[Stop] = Field([], max_length=MAX_STOPS)
    tools: Many[Annotated[Tool, by_type({None: Tool, "custom": Tool}, _HOSTED)]] = Field(
        [], max_length=MAX_TOOLS
    )
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # where older clients put `output_config.format`
    mcp_servers: Any = None
    container: Any = None

    @field_validator("mcp_servers", "container")
    @classmethod
    def _refuse_hosting(cls, value: Any) -> Any:
        if value:
            raise ValueError(_HOSTED)
        return value

    def chat_fields(self) -> Json:
        messages = [*self._system(), *(message for turn in self.messages for message in turn.as_messages())]
        last, format = messages[-1], self.output_config.format or self.output_format
        prefilled = last["role"] == "assistant" and "tool_calls" not in last
        if prefilled and not last["content"]:
            messages, prefilled = messages[:-1], False
        effort, switches = self.output_config.effort, {}
        if self.thinking and self.thinking.type == "disabled":
            effort = "none"
        elif self.thinking:
            switches = {"enable_thinking": True, "thinking": True}  # templates know one name or the other
        return {
            "messages": messages,
            "continue_final_message": prefilled,
            "stop": self.stop_sequences or None,
            "tools": [{"function": dict(tool)} for tool in self.tools],
            "tool_choice": self.tool_choice.for_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "chat_template_kwargs": switches | self.chat_template_kwargs,
            "reasoning_effort": effort,
            "response_format": format
            and {"type": "json_schema", "json_schema": {"schema": format.json_schema}},
        }

    def _system(self) -> list[Json]:
        system = self.system
        if isinstance(system, list):
            system = text_of([block for block in system if not block.text.startswith(_BILLING_LINE)])
        return [{"role": "system", "content": system}] if system else []


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=1)
