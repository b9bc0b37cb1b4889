"""The input items of a Responses request, and their translation to chat messages."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from app.api.rendering import Json
from app.api.responses.options import ReasoningOptions, TextOptions
from app.api.responses.tools import Reference, Tool, full_name, functions, referred
from app.api.tool_set import ToolSet
from app.api.translated_body import TextContent, assistant_message, text_of, tool_call
from app.protocol.attachments import Attachment
from app.protocol.body import Body, Many, by_type


class RefusalPart(TextContent):
    text: str = Field(alias="refusal")


_PARTS: dict[str | None, type[Body]] = {"refusal": RefusalPart}
_PARTS |= dict.fromkeys(["input_text", "output_text", "text", "reasoning_text", "summary_text"], TextContent)
Parts = Many[Annotated[TextContent | Attachment, by_type(_PARTS, Attachment)]]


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
    input: str | None = None  # A custom tool's call has this in place of `arguments`.

    def as_call(self) -> Json:
        custom = self.input is not None
        arguments = json.dumps({"input": self.input}, ensure_ascii=False) if custom else self.arguments
        return tool_call(self.call_id, full_name(self.namespace, self.name), arguments)


class ResultItem(Body):
    call_id: str | None = None
    output: str | Parts


class ToolsItem(Body):
    tools: Many[Tool]

    def apply(self, tools: ToolSet) -> str:
        return "\n".join(map(tools.define, functions(self.tools)))


class ToolEntry(Body):
    reference: Reference


Entries = Many[ToolEntry | Tool]


class ToolUpdate(Body):
    add: Entries = []
    remove: Many[Reference] = []
    replace: Entries | None = None


class UpdateItem(Body):
    """An item that changes the request's settings and tools from its position in the input on."""

    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    update: ToolUpdate = Field(ToolUpdate(), alias="tools")

    @property
    def entries(self) -> Entries:
        return [*(self.update.replace or ()), *self.update.add]

    @property
    def tools(self) -> list[Tool]:
        return [entry for entry in self.entries if not isinstance(entry, ToolEntry)]

    def apply(self, tools: ToolSet) -> str:
        leaving = referred(self.update.remove, tools.names) if self.update.replace is None else tools.names
        references = [entry.reference for entry in self.entries if isinstance(entry, ToolEntry)]
        changes = [
            *map(tools.remove, leaving),
            *map(tools.add, referred(references, tools.known_names)),
            *map(tools.define, functions(self.tools)),
        ]
        return "\n".join(changes)


class TimeItem(Body):
    current_time: str


class ForeignItem(Body):
    """An item that another server made, such as a hosted tool's call. It is left out of the prompt."""

    type: str = Field(max_length=100)

    @model_validator(mode="after")
    def _refuse_reference(self) -> Self:
        if self.type == "item_reference":
            raise ValueError("the type 'item_reference' is not supported: this server stores nothing")
        return self

    @property
    def warning(self) -> str:
        return f"Input of the type {self.type!r} was left out, since this server cannot read it."


_ITEMS: dict[str | None, type[Body]] = {
    None: MessageItem,
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": CallItem,
    "custom_tool_call": CallItem,
    "function_call_output": ResultItem,
    "custom_tool_call_output": ResultItem,
    "additional_tools": ToolsItem,
    "tool_search_output": ToolsItem,
    "configuration_update": UpdateItem,
    "current_time_reminder": TimeItem,
}
Item = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem | ToolsItem | UpdateItem | TimeItem | ForeignItem,
    by_type(_ITEMS, ForeignItem),
]


def as_messages(items: Sequence[Item], tools: ToolSet) -> Iterator[Json]:
    """Yields chat messages, merging each run of the model's items. It applies tool changes to `tools`."""
    known = (item for item in items if not isinstance(item, ForeignItem))
    for models_own, group in groupby(known, _is_models_own):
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
            elif isinstance(item, TimeItem):
                yield {"role": "system", "content": f"The time is {item.current_time}."}
            elif isinstance(item, ToolsItem | UpdateItem) and (changes := item.apply(tools)):
                yield {"role": "system", "content": changes}


def _is_models_own(item: Item) -> bool:
    if isinstance(item, MessageItem):
        return item.role == "assistant"
    return isinstance(item, ReasoningItem | CallItem)
