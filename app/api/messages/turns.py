"""The messages and content blocks of a Messages request, and their translation to chat messages."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from app.api.messages.tools import ToolChange, ToolReference
from app.api.rendering import Json
from app.api.tool_set import ToolSet
from app.api.translated_body import TextContent, assistant_message, text_of, tool_call
from app.protocol.attachments import Attachment
from app.protocol.body import Body, BodyValidator, Many, by_type

Texts = Many[Annotated[TextContent | Attachment, by_type({"text": TextContent}, Attachment)]]


class SearchResult(Body):
    title: str = ""
    source: str = ""
    content: Texts

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.title, self.source, text_of(self.content)]))


class DocumentSource(Body):
    data: str = ""
    content: str | Texts = ""


class TextDocument(Body):
    title: str | None = None
    source: DocumentSource

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.title, self.source.data, text_of(self.source.content)]))


def _document(block: dict[str, Any]) -> Body:
    """Validates a document block. A PDF, or a file on another server, becomes an `Attachment`."""
    source = block.get("source")
    readable = isinstance(source, dict) and source.get("type") in ("text", "content")
    return (TextDocument if readable else Attachment).model_validate(block)


class Compaction(Body):
    content: str | None = None

    @property
    def text(self) -> str:
        return self.content or ""


Content = TextContent | TextDocument | SearchResult | Compaction | ToolReference | ToolChange | Attachment
_CONTENT: dict[str | None, BodyValidator] = {
    "text": TextContent,
    "document": _document,
    "search_result": SearchResult,
    "compaction": Compaction,
    "tool_reference": ToolReference,
    **dict.fromkeys(["tool_addition", "tool_removal"], ToolChange),
}


def _text(blocks: Sequence[object], tools: ToolSet) -> str:
    texts = (
        block.apply(tools) if isinstance(block, ToolReference | ToolChange) else block.text
        for block in blocks
        if isinstance(block, Content)
    )
    return "\n".join(texts)


class ThinkingBlock(Body):
    thinking: str = ""  # A redacted block has no text.


class ToolUse(Body):
    id: str
    name: str
    input: dict[str, Any] = {}


class ToolResult(Body):
    tool_use_id: str
    content: str | Many[Annotated[Content, by_type(_CONTENT, Attachment)]] | None = None
    is_error: bool | None = None
    status: str | None = None

    def as_message(self, tools: ToolSet) -> Json:
        text = _text(self.content, tools) if isinstance(self.content, list) else self.content or ""
        failed = bool(self.is_error) or self.status == "failed"  # Chat templates have no error flag.
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": "Error: " * failed + text}


_BLOCKS = _CONTENT | {
    "thinking": ThinkingBlock,
    "redacted_thinking": ThinkingBlock,
    "tool_use": ToolUse,
    "tool_result": ToolResult,
}


class Effort(Body):
    effort: str | None = Field(default=None, max_length=32)


class MessagesTurn(Body):
    role: Literal["user", "assistant", "system"]
    content: (
        str | Many[Annotated[Content | ThinkingBlock | ToolUse | ToolResult, by_type(_BLOCKS, Attachment)]]
    ) = []
    output_config: Effort | None = None
    clear_at: str | None = None

    @model_validator(mode="after")
    def _check_places(self) -> Self:
        if self.role != "system" and "content" not in self.model_fields_set:
            raise ValueError("content is missing")
        misplaced = ToolResult if self.role == "assistant" else ToolUse
        if self.blocks(misplaced):
            raise ValueError("tool_use belongs in the assistant's turn, and tool_result in the user's")
        return self

    def blocks(self, kind: type[Body]) -> list[Any]:
        return [] if isinstance(self.content, str) else [b for b in self.content if isinstance(b, kind)]

    def as_messages(self, tools: ToolSet) -> Iterator[Json]:
        """Yields this turn as chat messages, and applies its additions and removals to `tools`."""
        results = [block.as_message(tools) for block in self.blocks(ToolResult)]
        text = self.content if isinstance(self.content, str) else _text(self.content, tools)
        if self.role == "assistant":
            thoughts = [block.thinking for block in self.blocks(ThinkingBlock)]
            uses = self.blocks(ToolUse)
            calls = [tool_call(use.id, use.name, json.dumps(use.input, ensure_ascii=False)) for use in uses]
            yield assistant_message(thoughts, [text], calls)
            return
        yield from results
        if text or (self.role == "user" and not results):
            yield {"role": self.role, "content": text}
