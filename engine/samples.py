"""The training samples from which a drafter learns while serving, and the status that its trainer reports."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from engine.messages import HiddenStates, Sampling, WireMessage

TOP_TOKENS = 20  # the top-k of the logprobs in a sample; vLLM reports no more by default
SAMPLE_TOKENS = 768  # the longest sample
HEAD_SAMPLE_TOKENS = 256  # the longest sample for a head, where each token also has a hidden state
IMPOSSIBLE = -1e4  # the logprob (of token 0) that pads a row with fewer than `TOP_TOKENS` entries
# The target's top-k logprobs at one token, as a verdict carries them for a recorded request.
TOPK_LOGPROBS = np.dtype([("tokens", np.int32, TOP_TOKENS), ("logprobs", np.float32, TOP_TOKENS)])

LearningOutcome = Literal["promoted", "deferred", "declined", "confirmed", "rolled_back"]


class TrainingSample(WireMessage, frozen=True):
    """The last tokens of a finished request, with the target's top-k logprobs. It is never stored."""

    tokens: tuple[int, ...]
    prompt_length: int  # how many of `tokens` are context (at least 1); the rest are the answer
    sampling: Sampling  # as sent to the drafter; `cut_tokens` counts the tokens before `tokens`
    packed_tokens: bytes  # int32 [answer, TOP_TOKENS]: the target's top-k token ids for each answer token
    packed_logprobs: bytes  # float32 [answer, TOP_TOKENS]: their logprobs
    states: HiddenStates | None = None  # for a head: final hidden states of all tokens but the last
    fingerprint: str = ""  # of the target's weights when the request ended

    @property
    def top_tokens(self) -> NDArray[np.int32]:
        return np.frombuffer(self.packed_tokens, np.int32).reshape(-1, TOP_TOKENS)

    @property
    def top_logprobs(self) -> NDArray[np.float32]:
        return np.frombuffer(self.packed_logprobs, np.float32).reshape(-1, TOP_TOKENS)


@dataclass(frozen=True, slots=True)
class LearningTrial:
    """One comparison of two drafter versions, in tokens per round when replayed on the same requests."""

    time: float  # seconds since the epoch
    trained_on: int  # requests
    scored_on: int
    serving: float  # the score of the version that was serving
    candidate: float  # the score of the trained copy or, in the check after a promotion, of the old version
    noise: float  # the standard error of their difference
    outcome: LearningOutcome


@dataclass(frozen=True, slots=True)
class LearningStatus:
    """The state of one proposer's online training. Its fields are the JSON of `/stats`."""

    state: Literal["starting", "collecting", "giving_way", "training", "scoring", "down"] = "starting"
    version: int = 0  # the version that is serving; 0 is the original model
    promotions: int = 0
    rollbacks: int = 0
    buffered: int = 0  # requests
    set_aside: int = 0  # the buffered requests that are held out for evaluation
    curve: tuple[LearningTrial, ...] = ()  # the latest trials, oldest first
    error: str | None = None
    epoch: int = 0  # the pass over the latest requests, counted from 1; 0 while there is nothing to train on
    trained: int = 0  # how many of `to_train` are done
    to_train: int = 0  # the requests between the last trial and the next
    seconds_left: float | None = None  # of idle time, until the next trial has ended
