"""The messages and tools of a chat."""

import contextlib
import json
from typing import Any, Literal

from pydantic import ConfigDict, Field

from app.api.body import Body, Many


class TextPart(Body):
    type: Literal["text"]
    text: str


class Function(Body):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(None, exclude=True)


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Tool):
    pass


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Body):
    model_config = ConfigDict(extra="allow")

    function: CalledFunction


class Message(Body):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[TextPart] | None = None
    tool_calls: Many[ToolCall] | None = None

    def for_template(self) -> dict[str, Any]:
        parts = self.content
        content = "\n".join(part.text for part in parts) if isinstance(parts, list) else parts or ""
        role = "system" if self.role == "developer" else self.role
        message: dict[str, Any] = self.model_dump(exclude_none=True) | {"role": role, "content": content}
        for call in message.pop("tool_calls", ()):  # templates expect arguments as an object
            with contextlib.suppress(ValueError, TypeError, RecursionError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
            message.setdefault("tool_calls", []).append(call)
        return message
