"""How to sample, with vLLM's names and defaults. The server checks the values."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """Give exactly one."""

    json: str | dict[str, Any] | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


@dataclass(kw_only=True)
class SamplingParams:
    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    max_tokens: int | None = 16  # None fills the context
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    # These two are Outrider's own.
    speculation: dict[str, Any] | None = None
    prediction: str | None = None

    def fields(self) -> dict[str, Any]:
        """As those of a completion request."""
        prediction = self.prediction and {"type": "content", "content": self.prediction}
        return asdict(self) | {"prediction": prediction or None}
