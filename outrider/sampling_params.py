"""Sampling parameters, with vLLM's names and defaults. The server validates the values."""

import copy
from dataclasses import asdict, dataclass
from typing import Any, Self


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """A constraint on the output. Set exactly one field."""

    json: str | dict[str, Any] | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


@dataclass(kw_only=True)
class SamplingParams:
    """How to sample one prompt's output. Any field may be None, which selects the server's default."""

    n: int | None = 1
    temperature: float | None = 1.0
    top_p: float | None = 1.0
    top_k: int | None = 0
    min_p: float | None = 0.0
    seed: int | None = None
    presence_penalty: float | None = 0.0
    frequency_penalty: float | None = 0.0
    repetition_penalty: float | None = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    max_tokens: int | None = 16  # None generates up to the end of the context.
    min_tokens: int | None = 0
    thinking_token_budget: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = False
    include_stop_str_in_output: bool | None = False
    detokenize: bool | None = True  # With False, the results have token ids and no text.
    skip_special_tokens: bool | None = True
    spaces_between_special_tokens: bool | None = True  # As with vLLM's fast tokenizers, none are added.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    # These exist because vLLM scripts pass their defaults. The server refuses any value that has an effect.
    best_of: int | None = None
    truncate_prompt_tokens: int | None = None
    logits_processors: list[Any] | None = None
    logprob_token_ids: list[int] | None = None
    repetition_detection: Any = None
    extra_args: dict[str, Any] | None = None
    # These two are Outrider's own.
    speculation: dict[str, Any] | None = None
    prediction: str | None = None

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def fields(self) -> dict[str, Any]:
        """Returns the fields of a /v1/completions request, and `detokenize`, which the client handles."""
        prediction = self.prediction and {"type": "content", "content": self.prediction}
        return asdict(self) | {"prediction": prediction or None, "extra_args": self.extra_args or None}
