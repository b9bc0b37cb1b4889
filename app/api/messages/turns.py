"""The turns of a Messages request, as a chat's messages."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from app.api.body import Body, Many
from app.api.rendering import Json
from app.api.translated import Worded, assistant_message, by_type, text_of, tool_call

_ONLY_TEXT = "this server reads only text, thinking, and a client's own tool calls and results"


class ToolReference(Worded):
    text: str = Field(alias="tool_name")


Texts = Many[Annotated[Worded, by_type({"text": Worded, "tool_reference": ToolReference}, _ONLY_TEXT)]]


class Thinking(Body):
    thinking: str = ""  # a redacted block has none


class ToolUse(Body):
    id: str
    name: str
    input: dict[str, Any] = {}


class ToolResult(Body):
    tool_use_id: str
    content: str | Texts | None = None
    is_error: bool | None = None

    def as_message(self) -> Json:
        content = ("Error: " if self.is_error else "") + text_of(self.content)  # templates have no such flag
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


_BLOCKS: dict[str | None, type[Body]] = {
    "text": Worded,
    "thinking": Thinking,
    "redacted_thinking": Thinking,
    "tool_use": ToolUse,
    "tool_result": ToolResult,
}


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Annotated[Worded | Thinking | ToolUse | ToolResult, by_type(_BLOCKS, _ONLY_TEXT)]]

    @model_validator(mode="after")
    def _check_places(self) -> Self:
        misplaced = ToolResult if self.role == "assistant" else ToolUse
        if isinstance(self.content, list) and any(isinstance(block, misplaced) for block in self.content):
            raise ValueError("tool_use belongs in the assistant's turn, and tool_result in the user's")
        return self

    def as_messages(self) -> Iterator[Json]:
        blocks = [Worded(text=self.content)] if isinstance(self.content, str) else self.content
        texts = [block.text for block in blocks if isinstance(block, Worded)]
        if self.role == "assistant":
            uses = [block for block in blocks if isinstance(block, ToolUse)]
            yield assistant_message(
                [block.thinking for block in blocks if isinstance(block, Thinking)],
                texts,
                [tool_call(use.id, use.name, json.dumps(use.input, ensure_ascii=False)) for use in uses],
            )
            return
        results = [block.as_message() for block in blocks if isinstance(block, ToolResult)]
        yield from results
        if texts or not results:
            yield {"role": self.role, "content": "\n".join(texts)}
