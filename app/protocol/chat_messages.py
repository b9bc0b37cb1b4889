"""The request models for the messages and tools of a chat completion."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from app.protocol.attachments import Attachment
from app.protocol.body import Body, Many, by_type

REASONING_NAMES = ("reasoning_content", "thinking", "reasoning")  # Clients and templates differ in this.


class TextPart(Body):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _read_refusal(cls, part: Any) -> Any:
        refusal = isinstance(part, dict) and part.get("type") == "refusal"
        return {"type": "text", "text": part.get("refusal")} if refusal else part


class Function(Body):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(None, exclude=True)
    # A tool that joins or leaves in mid-conversation must not change the prompt's start, which is cached.
    # A function that is not `listed` there is described in a message. A `withdrawn` one cannot be called.
    listed: SkipJsonSchema[bool] = Field(True, exclude=True)
    withdrawn: SkipJsonSchema[bool] = Field(False, exclude=True)


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Tool):
    """A `tool_choice` that names the function to call."""


class HostedTool(Body):
    """A tool that a provider would run, such as web search. It is left out of the prompt, with a warning."""

    model_config = ConfigDict(extra="allow")  # A Responses reply echoes the request's tools.

    type: str = Field(max_length=100)

    @property
    def warning(self) -> str:
        return f"The tool {self.type!r} was left out, since this server neither runs it nor knows its schema."


OfferedTool = Annotated[Tool | HostedTool, by_type({None: Tool, "function": Tool}, HostedTool)]
Part = Annotated[TextPart | Attachment, by_type({"text": TextPart, "refusal": TextPart}, Attachment)]


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] | None = "{}"


class ToolCall(Body):
    model_config = ConfigDict(extra="allow")

    function: CalledFunction


class ChatMessage(Body):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Part] | None = None
    tool_calls: Many[ToolCall] | None = None
    refusal: str | None = Field(default=None, exclude=True)

    @property
    def text(self) -> str:
        parts = self.content
        return "\n".join(part.text for part in parts) if isinstance(parts, list) else parts or ""

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        message: dict[str, Any] = self.model_dump(exclude_none=True, exclude={"content"})
        message |= {"role": role, "content": self.text or self.refusal or ""}
        if (calls := message.pop("tool_calls", None)) and role == "assistant":
            message["tool_calls"] = calls
            for call in calls:
                call["function"].setdefault("arguments", "{}")
        given = [text for name in REASONING_NAMES if isinstance(text := message.pop(name, None), str)]
        return message | dict.fromkeys(REASONING_NAMES, max(given, key=bool)) if given else message
