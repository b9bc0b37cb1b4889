"""Renders an output as a message of Anthropic's Messages API, whole or as stream events."""

from collections.abc import Iterator

from app.api.content_blocks import BlockRenderer, ContentBlock, whole_arguments
from app.api.rendering import Json, ResponseInfo, named_events, new_id
from app.chat.prepared_chat import PreparedChat
from app.protocol.errors import anthropic_error_body
from engine.errors import RequestError
from engine.requests.request import Generation

_SIGNATURE = "unsigned"  # Clients drop a thinking block that has no signature. This server checks none.
_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageRenderer(BlockRenderer):
    def __init__(self, info: ResponseInfo, chat: PreparedChat, generation: Generation) -> None:
        super().__init__(info, chat, generation)
        self._fills_context = generation.max_tokens is None
        self._started = False

    def body(self) -> Json:
        return {
            "id": self.info.id,
            "type": "message",
            "role": "assistant",
            "model": self.info.model,
            "system_fingerprint": self.info.system_fingerprint,
            "content": [_content(block) for block in self.blocks],
            **self._stop(),
            "usage": self._counts(),
            **self.info.shown_warnings(),
            **(self.usage.metrics() if self.ending else {}),
        }

    def on_output(self) -> Iterator[Json]:
        """`message_start` reports the cached tokens, so it waits for the first output."""
        if not self._started:
            self._started = True
            yield {"type": "message_start", "message": self.body()}

    def keep_alive(self) -> Iterator[str]:
        return named_events([{"type": "ping"}])

    def on_block_start(self, block: ContentBlock) -> Iterator[Json]:
        content = _content(block) | ({"signature": ""} if block.kind == "thought" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def on_block_delta(self, block: ContentBlock, text: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def on_block_end(self, block: ContentBlock) -> Iterator[Json]:
        if block.kind == "thought":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def on_finish(self) -> Iterator[Json]:
        yield {
            "type": "message_delta",
            "delta": self._stop(),
            "usage": self._counts(),
            **self.usage.metrics(),
        }
        yield {"type": "message_stop"}

    def on_error(self, error: RequestError) -> Iterator[Json]:
        yield anthropic_error_body(error)

    def _stop(self) -> Json:
        reason, sequence = None, None
        if self.ending and self.ending.reason == "length":
            reason = "model_context_window_exceeded" if self._fills_context else "max_tokens"
        elif self.ending and any(block.cut_off for block in self.blocks):
            reason = "max_tokens"  # This is the API's only way to say that a tool call is incomplete.
        elif self.ending and isinstance(self.ending.stop, str):
            reason, sequence = "stop_sequence", self.ending.stop
        elif self.ending:
            reason = "tool_use" if any(block.kind == "call" for block in self.blocks) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _counts(self) -> Json:
        """In this API the three input counts add up to the prompt. Output tokens are reported at the end."""
        return {
            "input_tokens": self.usage.prompt_tokens - self.usage.cached_tokens,
            "cache_read_input_tokens": self.usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.usage.completion_tokens if self.ending else 0,
            "output_tokens_details": {"thinking_tokens": self.usage.reasoning_tokens},
        }


def _content(block: ContentBlock) -> Json:
    if block.kind == "thought":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    arguments = whole_arguments(block) if block.parts or block.cut_off else {}
    if arguments is None:  # `input` must be an object, and partial arguments would be a different call.
        arguments = {"INVALID_JSON": block.text}
    return {"type": "tool_use", "id": new_id("toolu"), "name": block.name, "input": arguments}
