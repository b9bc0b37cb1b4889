"""Outrider from Python, for batch work. Read `llm.py` first.

It imports none of the server's packages, whose names a user's own modules may have.
"""

from outrider.batch import BatchError
from outrider.llm import LLM
from outrider.lora_request import LoRARequest
from outrider.outputs import CompletionOutput, Logprob, RequestOutput
from outrider.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "BatchError",
    "CompletionOutput",
    "LoRARequest",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]
