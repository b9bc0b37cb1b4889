"""The base of the Responses and Messages requests, which are served by translating them to a chat request."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import ValidationError

from app.api.rendering import Json
from app.protocol.attachments import Attachment
from app.protocol.body import Body
from app.protocol.errors import invalid_field
from app.protocol.requests import ChatBody, GenerationBody

MAX_ITEMS = 16_384  # in one request's history


class TranslatedBody(GenerationBody):
    """A body that converts to a chat's. It also takes chat fields such as `seed` and `speculation`."""

    n: Literal[1] = 1
    prompt_logprobs: None = None
    chat_template_kwargs: dict[str, Any] = {}

    def as_chat(self) -> ChatBody:
        shared = self.model_fields_set & TranslatedBody.model_fields.keys()
        own = {name: value for name, value in self.chat_fields().items() if value is not None}
        try:
            return ChatBody.model_validate({name: getattr(self, name) for name in shared} | own)
        except ValidationError as error:
            raise invalid_field(error.errors()) from None

    def chat_fields(self) -> Json:
        raise NotImplementedError


class TextContent(Body):
    text: str


def text_of(content: str | Sequence[TextContent | Attachment] | None) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content or ())


def assistant_message(thoughts: Sequence[str], texts: Sequence[str], calls: Sequence[Json]) -> Json:
    further = {"reasoning_content": "\n".join(filter(None, thoughts)), "tool_calls": list(calls)}
    message: Json = {"role": "assistant", "content": "\n".join(filter(None, texts))}
    return message | {name: value for name, value in further.items() if value}


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
