"""Checks that a running server gives the same tokens with speculation as without it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from app.server_client import RemoteError, ServerClient

# How far rounding can move a token's log-probability when the batch changes shape.
_TOLERANCES = {"float32": 0.005, "float16": 0.05, "bfloat16": 0.3}
_TEMPERATURE = 0.8
_DEPTHS = ("auto", 4)  # A fixed depth speculates even where the controller would not.
_UNTRUNCATED = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}


@dataclass(frozen=True, slots=True)
class CheckedAnswer:
    prompt_length: int
    tokens: list[int]
    logprobs: list[float]
    accepted: int


@dataclass(frozen=True, slots=True)
class AnswerComparison:
    prompt: int
    temperature: float
    depth: int | str
    accepted: int
    outcome: Literal["same", "near_tie", "fault"] = "same"
    position: int | None = None  # The index of the first output token that differs.
    gap: float | None = None


class SpeculationCheck:
    """Sends each seeded prompt with and without speculation, and compares the tokens and their logprobs."""

    def __init__(self, remote: ServerClient, max_tokens: int) -> None:
        replicas = remote.stats()["replicas"]
        if not replicas or not replicas[0]["proposers"]:
            raise RemoteError("This deployment has no proposer running, so there is nothing to compare.")
        self.tolerance = _TOLERANCES.get(replicas[0]["dtype"], max(_TOLERANCES.values()))
        # vLLM samples by its own rule, which keeps the distribution but not a seed's text.
        self.temperatures = (0.0,) if replicas[0]["backend"] == "vllm" else (0.0, _TEMPERATURE)
        self._remote, self._max_tokens, self._chats = remote, max_tokens, True

    def run(self, prompts: Sequence[str]) -> Iterator[AnswerComparison]:
        for seed, prompt in enumerate(prompts):
            for temperature in self.temperatures:
                plain = self._ask(prompt, temperature, seed, 0)
                for depth in _DEPTHS:
                    other = self._ask(prompt, temperature, seed, depth)
                    difference = self._compare(plain, other, temperature, seed)
                    yield AnswerComparison(seed + 1, temperature, depth, other.accepted, *difference)

    def _compare(
        self, plain: CheckedAnswer, other: CheckedAnswer, temperature: float, seed: int
    ) -> tuple[Any, int | None, float | None]:
        """Two different tokens are a near-tie if their scores, with the seed's noise, differ by rounding."""
        for position, pair in enumerate(zip(plain.tokens, other.tokens, strict=False)):
            gap = plain.logprobs[position] - other.logprobs[position]
            if pair[0] != pair[1] and temperature:
                gap += temperature * _noise_gap(seed, plain.prompt_length + position, *pair)
            if abs(gap) > self.tolerance:
                return "fault", position, abs(gap)
            if pair[0] != pair[1]:
                return "near_tie", position, abs(gap)
        if len(plain.tokens) != len(other.tokens):
            return "fault", min(len(plain.tokens), len(other.tokens)), None
        return "same", None, None

    def _ask(self, prompt: str, temperature: float, seed: int, depth: int | str) -> CheckedAnswer:
        body: dict[str, Any] = {"max_tokens": self._max_tokens, "temperature": temperature, "seed": seed}
        body |= _UNTRUNCATED
        body |= {"return_token_ids": True, "speculation": {"num_speculative_tokens": depth, "tag": "check"}}
        if self._chats:
            try:
                chat = {"messages": [{"role": "user", "content": prompt}], "logprobs": True}
                response = self._remote.call("/v1/chat/completions", body | chat)
            except RemoteError as error:
                self._chats = "no chat template" not in str(error)
                if self._chats:
                    raise
        if not self._chats:
            response = self._remote.call("/v1/completions", body | {"prompt": prompt, "logprobs": 0})
        choice = response["choices"][0]
        accepted = response["metrics"]["speculative_decoding"]["num_accepted_draft_tokens"]
        scores = choice["logprobs"]
        logprobs = (
            [entry["logprob"] for entry in scores["content"]] if self._chats else scores["token_logprobs"]
        )
        return CheckedAnswer(len(choice["prompt_token_ids"]), choice["token_ids"], logprobs, accepted)


def _noise_gap(seed: int, position: int, first: int, second: int) -> float:
    import torch

    from engine.sampling.gumbel_noise import noise

    values = noise(seed, position, max(first, second) + 1, torch.device("cpu"))
    return float(values[first] - values[second])
