"""The input items of a Responses request, as a chat's messages."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Literal

from pydantic import Field

from app.api.body import Body, Many
from app.api.rendering import Json
from app.api.responses.tools import Tool, full_name
from app.api.translated import Worded, assistant_message, by_type, text_of, tool_call


class Refusal(Worded):
    text: str = Field(alias="refusal")


_PARTS: dict[str | None, type[Body]] = {"refusal": Refusal}
_PARTS |= dict.fromkeys(["input_text", "output_text", "text", "reasoning_text", "summary_text"], Worded)
Parts = Many[Annotated[Worded, by_type(_PARTS, "this server reads only text")]]


class MessageItem(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Parts


class ReasoningItem(Body):
    content: Parts | None = None
    summary: Parts | None = None


class CallItem(Body):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = "{}"
    input: str | None = None  # of a custom tool

    def as_call(self) -> Json:
        custom = self.input is not None
        arguments = json.dumps({"input": self.input}, ensure_ascii=False) if custom else self.arguments
        return tool_call(self.call_id, full_name(self.namespace, self.name), arguments)


class ResultItem(Body):
    call_id: str | None = None
    output: str | Parts


class ToolsItem(Body):
    tools: Many[Tool]


_ITEMS: dict[str | None, type[Body]] = {
    None: MessageItem,
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": CallItem,
    "custom_tool_call": CallItem,
    "function_call_output": ResultItem,
    "custom_tool_call_output": ResultItem,
    "additional_tools": ToolsItem,
}
Item = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem | ToolsItem,
    by_type(
        _ITEMS, "this server stores nothing and runs no tools; send messages, reasoning, calls and outputs"
    ),
]


def as_messages(items: Sequence[Item]) -> Iterator[Json]:
    """The items that the model wrote in one turn become one message."""
    for models_own, group in groupby(items, _is_models_own):
        run = list(group)
        if models_own:
            yield assistant_message(
                [text_of(item.content or item.summary) for item in run if isinstance(item, ReasoningItem)],
                [text_of(item.content) for item in run if isinstance(item, MessageItem)],
                [item.as_call() for item in run if isinstance(item, CallItem)],
            )
            continue
        for item in run:
            if isinstance(item, ResultItem):
                yield {"role": "tool", "tool_call_id": item.call_id, "content": text_of(item.output)}
            elif isinstance(item, MessageItem):
                yield {"role": item.role, "content": text_of(item.content)}


def _is_models_own(item: Item) -> bool:
    return (
        item.role == "assistant"
        if isinstance(item, MessageItem)
        else isinstance(item, ReasoningItem | CallItem)
    )
