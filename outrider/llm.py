"""The offline `LLM` class with vLLM's interface."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from numbers import Integral
from typing import Any, Self

import httpx

from outrider.batch import run_batch
from outrider.builtin_types import to_builtin
from outrider.client import Fields
from outrider.metrics import Metric, parse_metrics
from outrider.outputs import RequestOutput
from outrider.process import ServerProcess
from outrider.sampling_params import SamplingParams

Prompt = str | Mapping[str, Any] | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams | None] | None

# Arguments of vLLM's `generate` and `chat` that are accepted only as None or as one of these no-op values.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "lora_request": (),
    "priority": (0,),
    "tokenization_kwargs": ({},),
    "mm_processor_kwargs": ({},),
    "chat_template": (),
    "chat_template_content_format": ("auto", "string"),
}


class LLM:
    """Starts a private Outrider server, and sends it batches of prompts over HTTP."""

    def __init__(self, model: str | os.PathLike[str], **args: Any) -> None:
        """`args` are Outrider's config keys or vLLM's arguments. A failed start raises ValueError."""
        self._server = ServerProcess({"model": model, **_without_none(args)})

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        **unused: Any,
    ) -> list[RequestOutput]:
        """A prompt is a text, token ids, `{"prompt": text}` or `{"prompt_token_ids": ids}`."""
        _check_unsupported(unused)
        listed: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        if listed and all(isinstance(to_builtin(each), Integral) for each in listed):
            listed = [listed]
        return self._run(listed, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **unused: Any,
    ) -> list[RequestOutput]:
        """Applies the chat template. Reasoning and tool calls are left unparsed in the output text."""
        _check_unsupported(unused)
        shared = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
        }
        listed: list[Any] = list(messages)
        chats = [listed] if listed and isinstance(listed[0], Mapping) else listed
        return self._run([_Chat(messages=chat, **shared) for chat in chats], sampling_params, use_tqdm)

    def get_tokenizer(self) -> Any:
        """The tokenizer and the chat template that the server uses, as a tokenizer of transformers."""
        return self._tokenizer

    def get_metrics(self) -> list[Metric]:
        return parse_metrics(self._get("/metrics").text)

    def close(self) -> None:
        """Frees the models' memory and GPUs. This also happens when the program ends."""
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer
        from transformers import PreTrainedTokenizerFast  # This import takes seconds.

        described = self._get("/tokenizer").json()
        templates = described["chat_templates"]
        return PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer.from_str(described["tokenizer_json"]),
            chat_template=templates if len(templates) > 1 else templates.get("default"),
            **described["special_tokens"],
        )

    def _get(self, route: str) -> httpx.Response:
        self._check_open()
        headers = {"Authorization": f"Bearer {self._server.key}"}
        response = httpx.get(self._server.url + route, headers=headers, timeout=None, trust_env=False)
        return response.raise_for_status()

    def _check_open(self) -> None:
        if not self._server.close.alive:
            raise ValueError("This LLM has been closed.")

    def _run(self, prompts: list[Any], params: Params, use_tqdm: bool) -> list[RequestOutput]:
        self._check_open()
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise ValueError(f"There are {len(prompts)} prompts, but {len(each)} SamplingParams.")
        jobs = [partial(_request, prompt, own) for prompt, own in zip(prompts, each, strict=True)]
        return run_batch(self._server.url, self._server.key, jobs, bool(use_tqdm))


class _Chat(dict[str, Any]):
    """A conversation and its settings, as a body for /tokenize."""


def _without_none(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def _check_unsupported(arguments: Mapping[str, Any]) -> None:
    for name, value in _without_none(arguments).items():
        if name not in _UNSUPPORTED:
            raise TypeError(f"There is no argument {name}.")
        if to_builtin(value) not in _UNSUPPORTED[name]:
            raise ValueError(f"{name} is not supported.")


def _request(prompt: Any, params: SamplingParams | None) -> tuple[Fields, Fields]:
    body = prompt if isinstance(prompt, _Chat) else _prompt_fields(to_builtin(prompt))
    return body, params.fields() if params else {}


def _prompt_fields(prompt: Any) -> Fields:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    fields = _without_none(prompt) if isinstance(prompt, Mapping) else {"prompt_token_ids": prompt}
    if not fields or fields.keys() - {"prompt", "prompt_token_ids"}:
        raise ValueError(f"A prompt has the key prompt or prompt_token_ids, not {sorted(fields)}.")
    tokens = fields.get("prompt_token_ids", [])
    if not (isinstance(tokens, list) and all(isinstance(token, int) for token in tokens)):
        raise ValueError(f"A prompt is a text or a list of token ids, not {tokens!r:.80}.")
    return fields
