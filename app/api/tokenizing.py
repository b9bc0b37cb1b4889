"""The bodies and handlers of vLLM's /tokenize and /detokenize, and the tokenizer's export for /tokenizer."""

from typing import ClassVar, Self

from pydantic import Field, StrictInt, model_validator

from app.api.lazy_json import LazyList
from app.api.rendering import Json
from app.chat import prepared_chat
from app.chat.prompt_tokenizer import MAX_TOKENS, PromptTokenizer
from app.protocol.body import Body, Many
from app.protocol.chat_messages import ChatMessage
from app.protocol.requests import MAX_MESSAGES, ChatBody

_AT_ONCE = 4096


class TokenizeBody(ChatBody):
    messages: Many[ChatMessage] = Field([], max_length=MAX_MESSAGES)
    prompt: str | None = None
    add_special_tokens: bool = True  # This applies to `prompt`. A chat template writes its own.
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _check_input(self) -> Self:
        if (self.prompt is not None) == bool(self.messages):
            raise ValueError("give either prompt or messages")
        return self


class DetokenizeBody(Body):
    extra_values: ClassVar[int] = MAX_TOKENS

    model: str | None = None
    tokens: Many[StrictInt] = Field(max_length=MAX_TOKENS)
    return_token_texts: bool = False


def tokenize(body: TokenizeBody, prompts: PromptTokenizer) -> Json:
    if body.prompt is None:
        tokens = prepared_chat.prepare(body, prompts).prompt
    elif body.prompt:
        tokens = prompts.encode(body.prompt, body.add_special_tokens)
    else:  # An empty prompt is refused elsewhere, but here it has a token count.
        tokens = tuple(prompts.tokenizer.encode("", add_special_tokens=body.add_special_tokens).ids)
    names = map(prompts.tokenizer.id_to_token, tokens)
    return {
        "count": len(tokens),
        "tokens": LazyList(tokens, _AT_ONCE),
        "token_strs": LazyList(names, _AT_ONCE) if body.return_token_strs else None,
    }


def detokenize(body: DetokenizeBody, prompts: PromptTokenizer) -> Json:
    prompts.check_ids(body.tokens, "tokens")
    prompts.check_decoded_length(body.tokens, "tokens")
    result: Json = {"prompt": prompts.tokenizer.decode_batch([body.tokens], skip_special_tokens=False)[0]}
    if body.return_token_texts:
        result["token_texts"] = LazyList(map(prompts.token_text, body.tokens), _AT_ONCE)
    return result


def describe_tokenizer(prompts: PromptTokenizer) -> Json:
    """All that a client needs to build the tokenizer that the server uses."""
    variables = prompts.format.special_tokens
    return {
        "tokenizer_json": prompts.tokenizer.to_str(),
        "chat_templates": dict(prompts.format.templates),
        "special_tokens": {name: text for name, text in variables.items() if name.endswith("_token")},
    }
