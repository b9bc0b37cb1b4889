"""Turns text into tokens, and single tokens back into text."""

import functools
import re
from typing import Any

from tokenizers import Tokenizer

from app.api.chat_format import ChatFormat
from engine.errors import TOO_LONG, RequestError
from engine.model.spec import ModelSpec

# Byte-level vocabularies write the bytes that do not print as the characters from U+0100 on.
_PRINTED = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(b): b for b in _PRINTED} | {
    chr(256 + i): b for i, b in enumerate(sorted({*range(256)} - {*_PRINTED}))
}


class Prompts:
    """Its methods release the interpreter while they tokenise, so they are best run in a thread."""

    def __init__(self, tokenizer: Tokenizer, chat_format: ChatFormat, spec: ModelSpec) -> None:
        self.tokenizer, self.format, self.spec = tokenizer, chat_format, spec
        self._longest_token = max(map(len, tokenizer.get_vocab()))
        added = tokenizer.get_added_tokens_decoder()
        self.markers = {token.content: index for index, token in added.items()}
        self.special_markers = {token.content for token in added.values() if token.special}
        self.token_bytes = functools.cache(self._token_bytes)

    def from_text(self, prompt: str | list[int], add_special_tokens: bool = True) -> tuple[int, ...]:
        limit = self.spec.max_model_len
        if len(prompt) > limit * self._longest_token:
            raise RequestError(
                f"The prompt is far beyond the maximum context length of {limit} tokens (max_model_len).",
                param="prompt",
                code=TOO_LONG,
            )
        if isinstance(prompt, str):
            prompt = prompt.encode(errors="replace").decode()  # a tool call may spell half a character
            prompt = self.tokenizer.encode_batch_fast([prompt], add_special_tokens=add_special_tokens)[0].ids
        if not prompt:
            raise RequestError("The prompt is empty.", param="prompt")
        self.check_ids(prompt, "prompt")
        return tuple(prompt)

    def check_ids(self, ids: Any, param: str) -> None:
        if outside := [token for token in ids if not 0 <= token < self.spec.vocab_size]:
            raise RequestError(
                f"{param} has the token id {outside[0]}, outside the vocabulary of {self.spec.vocab_size}.",
                param=param,
            )

    def _token_bytes(self, token: int) -> bytes:
        """Exact even for a token that holds part of a character."""
        text, name = (
            self.tokenizer.decode([token], skip_special_tokens=False),
            self.tokenizer.id_to_token(token) or "",
        )
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        if "\ufffd" in text and all(character in _BYTE_OF for character in name):
            return bytes(_BYTE_OF[character] for character in name)
        return str(name.replace("▁", " ") if name.startswith("▁") else text).encode()
