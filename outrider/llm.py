"""The offline `LLM` class with vLLM's interface."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import httpx

from outrider.batch import run_batch
from outrider.builtin_types import to_builtin
from outrider.client import Fields
from outrider.lora_request import LoRARequest
from outrider.metrics import Metric, parse_metrics
from outrider.outputs import RequestOutput
from outrider.process import ServerProcess
from outrider.sampling_params import SamplingParams

Prompt = str | Mapping[str, Any] | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
Params = SamplingParams | Sequence[SamplingParams | None] | None

# Arguments of vLLM's `generate` and `chat` that are accepted only as None or as one of these no-op values.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tokenization_kwargs": ({},),
    "mm_processor_kwargs": ({},),
    "chat_template": (),
    "chat_template_content_format": ("auto", "string"),
}


class LLM:
    """Starts a private Outrider server, and sends it batches of prompts over HTTP."""

    def __init__(self, model: str | os.PathLike[str], **args: Any) -> None:
        """`args` are Outrider's config keys or vLLM's arguments. A failed start raises ValueError."""
        self._server = ServerProcess({"model": model, "admin_routes": True, **_without_none(args)})
        self._loaded_adapters: dict[str, LoRARequest] = {}

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        priority: int | Sequence[int] | None = None,
        **unused: Any,
    ) -> list[RequestOutput]:
        """A prompt is a text, token ids, `{"prompt": text}` or `{"prompt_token_ids": ids}`."""
        _check_unsupported(unused)
        listed: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        if listed and all(isinstance(to_builtin(each), Integral) for each in listed):
            listed = [listed]
        return self._run(listed, sampling_params, use_tqdm, lora_request, to_builtin(priority))

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        lora_request: Adapters = None,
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
        prompts = [_Chat(messages=chat, **shared) for chat in chats]
        return self._run(prompts, sampling_params, use_tqdm, lora_request)

    def get_tokenizer(self) -> Any:
        """The tokenizer and the chat template that the server uses, as a tokenizer of transformers."""
        return self._tokenizer

    def get_metrics(self) -> list[Metric]:
        return parse_metrics(self._call("/metrics").text)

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

        described = self._call("/tokenizer").json()
        templates = described["chat_templates"]
        return PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer.from_str(described["tokenizer_json"]),
            chat_template=templates if len(templates) > 1 else templates.get("default"),
            **described["special_tokens"],
        )

    def _call(self, route: str, body: Fields | None = None) -> httpx.Response:
        self._check_open()
        method, headers = "POST" if body else "GET", {"Authorization": f"Bearer {self._server.key}"}
        url = self._server.url + route
        response = httpx.request(method, url, json=body, headers=headers, timeout=None, trust_env=False)
        if response.is_client_error:
            raise ValueError(response.json()["error"]["message"])
        return response.raise_for_status()

    def _check_open(self) -> None:
        if not self._server.close.alive:
            raise ValueError("This LLM has been closed.")

    def _load(self, adapters: Sequence[LoRARequest]) -> None:
        if not all(isinstance(each, LoRARequest) for each in adapters):
            raise ValueError("A lora_request must be a LoRARequest or None.")
        by_name = {each.lora_name: each for each in adapters}
        if len(by_name) < len(set(adapters)):
            raise ValueError("Two different adapters have the same lora_name.")
        for name, adapter in by_name.items():
            if self._loaded_adapters.get(name) != adapter:
                path = Path(adapter.lora_path)  # The program may have changed its folder since the start.
                located = str(path.resolve()) if path.exists() else os.fspath(adapter.lora_path)
                self._call(
                    "/v1/load_lora_adapter", {"lora_name": name, "lora_path": located, "load_inplace": True}
                )
                self._loaded_adapters[name] = adapter

    def _run(
        self, prompts: list[Any], params: Params, use_tqdm: bool, adapters: Adapters, priorities: Any = None
    ) -> list[RequestOutput]:
        self._check_open()
        given = {"SamplingParams": params, "adapters": adapters, "priorities": priorities}
        columns = {name: _one_each(value, len(prompts), name) for name, value in given.items()}
        self._load([each for each in columns["adapters"] if each is not None])
        jobs = [partial(_request, *row) for row in zip(prompts, *columns.values(), strict=True)]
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


def _one_each(value: Any, prompts: int, name: str) -> Sequence[Any]:
    """Takes one value for all the prompts, or one for each."""
    each = value if isinstance(value, Sequence) else [value] * prompts
    if len(each) != prompts:
        raise ValueError(f"There are {prompts} prompts, but {len(each)} {name}.")
    return each


def _request(
    prompt: Any, params: SamplingParams | None, adapter: LoRARequest | None, priority: int | None
) -> tuple[Fields, Fields]:
    body = prompt if isinstance(prompt, _Chat) else _prompt_fields(to_builtin(prompt))
    routing = _without_none({"model": adapter and adapter.lora_name, "priority": priority})
    return body, {**(params.fields() if params else {}), **routing}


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
