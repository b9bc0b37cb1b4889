"""Outputs in the two shapes of OpenAI's API: completion and chat."""

from typing import Any

from app.api.prompts import Prompts
from app.api.requests import GenerationBody
from engine.rounds.request import Generation, Output

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Choice:
    """One answer of a response. It is given the outputs in order, in any number of pieces."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, index: int, generation: Generation, body: GenerationBody, prompts: Prompts) -> None:
        self._index, self._generation, self._body, self._prompts = index, generation, body, prompts
        self._started = False

    def render(self, output: Output) -> dict[str, Any]:
        ending = output.ending
        choice: dict[str, Any] = {
            "index": self._index,
            "logprobs": None if self._body.alternatives is None else self._logprobs(output),
            "finish_reason": ending and ending.reason,
            "stop_reason": ending.stop
            if ending and ending.stop not in self._prompts.spec.eos_token_ids
            else None,
        }
        choice |= self._content(output)
        if self._body.return_token_ids:
            choice["token_ids"] = output.tokens
            choice["prompt_token_ids"] = None if self._started else self._generation.prompt
        self._started = True
        return choice

    def _text(self, token: int) -> str:
        raw = self._prompts.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)  # as OpenAI writes it

    def _content(self, output: Output) -> dict[str, Any]:
        raise NotImplementedError

    def _logprobs(self, output: Output) -> dict[str, Any]:
        raise NotImplementedError


class CompletionChoice(Choice):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    _offset = 0

    def _content(self, output: Output) -> dict[str, Any]:
        return {"text": output.text}

    def _logprobs(self, output: Output) -> dict[str, Any]:
        offsets, tops = [], []
        for token, entry in zip(output.tokens, output.logprobs, strict=True):
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._prompts.token_bytes(token))
            tops.append(
                {self._text(t): max(p, _LOWEST_LOGPROB) for t, p in (*entry.top, (token, entry.chosen))}
            )
        return {
            "tokens": [self._text(token) for token in output.tokens],
            "token_logprobs": [max(entry.chosen, _LOWEST_LOGPROB) for entry in output.logprobs],
            "top_logprobs": tops,
            "text_offset": offsets,
        }


class ChatChoice(Choice):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, output: Output) -> dict[str, Any]:
        message = ({} if self._started else {"role": "assistant"}) | {"content": output.text}
        return {"delta" if self._body.stream else "message": message}

    def _logprobs(self, output: Output) -> dict[str, Any]:
        content = [
            self._entry(token, entry.chosen) | {"top_logprobs": [self._entry(*pair) for pair in entry.top]}
            for token, entry in zip(output.tokens, output.logprobs, strict=True)
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        raw = list(self._prompts.token_bytes(token))
        return {"token": self._text(token), "logprob": max(logprob, _LOWEST_LOGPROB), "bytes": raw}
