"""Collects training samples from live requests and sends them to the trainers, within a time budget."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from engine.contracts import TrainerChannel
from engine.messages import HiddenStates, Sampling
from engine.requests.request import Request
from engine.rounds.output_processing import Round
from engine.samples import HEAD_SAMPLE_TOKENS, SAMPLE_TOKENS, TOPK_LOGPROBS, TrainingSample

MOST_RECORDED = 32  # requests at a time
TIME_SHARE = 0.015  # of the rounds' time; while recording is over this budget, no new request is recorded
_SAVED_SECONDS = 0.25  # the initial and the largest credit, so that a quiet hour cannot pay for a slow minute
_SECONDS_PER_BYTE = 1e-9  # the approximate cost of transferring hidden states from the target
_LEAST_ANSWER = 2  # tokens; the first token of an answer is never drafted

Recording = tuple[Request, bytearray]  # a request, and a `TOPK_LOGPROBS` for each of its latest tokens


class SampleRecorder:
    """Keeps the target's top-k logprobs for some requests, and makes a sample of each when it finishes."""

    def __init__(self, shared_noise: bool, clock: Callable[[], float]) -> None:
        self.trainers: dict[str, TrainerChannel] = {}
        self.fingerprint = ""  # of the target's weights
        self._shared_noise, self._clock = shared_noise, clock
        self._recordings: dict[Request, bytearray] = {}
        self._finished: dict[str, Recording] = {}  # finished requests whose hidden states the next step reads
        self._asked: deque[dict[str, Recording]] = deque()  # one entry per step with hidden states to come
        self._credit = _SAVED_SECONDS

    def set_busy(self, busy: bool) -> None:
        for trainer in self.trainers.values():
            trainer.set_busy(busy)

    def records(self, request: Request) -> bool:
        """Decides whether to record a request that is being added to the target."""
        if (
            self.trainers
            and self._credit >= 0
            and len(self._recordings) < MOST_RECORDED
            and _may_record(request)
            and any(trainer.ready for trainer in self.trainers.values())
        ):
            self._recordings.setdefault(request, bytearray())
        return request in self._recordings

    def leave(self, request: Request) -> None:
        """Notes a request's removal. A finished one keeps its recording until its last round is processed."""
        if not request.ending or request.ending.reason == "abort":
            self._recordings.pop(request, None)
        elif request in self._recordings and self._ready(with_states=True):
            self._finished[request.id] = request, self._recordings[request]

    @property
    def wants_states(self) -> bool:
        return bool(self._finished)

    def wanted_states(self) -> Mapping[str, range]:
        """Returns the positions whose hidden states the next step reads before it drops their requests."""
        if not self._finished:
            return {}
        asked, self._finished = self._finished, {}
        self._asked.append(asked)
        lengths = {i: len(request.tokens) for i, (request, _) in asked.items()}
        return {i: range(max(0, length - HEAD_SAMPLE_TOKENS), length - 1) for i, length in lengths.items()}

    def reset(self) -> None:
        """Gives up on the hidden states that are still to come, after the target was lost."""
        self._finished.clear()
        self._asked.clear()

    def record_round(self, done: Round) -> None:
        if not (self.trainers or self._recordings or self._asked):
            return
        began, result = self._clock(), done.result
        for request, verdict, count in done.advanced:
            if (rows := self._recordings.get(request)) is not None:
                if not verdict.topk_logprobs:  # The backend gave no logprobs.
                    rows.clear()
                rows += verdict.topk_logprobs[: count * TOPK_LOGPROBS.itemsize]
                del rows[: -SAMPLE_TOKENS * TOPK_LOGPROBS.itemsize]
                if request.ending:
                    self._send(request, self._recordings.pop(request), None)
        if result.states:
            asked = self._asked.popleft()
            for request_id, states in _by_request(result.states):
                self._send(*asked[request_id], states)
            self._credit -= 0 if result.states.data is None else _SECONDS_PER_BYTE * result.states.data.nbytes
        spent = result.recording_seconds + self._clock() - began
        self._credit = min(_SAVED_SECONDS, self._credit + TIME_SHARE * done.seconds - spent)

    def _ready(self, with_states: bool) -> list[TrainerChannel]:
        return [each for each in self.trainers.values() if each.with_states == with_states and each.ready]

    def _send(self, request: Request, rows: bytearray, states: HiddenStates | None) -> None:
        trainers = self._ready(states is not None)
        if not trainers:
            return
        sampling = request.sampling if self._shared_noise else replace(request.sampling, temperature=0.0)
        if sample := to_sample(request.tokens, request.prompt_length, sampling, bytes(rows), states):
            for trainer in trainers:
                trainer.send_sample(structs.replace(sample, fingerprint=self.fingerprint))


def _may_record(request: Request) -> bool:
    """Excludes private requests, and constrained ones, whose forced tokens a replay would count as misses."""
    sampling = request.sampling
    private = sampling.cache_salt or not request.speculation.learn
    return not (private or request.constrained) and request.remaining >= _LEAST_ANSWER


def to_sample(
    text: Sequence[int], prompt_length: int, sampling: Sampling, rows: bytes, states: HiddenStates | None
) -> TrainingSample | None:
    """Makes a sample of a finished request. `sampling` is as sent to the drafter.

    Returns None if a penalty depends on tokens that the sample lacks, since a replay would then differ.
    """
    length = len(text)
    most = HEAD_SAMPLE_TOKENS if states else SAMPLE_TOKENS
    cut = max(0, length - most)
    # The first tokens after a cut follow from text that the drafter is not shown, so they are only context.
    answer = min(len(rows) // TOPK_LOGPROBS.itemsize, most - most // 4 if cut else most)
    skipped = length - answer - prompt_length
    if (
        answer < _LEAST_ANSWER
        or (cut and sampling.repetition_penalty != 1)
        or (skipped and (sampling.presence_penalty or sampling.frequency_penalty))
    ):
        return None
    sampling = replace(
        sampling,
        min_tokens=max(0, sampling.min_tokens - skipped),
        logprobs=None,
        prompt_logprobs=None,
        cut_tokens=cut,
    )
    topk_logprobs, tokens = np.frombuffer(rows, TOPK_LOGPROBS)[-answer:], tuple(text[cut:])
    packed = topk_logprobs["tokens"].tobytes(), topk_logprobs["logprobs"].tobytes()
    return TrainingSample(tokens, len(tokens) - answer, sampling, *packed, states)


def _by_request(states: HiddenStates) -> Iterator[tuple[str, HiddenStates]]:
    """Splits hidden states by request. The parts are keyed by an empty id, so trainers see no request ids."""
    end = 0
    for request_id, length in states.lengths.items():
        assert states.data is not None
        end += length
        yield request_id, HiddenStates({"": length}, states.dtype, states.data[end - length : end])
