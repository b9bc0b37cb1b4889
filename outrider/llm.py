"""vLLM's `LLM`, on a server that it starts and stops itself."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from outrider.batch import Fields, run_batch
from outrider.outputs import RequestOutput
from outrider.process import ServerProcess
from outrider.sampling_params import SamplingParams

Prompt = str | Mapping[str, Any] | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    def __init__(self, model: str | os.PathLike[str], **args: Any) -> None:
        """`args` are a config's, or vLLM's. Raises ValueError, with the cause, if the model cannot start."""
        self._server = ServerProcess({"model": model, **args})

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """A prompt is a text, token ids, `{"prompt": text}` or `{"prompt_token_ids": ids}`."""
        listed: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        listed = [listed] if listed and isinstance(listed[0], int) else listed
        return self._run(list(map(_as_fields, listed)), sampling_params, use_tqdm)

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
    ) -> list[RequestOutput]:
        """The answers are as the model writes them, with any thinking and calls left in the text."""
        shared = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
        }
        chats = [messages] if messages and isinstance(messages[0], Mapping) else messages
        return self._run([{"messages": chat, **shared} for chat in chats], sampling_params, use_tqdm)

    def close(self) -> None:
        """Frees the models' memory and GPUs. The end of the program does so too."""
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, prompts: list[Fields], params: Params, use_tqdm: bool) -> list[RequestOutput]:
        if not self._server.close.alive:
            raise ValueError("This LLM has been closed.")
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise ValueError(f"There are {len(prompts)} prompts, but {len(each)} SamplingParams.")
        jobs = [(prompt, own.fields() if own else {}) for prompt, own in zip(prompts, each, strict=True)]
        return run_batch(self._server.url, self._server.key, jobs, use_tqdm)


def _as_fields(prompt: Any) -> Fields:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if not isinstance(prompt, Mapping):
        return {"prompt_token_ids": prompt}
    if not prompt or prompt.keys() - {"prompt", "prompt_token_ids"}:
        raise ValueError(f"A prompt has the key prompt or prompt_token_ids, not {sorted(prompt)}.")
    return prompt
