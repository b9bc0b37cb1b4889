"""Tokenises prompts within the limits on their length, and gives the text and bytes of single tokens."""

import functools
import re
from collections.abc import Iterable
from typing import Any

from tokenizers import Encoding, Tokenizer

from app.chat.chat_format import ChatFormat
from engine.errors import TOO_LONG, RequestError
from engine.model.spec import ModelSpec

MAX_TOKENS = 1 << 20  # of one text, unless the context is nearly that long
MAX_SPELLED = 1 << 24  # the most characters that a request's token ids may decode to
_COUNTED_AT_ONCE = 1 << 16  # characters

# Byte-level BPE vocabularies write unprintable bytes as the characters from U+0100 on.
_PRINTED = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(b): b for b in _PRINTED} | {
    chr(256 + i): b for i, b in enumerate(sorted({*range(256)} - {*_PRINTED}))
}


class PromptTokenizer:
    """Bundles the tokenizer with the model's chat format and spec. Its encoding releases the GIL."""

    def __init__(self, tokenizer: Tokenizer, chat_format: ChatFormat, spec: ModelSpec) -> None:
        self.tokenizer, self.format, self.spec = tokenizer, chat_format, spec
        self._lengths = {index: len(name) for name, index in tokenizer.get_vocab().items()}
        self._longest_token = max(self._lengths.values())
        added = tokenizer.get_added_tokens_decoder()
        self.markers = {token.content: index for index, token in added.items()}
        self.special_markers = {token.content for token in added.values() if token.special}
        self.token_bytes = functools.cache(self._token_bytes)

    def encode(self, prompt: str | list[int], add_special_tokens: bool = True) -> tuple[int, ...]:
        limit = self.spec.max_model_len
        if len(prompt) > limit * self._longest_token or (
            isinstance(prompt, str) and self._chars_for(prompt, max(MAX_TOKENS, 2 * limit)) < len(prompt)
        ):
            raise RequestError(
                f"The prompt is far beyond the maximum context length of {limit} tokens (max_model_len).",
                param="prompt",
                code=TOO_LONG,
            )
        if isinstance(prompt, str):
            prompt = self._encoded(prompt, add_special_tokens).ids
        if not prompt:
            raise RequestError("The prompt is empty.", param="prompt")
        self.check_ids(prompt, "prompt")
        return tuple(prompt)

    def encode_truncated(self, text: str) -> tuple[int, ...]:
        """Tokenises as much of the text as the context length holds."""
        limit = self.spec.max_model_len
        tokens = self._encoded(text[: self._chars_for(text, limit) + _COUNTED_AT_ONCE]).ids
        return tuple(token for token in tokens[:limit] if token < self.spec.vocab_size)

    def encode_fragment(self, text: str) -> tuple[int, ...]:
        """Tokenises a part of an output, such as a marker or a bad word, adding no special tokens."""
        return tuple(token for token in self._encoded(text).ids if token < self.spec.vocab_size)

    def check_decoded_length(self, ids: Iterable[int], param: str) -> None:
        if sum(self._lengths.get(token, 0) for token in ids) > MAX_SPELLED:
            raise RequestError(
                f"The ids in {param} stand for more than {MAX_SPELLED} characters.", param=param
            )

    def check_ids(self, ids: Any, param: str) -> None:
        if outside := [token for token in ids if not 0 <= token < self.spec.vocab_size]:
            raise RequestError(
                f"{param} has the token id {outside[0]}, outside the vocabulary of {self.spec.vocab_size}.",
                param=param,
            )

    def token_text(self, token: int) -> str:
        """A token's text as it reads in mid-sentence. A partial character is written as OpenAI writes it."""
        raw = self.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _chars_for(self, text: str, tokens: int) -> int:
        """About how many characters make `tokens` tokens. It encodes in chunks, to bound its memory."""
        if len(text) <= tokens and len(text.encode(errors="replace")) <= tokens:
            return len(text)
        for start in range(0, len(text), _COUNTED_AT_ONCE):
            tokens -= len(self._encoded(text[start : start + _COUNTED_AT_ONCE]))
            if tokens < 0:
                return start
        return len(text)

    def _encoded(self, text: str, add_special_tokens: bool = False) -> Encoding:
        whole = text.encode(errors="replace").decode()  # A tool call may hold a lone surrogate.
        return self.tokenizer.encode_batch_fast([whole], add_special_tokens=add_special_tokens)[0]

    def _token_bytes(self, token: int) -> bytes:
        """A token's bytes, which are exact even if the token holds only part of a character."""
        text = self.tokenizer.decode([token], skip_special_tokens=False)
        name = self.tokenizer.id_to_token(token) or ""
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        if "\ufffd" in text and all(character in _BYTE_OF for character in name):
            return bytes(_BYTE_OF[character] for character in name)
        return str(name.replace("▁", " ") if name.startswith("▁") else text).encode()
