"""The replay buffer: the most recent training samples, kept in memory only."""

import threading
from collections import Counter
from dataclasses import dataclass, field

from engine.lessons import Lesson
from engine.stats.counts import Acceptance
from proposers.learning.split import Prompt

MOST_LESSONS, MOST_BYTES = 1024, 512 << 20
MOST_REPEATS, MOST_NEAR_DUPLICATES = 4, 8
_NUMBER_BYTES = 40  # the size of a Python int and of its slot in a tuple


@dataclass(slots=True, eq=False)
class Held:
    """A sample in the buffer, with what the learner has recorded about it."""

    number: int  # Samples are numbered in order of arrival.
    lesson: Lesson = field(repr=False)
    prompt: Prompt | None = None  # None until the sample is assigned to training or set aside
    studied: bool = False
    score: tuple[int, Acceptance] | None = None  # a version's number, and its acceptance on this sample


class Buffer:
    """A thread-safe buffer that evicts its oldest samples, and keeps only a few samples of any one prompt."""

    def __init__(self, most_lessons: int = MOST_LESSONS, most_bytes: int = MOST_BYTES) -> None:
        self._most_lessons, self._most_bytes = most_lessons, most_bytes
        self._lock = threading.Lock()
        self._held: dict[Held, int] = {}  # the hash of each sample's prompt
        self._repeats: dict[int, list[Held]] = {}  # the samples of each prompt, by that hash
        self.bytes = self.arrived = 0

    def add(self, lesson: Lesson) -> None:
        if (size := _size(lesson)) > self._most_bytes:
            return
        key = hash(Prompt.tokens_of(lesson))
        with self._lock:
            self.arrived += 1
            held = Held(self.arrived, lesson)
            self._held[held], self.bytes = key, self.bytes + size
            repeats = self._repeats.setdefault(key, [])
            repeats.append(held)
            if len(repeats) > MOST_REPEATS:
                self._remove(repeats[0])
            while len(self._held) > self._most_lessons or self.bytes > self._most_bytes:
                self._remove(next(iter(self._held)))

    def held(self) -> list[Held]:
        """Returns the samples, oldest first."""
        with self._lock:
            return list(self._held)

    def thin(self) -> None:
        """Keeps only the latest few samples of each group of near-duplicates."""
        counts: Counter[object] = Counter()
        with self._lock:
            for held in list(reversed(self._held)):
                if held.prompt:
                    counts[held.prompt.group] += 1
                    if counts[held.prompt.group] > MOST_NEAR_DUPLICATES:
                        self._remove(held)

    def _remove(self, held: Held) -> None:
        key = self._held.pop(held)
        self.bytes -= _size(held.lesson)
        self._repeats[key].remove(held)
        if not self._repeats[key]:
            del self._repeats[key]


def _size(lesson: Lesson) -> int:
    sampling, states = lesson.sampling, lesson.states
    numbers = len(lesson.tokens) + 3 * len(sampling.logit_bias) + 2 * len(sampling.stop_token_ids)
    return (
        _NUMBER_BYTES * numbers
        + len(lesson.packed_tokens)
        + len(lesson.packed_logprobs)
        + (states.data.nbytes if states and states.data is not None else 0)
    )
