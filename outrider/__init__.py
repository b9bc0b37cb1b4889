"""Outrider from Python, for batch work. Read `llm.py` first.

It imports none of the server's packages, whose names a user's own modules may have.
"""

from outrider.batch import BatchError
from outrider.llm import LLM
from outrider.outputs import CompletionOutput, Logprob, RequestOutput
from outrider.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "BatchError",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]
