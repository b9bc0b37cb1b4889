"""Tracks how far a trainer is on the way to its next trial, and estimates the time that is left."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SCORING_SHARE = 0.3  # Until a trial has been timed, scoring a sample is taken to cost this much of training.


class SegmentProgress:
    """Times the training and scoring. Its clock stands still while the trainer gives way to requests."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.done = self.total = 0  # the samples of the current segment
        self._trained, self._training_seconds = 0, 0.0
        self._trial_seconds: float | None = None
        self._trial_began: float | None = None

    @contextmanager
    def training(self, samples: int, remaining: int) -> Iterator[None]:
        """Times one step on `samples`, after which the segment has `remaining` more."""
        if self.done + samples + remaining != self.total:
            self.done, self.total = 0, samples + remaining
        began = self._clock()
        yield
        self.done, self._trained = self.done + samples, self._trained + samples
        self._training_seconds += self._clock() - began

    @contextmanager
    def trial(self) -> Iterator[None]:
        self._trial_began = began = self._clock()
        try:
            yield
        finally:
            self._trial_began, self._trial_seconds = None, self._clock() - began
            self.done = self.total = 0

    def seconds_left(self, scored: int) -> float | None:
        """The seconds of work until a trial on `scored` samples has ended, or None if that is not known."""
        if not (self._trained and self.total):
            return None
        each, began = self._training_seconds / self._trained, self._trial_began
        trial = self._trial_seconds or 2 * _SCORING_SHARE * each * scored  # Two versions are scored.
        return max(
            0.0, (self.total - self.done) * each + trial - (0 if began is None else self._clock() - began)
        )
