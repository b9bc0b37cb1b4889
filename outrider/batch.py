"""Sends many prompts to a server at once, and keeps their results in order."""

import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import as_completed
from typing import Any

import anyio
import httpx
from anyio.from_thread import start_blocking_portal
from tqdm.auto import tqdm

from outrider.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput

_IN_FLIGHT = 256
_AS_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}

Fields = Mapping[str, Any]
Job = tuple[Fields, Fields]  # a body for /tokenize or `prompt_token_ids`, and a completion's other fields


class BatchError(ValueError):
    """Some prompts were refused. `outputs` has every result, with None for each of those."""

    def __init__(self, errors: dict[int, str], outputs: list[RequestOutput | None]) -> None:
        super().__init__(errors, outputs)
        self.errors, self.outputs = errors, outputs

    def __str__(self) -> str:
        first = min(self.errors)
        return (
            f"{len(self.errors)} of {len(self.outputs)} prompts failed. Prompt {first}: {self.errors[first]}"
        )


def run_batch(url: str, key: str, jobs: Sequence[Job], show_progress: bool) -> list[RequestOutput]:
    outputs: list[RequestOutput | None] = [None] * len(jobs)
    errors, tokens, limits = dict[int, str](), 0, httpx.Limits(max_connections=None)
    headers = {"Authorization": f"Bearer {key}"}
    # The loop has a thread of its own, since a notebook's thread already has one. An interrupt cancels it.
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(
            httpx.AsyncClient(base_url=url, headers=headers, timeout=None, limits=limits, trust_env=False)
        ) as http,
        tqdm(total=len(jobs), desc="Processed prompts", disable=not show_progress) as bar,
    ):
        sender = _Sender(http)
        tasks = {portal.start_task_soon(sender.answer, *job): index for index, job in enumerate(jobs)}
        for task in as_completed(tasks):
            try:
                outputs[tasks[task]] = output = task.result()
                tokens += sum(len(each.token_ids) for each in output.outputs)
            except (ValueError, httpx.TransportError) as error:
                if not errors and len(jobs) > 1:
                    bar.write(f"Prompt {tasks[task]} failed, and the rest go on: {error}", sys.stderr)
                errors[tasks[task]] = str(error) or "The server has gone."
            if seconds := bar.format_dict["elapsed"]:
                bar.set_postfix_str(f"{tokens / seconds:.1f} tokens/s", refresh=False)
            bar.update()
    if errors:
        raise BatchError(errors, outputs)
    return [output for output in outputs if output]


class _Sender:
    def __init__(self, http: httpx.AsyncClient) -> None:
        self._http, self._seats, self._texts = http, anyio.Semaphore(_IN_FLIGHT), dict[int, str]()
        self._context = 0

    async def answer(self, prompt: Fields, fields: Fields) -> RequestOutput:
        async with self._seats:
            text, tokens = await self._read(prompt)
            body = {**fields, **_AS_IDS, "prompt": tokens}
            scored, room = body.pop("prompt_logprobs", None), max(1, self._context - len(tokens))
            if "max_tokens" in body:  # an answer ends with the context, as in vLLM
                body["max_tokens"] = room if body["max_tokens"] is None else min(body["max_tokens"], room)
            response = await self._call("/v1/completions", body)
            return RequestOutput(
                request_id=response["id"],
                prompt=text,
                prompt_token_ids=tokens,
                prompt_logprobs=None if scored is None else await self._score(tokens, scored),
                outputs=[
                    await self._output(each, fields.get("logprobs") or 0) for each in response["choices"]
                ],
                num_cached_tokens=response["usage"]["prompt_tokens_details"]["cached_tokens"],
                speculative_decoding=response.get("metrics", {}).get("speculative_decoding"),
            )

    async def _read(self, prompt: Fields) -> tuple[str | None, list[int]]:
        given = prompt.get("prompt_token_ids")
        if given is None or not self._context:
            counted = await self._call("/tokenize", prompt if given is None else {"prompt": " "})
            self._context = counted["max_model_len"]
        tokens = counted["tokens"] if given is None else list(map(int, given))
        return await self._decode(tokens) if "messages" in prompt else prompt.get("prompt"), tokens

    async def _output(self, choice: Fields, count: int) -> CompletionOutput:
        scores = choice["logprobs"]
        return CompletionOutput(
            index=choice["index"],
            text=choice["text"],
            token_ids=choice["token_ids"],
            cumulative_logprob=scores and sum(scores["token_logprobs"]),
            logprobs=scores and [await self._logprobs(top, count) for top in scores["top_logprobs"]],
            finish_reason=choice["finish_reason"],
            stop_reason=choice["stop_reason"],
        )

    async def _score(self, tokens: list[int], count: int) -> list[Logprobs | None]:
        body = {"prompt": tokens, "echo": True, "max_tokens": 0, "logprobs": count, **_AS_IDS}
        (choice,) = (await self._call("/v1/completions", body))["choices"]
        return [top and await self._logprobs(top, count) for top in choice["logprobs"]["top_logprobs"]]

    async def _logprobs(self, top: Mapping[str, float], count: int) -> Logprobs:
        found = {}
        for rank, (name, logprob) in enumerate(top.items(), 1):  # the likeliest, then the token itself
            token = int(name.removeprefix("token_id:"))
            if token not in self._texts:
                self._texts[token] = await self._decode([token])
            found[token] = Logprob(logprob, rank if rank <= count else None, self._texts[token])
        return found

    async def _decode(self, tokens: list[int]) -> str:
        return str((await self._call("/detokenize", {"tokens": tokens}))["prompt"])

    async def _call(self, route: str, body: Fields) -> Any:
        response = await self._http.post(route, json=body)
        if response.is_error:
            ours = response.headers.get("content-type") == "application/json"
            raise ValueError(response.json()["error"]["message"] if ours else response.text)
        return response.json()
