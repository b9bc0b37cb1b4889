"""The results of `LLM.generate` and `LLM.chat`, with the classes and fields of vLLM's."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Logprob:
    logprob: float
    rank: int | None  # None for a sampled token that is outside the requested top-k
    decoded_token: str | None = None  # None with `detokenize=False`


Logprobs = dict[int, Logprob]  # By token id, for one position.


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[Logprobs] | None
    finish_reason: str
    stop_reason: int | str | None

    def finished(self) -> bool:
        return True


@dataclass
class RequestStateStats:
    """The router's timing of one request. The `_ts` fields are on the scale of `time.monotonic`."""

    num_generation_tokens: int
    arrival_time: float  # In seconds since the epoch.
    queued_ts: float
    scheduled_ts: float  # When the router sent the request to the target.
    first_token_ts: float
    last_token_ts: float
    first_token_latency: float


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    speculative_decoding: dict[str, Any] | None  # From the response's `metrics`, if n is 1.
    finished: bool = True
    metrics: RequestStateStats | None = None
