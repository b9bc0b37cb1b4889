"""Renders an output as a response of OpenAI's Responses API, whole or as stream events."""

import time
from collections.abc import Iterator
from itertools import count

from app.api.content_blocks import BlockRenderer, ContentBlock, whole_arguments
from app.api.lazy_json import EncodedJson
from app.api.rendering import Json, ResponseInfo, named_events, new_id
from app.api.responses.request import ResponsesBody
from app.api.responses.tools import CustomTool
from app.chat.prepared_chat import PreparedChat
from app.protocol.errors import error_body
from engine.errors import RequestError
from engine.requests.request import Generation

_REPEATED = {"instructions", "max_output_tokens", "metadata", "reasoning", "text", "tools", "tool_choice"}
# This maps an item's type to the name of the events that carry its text.
_EVENTS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}


class ResponseRenderer(BlockRenderer):
    def __init__(
        self, info: ResponseInfo, chat: PreparedChat, generation: Generation, request: ResponsesBody
    ) -> None:
        super().__init__(info, chat, generation)
        self._callees, self._numbers = request.callees, count()
        self._items: list[Json] = []
        repeated = request.model_dump(mode="json", include=_REPEATED, by_alias=True, exclude_unset=True)
        self._settings = {
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": request.parallel_tool_calls,
            "temperature": generation.sampling.temperature,
            "top_p": generation.sampling.top_p,
            "store": False,
        } | {name: EncodedJson(value) for name, value in repeated.items()}

    def body(self) -> Json:
        if self.ending and self.ending.reason == "length":
            outcome: Json = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            outcome = {"status": "completed", "completed_at": int(time.time())}
        return self._response() | outcome | {"usage": self._counts()} | self.usage.metrics()

    def opening(self) -> Iterator[str]:
        names = ("created", "in_progress")
        return named_events(self._event(name, response=self._response()) for name in names)

    def keep_alive(self) -> Iterator[str]:
        """Repeats `in_progress`, because Codex times the gaps between events and ignores SSE comments."""
        return named_events([self._event("in_progress", response=self._response())])

    def on_block_start(self, block: ContentBlock) -> Iterator[Json]:
        self._items.append(item := self._new_item(block) | {"status": "in_progress"})
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._item_event(block, "content_part.added", part=_part(block))

    def on_block_delta(self, block: ContentBlock, text: str) -> Iterator[Json]:
        kind = self._items[block.index]["type"]
        if kind != "custom_tool_call":  # A custom tool's input is inside JSON, which is parsed at the end.
            yield self._item_event(block, f"{_EVENTS[kind]}.delta", delta=text)

    def on_block_end(self, block: ContentBlock) -> Iterator[Json]:
        item = self._items[block.index] | {"status": "incomplete" if block.cut_off else "completed"}
        name = _EVENTS[item["type"]]
        if item["type"] == "custom_tool_call":
            text = (whole_arguments(block) or {}).get("input")
            item["input"] = text if isinstance(text, str) else block.text
            yield self._item_event(block, f"{name}.delta", delta=item["input"])
            yield self._item_event(block, f"{name}.done", input=item["input"])
        elif item["type"] == "function_call":
            item["arguments"] = block.text
            yield self._item_event(block, f"{name}.done", arguments=block.text, name=item["name"])
        else:
            item["content"] = [_part(block)]
            yield self._item_event(block, f"{name}.done", text=block.text)
            yield self._item_event(block, "content_part.done", part=_part(block))
        self._items[block.index] = item
        yield self._event("output_item.done", output_index=block.index, item=item)

    def on_finish(self) -> Iterator[Json]:
        response = self.body()
        yield self._event(response["status"], response=response)

    def on_error(self, error: RequestError) -> Iterator[Json]:
        # The documented event is flat, but OpenAI's client raises only for one that has `error`.
        body = error_body(error)
        yield body["error"] | body | {"type": "error", "sequence_number": next(self._numbers)}
        failure = {"code": "server_error", "message": body["error"]["message"]}
        yield self._event("failed", response=self._response() | {"status": "failed", "error": failure})

    def _new_item(self, block: ContentBlock) -> Json:
        if block.kind == "thought":
            return {"id": new_id("rs"), "type": "reasoning", "summary": [], "content": []}
        if block.kind == "text":
            return {"id": new_id("msg"), "type": "message", "role": "assistant", "content": []}
        namespace, tool = self._callees[block.name]
        call = {"call_id": new_id("call"), "name": tool.name}
        call |= {"namespace": namespace} if namespace else {}
        if isinstance(tool, CustomTool):
            return {"id": new_id("ctc"), "type": "custom_tool_call", "input": ""} | call
        return {"id": new_id("fc"), "type": "function_call", "arguments": ""} | call

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, block: ContentBlock, name: str, /, **fields: object) -> Json:
        fields |= {} if block.kind == "call" else {"content_index": 0}
        fields |= {"logprobs": []} if name.startswith("output_text") else {}
        return self._event(name, item_id=self._items[block.index]["id"], output_index=block.index, **fields)

    def _response(self) -> Json:
        return {
            "id": self.info.id,
            "object": "response",
            "created_at": self.info.created,
            "model": self.info.model,
            "system_fingerprint": self.info.system_fingerprint,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            "usage": None,
            **self._settings,
            **self.info.shown_warnings(),
        }

    def _counts(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


def _part(block: ContentBlock) -> Json:
    if block.kind == "thought":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
