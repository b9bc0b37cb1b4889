"""Records some of a router's requests, within a share of its time, and hands their lessons to teachers."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from engine.contracts import LessonChannel
from engine.lessons import HEAD_LESSON_TOKENS, LESSON_TOKENS, LIKELIEST, Lesson
from engine.messages import States
from engine.rounds.request import Request
from engine.rounds.settling import Round

MOST_RECORDED = 32  # requests at a time
TIME_SHARE = 0.015  # of the rounds' time. Once recording has taken more, no request joins until it is repaid.
_SAVED_SECONDS = 0.25  # of that share at the start, and at most: a quiet hour must not pay for a slow minute
_SECONDS_PER_BYTE = 1e-9  # about what states cost on their way from the target
_LEAST_ANSWER = 2  # the first token is never drafted

Recording = tuple[Request, bytearray]  # with a `LIKELIEST` for each of its latest tokens


class Teaching:
    def __init__(self, shared_noise: bool, clock: Callable[[], float]) -> None:
        self.teachers: dict[str, LessonChannel] = {}
        self._shared_noise, self._clock = shared_noise, clock
        self._recordings: dict[Request, bytearray] = {}
        self._parting: dict[str, Recording] = {}  # ended, and to be dropped by the next step
        self._asked: deque[dict[str, Recording]] = deque()  # for each step whose states have yet to come
        self._credit = _SAVED_SECONDS

    def set_busy(self, busy: bool) -> None:
        for teacher in self.teachers.values():
            teacher.set_busy(busy)

    def records(self, request: Request) -> bool:
        """Decides that for a request which is being added to the target."""
        if (
            self.teachers
            and self._credit >= 0
            and len(self._recordings) < MOST_RECORDED
            and _may_teach(request)
            and any(teacher.ready for teacher in self.teachers.values())
        ):
            self._recordings.setdefault(request, bytearray())
        return request in self._recordings

    def leave(self, request: Request) -> None:
        """One that has ended keeps its recording until its last round is settled."""
        if not request.ending:
            self._recordings.pop(request, None)
        elif request in self._recordings and self._ready(with_states=True):
            self._parting[request.id] = request, self._recordings[request]

    def wanted_states(self) -> Mapping[str, range]:
        """For the next step, which drops these requests."""
        if not self._parting:
            return {}
        asked, self._parting = self._parting, {}
        self._asked.append(asked)
        lengths = {i: len(request.tokens) for i, (request, _) in asked.items()}
        return {i: range(max(0, length - HEAD_LESSON_TOKENS), length - 1) for i, length in lengths.items()}

    def start_over(self) -> None:
        """For a target that holds nothing."""
        self._parting.clear()
        self._asked.clear()

    def settle(self, done: Round) -> None:
        if not (self.teachers or self._recordings or self._asked):
            return
        began, result = self._clock(), done.result
        for request, verdict, count in done.advanced:
            if (rows := self._recordings.get(request)) is not None:
                if not verdict.likeliest:  # the target cannot say
                    rows.clear()
                rows += verdict.likeliest[: count * LIKELIEST.itemsize]
                del rows[: -LESSON_TOKENS * LIKELIEST.itemsize]
                if request.ending:
                    self._teach(request, self._recordings.pop(request), None)
        if result.states:
            asked = self._asked.popleft()
            for request_id, states in _apart(result.states):
                self._teach(*asked[request_id], states)
            self._credit -= 0 if result.states.data is None else _SECONDS_PER_BYTE * result.states.data.nbytes
        spent = result.recording_seconds + self._clock() - began
        self._credit = min(_SAVED_SECONDS, self._credit + TIME_SHARE * done.whole - spent)

    def _ready(self, with_states: bool) -> list[LessonChannel]:
        return [each for each in self.teachers.values() if each.with_states == with_states and each.ready]

    def _teach(self, request: Request, rows: bytearray, states: States | None) -> None:
        teachers = self._ready(states is not None)
        if teachers and (lesson := _lesson(request, bytes(rows), states, self._shared_noise)):
            for teacher in teachers:
                teacher.teach(lesson)


def _may_teach(request: Request) -> bool:
    """A replay has no masks, so it would count every token that a grammar forces as the drafter's miss."""
    sampling = request.sampling
    private = sampling.cache_salt or not request.speculation.learn
    return not (private or request.constrained) and request.remaining >= _LEAST_ANSWER


def _lesson(request: Request, rows: bytes, states: States | None, shared_noise: bool) -> Lesson | None:
    """None if a penalty counts tokens that the lesson lacks, since a replay would then pick others."""
    sampling, length = request.sampling, len(request.tokens)
    most = HEAD_LESSON_TOKENS if states else LESSON_TOKENS
    cut = max(0, length - most)
    # The first tokens after a cut follow from text that the drafter is not shown, so they are only context.
    answer = min(len(rows) // LIKELIEST.itemsize, most - most // 4 if cut else most)
    skipped = length - answer - request.prompt_length
    if (
        answer < _LEAST_ANSWER
        or (cut and sampling.repetition_penalty != 1)
        or (skipped and (sampling.presence_penalty or sampling.frequency_penalty))
    ):
        return None
    sampling = replace(
        sampling,
        temperature=sampling.temperature if shared_noise else 0.0,  # as the drafter is told
        min_tokens=max(0, sampling.min_tokens - skipped),
        logprobs=None,
        prompt_logprobs=None,
        cut_tokens=cut,
    )
    likeliest, tokens = np.frombuffer(rows, LIKELIEST)[-answer:], tuple(request.tokens[cut:])
    packed = likeliest["tokens"].tobytes(), likeliest["logprobs"].tobytes()
    return Lesson(tokens, len(tokens) - answer, sampling, *packed, states)


def _apart(states: States) -> Iterator[tuple[str, States]]:
    """Each request's own, which do not carry its id."""
    end = 0
    for request_id, length in states.lengths.items():
        assert states.data is not None
        end += length
        yield request_id, States({"": length}, states.dtype, states.data[end - length : end])
