"""Renders one entry of `choices` for /v1/completions or /v1/chat/completions, with its log-probabilities."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, chain
from typing import Any, ClassVar

from tokenizers import Tokenizer

from app.api.lazy_json import LazyList
from app.api.output_buffer import OutputBuffer
from app.api.rendering import new_id
from app.chat.prompt_tokenizer import PromptTokenizer
from app.parsers.deltas import ArgumentsDelta, CallStart, CallUnfinished, ReasoningDelta, TextDelta
from app.parsers.output_parser import OutputParser
from app.protocol.requests import CompletionBody, GenerationBody
from engine.messages import Logprobs
from engine.requests.detokenizer import Detokenizer
from engine.requests.request import Generation

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


@dataclass
class ChoiceRenderer:
    """Renders one generation's outputs in order: once for a whole response, or once per streamed chunk."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    index: int
    generation: Generation
    body: GenerationBody
    prompts: PromptTokenizer
    _started: bool = field(default=False, init=False)

    def render(self, output: OutputBuffer) -> dict[str, Any] | None:
        """Returns the choice's JSON, or None for a streamed chunk that would be empty."""
        ending, content = output.ending, self._content(output)
        if (
            not (ending or self.body.return_token_ids)
            and self.body.num_logprobs is None
            and (self._started or self.body.num_prompt_logprobs is None)
            and self._is_empty(content)
        ):
            return None
        eos = self.prompts.spec.eos_token_ids
        choice: dict[str, Any] = {
            "index": self.index,
            "logprobs": None if self.body.num_logprobs is None else self._logprobs(output),
            "finish_reason": ending and ending.reason,
            "stop_reason": ending.stop if ending and ending.stop not in eos else None,
        }
        choice |= content
        if self.body.return_token_ids:
            choice["token_ids"] = output.tokens
            choice["prompt_token_ids"] = None if self._started else self.generation.prompt
        self._started = True
        return choice

    def beside_choices(self, output: OutputBuffer) -> dict[str, Any]:
        """The fields that this choice adds to the response's top level. Call it before rendering `output`."""
        return {}

    def prompt_logprobs(self, output: OutputBuffer) -> dict[str, Any]:
        """vLLM's `prompt_logprobs` field, if the request asks for it and `output` is this choice's first."""
        count = self.body.prompt_logprobs
        if count is None or self._started:
            return {}
        scored = zip(self.generation.prompt[1:], output.prompt_logprobs, strict=True)
        ranked = (self._ranked(token, entry, count) for token, entry in scored)
        return {"prompt_logprobs": LazyList(chain([None], ranked))}  # Nothing predicts the first token.

    def _ranked(self, token: int, entry: Logprobs, count: int) -> dict[int, dict[str, Any]]:
        found: dict[int, tuple[float, int]] = {token: (entry.chosen, entry.rank)}
        found |= {each: (logprob, rank) for rank, (each, logprob) in enumerate(entry.top[:count], 1)}
        return {
            each: {"logprob": max(logprob, _LOWEST_LOGPROB), "rank": rank, "decoded_token": self._text(each)}
            for each, (logprob, rank) in found.items()
        }

    def _text(self, token: int) -> str:
        if self.body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self.prompts.token_text(token)

    def _content(self, output: OutputBuffer) -> dict[str, Any]:
        raise NotImplementedError

    def _is_empty(self, content: dict[str, Any]) -> bool:
        raise NotImplementedError

    def _logprobs(self, output: OutputBuffer) -> dict[str, Any]:
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class Echo:
    """The prompt as a completion with `echo` repeats it."""

    text: str
    offsets: list[int]  # where each token starts in the text; a token that the tokenizer added has no width


def echo(prompt: str | list[int], body: CompletionBody, tokenizer: Tokenizer) -> Echo:
    text = (
        prompt if isinstance(prompt, str) else tokenizer.decode_batch([prompt], skip_special_tokens=False)[0]
    )
    offsets = [] if body.logprobs is None else _prompt_offsets(prompt, body.add_special_tokens, tokenizer)
    return Echo(text, offsets)


def _prompt_offsets(prompt: str | list[int], add_special_tokens: bool, tokenizer: Tokenizer) -> list[int]:
    if isinstance(prompt, list):
        detokenizer = Detokenizer(tokenizer, (), skip_special=False)
        return [0, *accumulate(len(detokenizer.add(token)) for token in prompt[:-1])]
    (encoding,) = tokenizer.encode_batch([prompt], add_special_tokens=add_special_tokens)
    offsets, reached = [], 0
    for (start, end), added in zip(encoding.offsets, encoding.special_tokens_mask, strict=True):
        offsets.append(reached if added else min(start, reached))  # A span may omit its token's space.
        reached = max(reached, end)
    return offsets


@dataclass
class CompletionChoice(ChoiceRenderer):
    whole_object = chunk_object = "text_completion"

    echo: Echo | None

    def __post_init__(self) -> None:
        self._shown, self._offset = 0, len(self.echo.text) if self.echo else 0

    @cached_property
    def _detokenizer(self) -> Detokenizer:
        """Detokenises as the router did, to find how many characters of the text each token accounts for."""
        generation = self.generation
        return Detokenizer(self.prompts.tokenizer, generation.prompt, generation.skip_special_tokens)

    def _content(self, output: OutputBuffer) -> dict[str, Any]:
        text = (self.echo.text if self.echo and not self._started else "") + output.text
        self._shown += len(text)
        return {"text": text} | self.prompt_logprobs(output)

    def _is_empty(self, content: dict[str, Any]) -> bool:
        return not content["text"]

    def _logprobs(self, output: OutputBuffer) -> dict[str, Any]:
        echo = None if self._started else self.echo

        def scored() -> Iterator[tuple[int, Logprobs | None]]:
            if echo:  # Nothing predicts the first token.
                yield from zip(self.generation.prompt, chain([None], output.prompt_logprobs), strict=True)
            yield from zip(output.tokens, output.logprobs, strict=True)

        tokens = chain(self.generation.prompt if echo else (), output.tokens)
        return {
            "tokens": LazyList(map(self._text, tokens)),
            "token_logprobs": LazyList(entry and max(entry.chosen, _LOWEST_LOGPROB) for _, entry in scored()),
            "top_logprobs": LazyList(entry and self._top(token, entry) for token, entry in scored()),
            "text_offset": LazyList(chain(echo.offsets if echo else (), self._offsets(output))),
        }

    def _top(self, token: int, entry: Logprobs) -> dict[str, float]:
        pairs = (*entry.top[: self.body.num_logprobs], (token, entry.chosen))
        return {self._text(each): max(logprob, _LOWEST_LOGPROB) for each, logprob in pairs}

    def _offsets(self, output: OutputBuffer) -> Iterator[int]:
        for token in output.tokens:  # A stop string may have cut off the last tokens' text.
            yield min(self._offset, self._shown) if output.ending else self._offset
            self._offset += len(self._detokenizer.add(token))


@dataclass
class ChatChoice(ChoiceRenderer):
    """Runs the output parser on the text, and shows its deltas as content, reasoning and `tool_calls`."""

    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    parser: OutputParser
    _calls: int = 0
    _unfinished: bool = False

    def beside_choices(self, output: OutputBuffer) -> dict[str, Any]:
        if self.index:
            return {}
        shows_ids = self.body.return_token_ids and not self._started
        return self.prompt_logprobs(output) | (
            {"prompt_token_ids": self.generation.prompt} if shows_ids else {}
        )

    def _content(self, output: OutputBuffer) -> dict[str, Any]:
        deltas = self.parser.add(output.text, output.ending is not None, output.cut_off)
        calls: list[dict[str, Any]] = []
        thought, text = (
            "".join(p.text for p in deltas if isinstance(p, kind)) for kind in (ReasoningDelta, TextDelta)
        )
        for delta in deltas:
            if isinstance(delta, CallStart):
                call = {"index": self._calls, "id": new_id("call"), "type": "function"}
                calls.append(call | {"function": {"name": delta.name, "arguments": ""}})
                self._calls += 1
            elif isinstance(delta, ArgumentsDelta):
                calls = calls or [{"index": self._calls - 1, "function": {"arguments": ""}}]
                calls[-1]["function"]["arguments"] += delta.text
            self._unfinished |= isinstance(delta, CallUnfinished)
        message: dict[str, Any] = {} if self._started else {"role": "assistant"}
        message["content"] = text or (None if calls or thought else "")
        if thought:  # Clients know one name or the other.
            message["reasoning_content"] = message["reasoning"] = thought
        if calls:
            message["tool_calls"] = (
                calls if self.body.stream else [{k: v for k, v in c.items() if k != "index"} for c in calls]
            )
        content: dict[str, Any] = {"delta" if self.body.stream else "message": message}
        if self._calls and output.ending and output.ending.reason == "stop":
            # A finish_reason of "length" is this API's only way to say that a tool call is incomplete.
            content["finish_reason"] = "length" if self._unfinished else "tool_calls"
        return content

    def _is_empty(self, content: dict[str, Any]) -> bool:
        return bool(content["delta"]["content"] == "")

    def _logprobs(self, output: OutputBuffer) -> dict[str, Any]:
        content = (
            self._entry(token, entry.chosen) | {"top_logprobs": [self._entry(*pair) for pair in entry.top]}
            for token, entry in zip(output.tokens, output.logprobs, strict=True)
        )
        return {"content": LazyList(content)}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        raw = list(self.prompts.token_bytes(token))
        return {"token": self._text(token), "logprob": max(logprob, _LOWEST_LOGPROB), "bytes": raw}
