"""Sends one prompt to /v1/completions, and converts the response to vLLM's `RequestOutput`."""

import json
import time
from collections.abc import Iterable, Mapping
from typing import Any

import aiohttp

from outrider.builtin_types import to_builtin
from outrider.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput, RequestStateStats

_AS_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}

Fields = Mapping[str, Any]


class CompletionClient:
    """The HTTP client that all prompts of one batch share."""

    def __init__(self, http: aiohttp.ClientSession) -> None:
        self._http, self._max_model_len = http, 0
        self._token_texts: dict[int, str] = {}
        self.warnings: dict[str, None] = {}  # The server's warnings, as an ordered set.

    async def answer(self, prompt: Fields, fields: Fields) -> RequestOutput:
        """`prompt` is a body for /tokenize, or has `prompt_token_ids`. A refusal raises ValueError."""
        text, tokens = await self._tokenize(prompt)
        body = {**fields, **_AS_IDS, "prompt": tokens}
        detokenize = body.pop("detokenize", None) is not False
        if body.get("stop") and not detokenize:
            raise ValueError("stop needs the text, so it cannot be combined with detokenize=False.")
        if "max_tokens" in body:  # As in vLLM, the output stops at the end of the context.
            room = max(1, self._max_model_len - len(tokens))
            body["max_tokens"] = room if body["max_tokens"] is None else min(body["max_tokens"], room)
        sent = time.time(), time.monotonic()
        response = await self._post("/v1/completions", body)
        self.warnings |= dict.fromkeys(response.get("warnings", ()))
        output = RequestOutput(
            request_id=response["id"],
            prompt=text,
            prompt_token_ids=tokens,
            prompt_logprobs=_prompt_logprobs(response["choices"][0].get("prompt_logprobs")),
            outputs=[_output(each, fields.get("logprobs") or 0, detokenize) for each in response["choices"]],
            num_cached_tokens=response["usage"]["prompt_tokens_details"]["cached_tokens"],
            speculative_decoding=response["metrics"]["speculative_decoding"],
            metrics=_stats(response, *sent),
        )
        if detokenize:
            await self._add_decoded_tokens(
                [*(output.prompt_logprobs or ()), *(p for o in output.outputs for p in o.logprobs or ())]
            )
        return output

    async def _tokenize(self, prompt: Fields) -> tuple[str | None, list[int]]:
        given = prompt.get("prompt_token_ids")
        if given is None or not self._max_model_len:
            counted = await self._post("/tokenize", prompt if given is None else {"prompt": " "})
            self._max_model_len = counted["max_model_len"]
        tokens = counted["tokens"] if given is None else given
        if "messages" in prompt:
            return (await self._post("/detokenize", {"tokens": tokens}))["prompt"], tokens
        return prompt.get("prompt"), tokens

    async def _add_decoded_tokens(self, positions: Iterable[Logprobs | None]) -> None:
        entries = [entry for position in positions for entry in (position or {}).items()]
        if unknown := list({token for token, _ in entries} - self._token_texts.keys()):
            spelled = await self._post("/detokenize", {"tokens": unknown, "return_token_texts": True})
            self._token_texts.update(zip(unknown, spelled["token_texts"], strict=True))
        for token, logprob in entries:
            logprob.decoded_token = self._token_texts[token]

    async def _post(self, route: str, body: Fields) -> Any:
        async with self._http.post(route, data=json.dumps(to_builtin(body)).encode()) as response:
            content = await response.read()
            if not response.ok:
                ours = response.content_type == "application/json"
                raise ValueError(json.loads(content)["error"]["message"] if ours else await response.text())
        return json.loads(content)


def _output(choice: Fields, alternatives: int, detokenize: bool) -> CompletionOutput:
    scores = choice["logprobs"]
    return CompletionOutput(
        index=choice["index"],
        text=choice["text"] if detokenize else "",
        token_ids=choice["token_ids"],
        cumulative_logprob=scores and sum(scores["token_logprobs"]),
        logprobs=scores and [_logprobs(top, alternatives) for top in scores["top_logprobs"]],
        finish_reason=choice["finish_reason"],
        stop_reason=choice["stop_reason"],
    )


def _logprobs(top: Mapping[str, float], alternatives: int) -> Logprobs:
    """`top` has the most probable tokens in order, then the sampled token if it is not among them."""
    return {
        int(name.removeprefix("token_id:")): Logprob(logprob, rank if rank <= alternatives else None)
        for rank, (name, logprob) in enumerate(top.items(), 1)
    }


def _prompt_logprobs(positions: list[Fields | None] | None) -> list[Logprobs | None] | None:
    if positions is None:
        return None
    return [
        None if top is None else {int(token): Logprob(e["logprob"], e["rank"]) for token, e in top.items()}
        for top in positions
    ]


def _stats(response: Fields, arrival_time: float, queued: float) -> RequestStateStats:
    metrics = response["metrics"]
    scheduled = queued + metrics["queue_time_ms"] / 1000
    first_token = scheduled + metrics["time_to_first_token_ms"] / 1000
    return RequestStateStats(
        num_generation_tokens=response["usage"]["completion_tokens"],
        arrival_time=arrival_time,
        queued_ts=queued,
        scheduled_ts=scheduled,
        first_token_ts=first_token,
        last_token_ts=first_token + metrics["generation_time_ms"] / 1000,
        first_token_latency=first_token - queued,
    )
