"""Trains a copy of a drafter on the lessons that it is given, and decides which version should serve."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from engine.lessons import Learning, Lesson, Outcome, Trial
from engine.logs import logger
from engine.model.overlay import save_overlay
from engine.model.spec import DraftSpec, Runtime
from engine.stats.counts import Acceptance
from proposers.learning.buffer import Buffer, Held
from proposers.learning.comparison import RISK, Comparison, compare, risk_after
from proposers.learning.schedule import Schedule
from proposers.learning.scoring import Scorer
from proposers.learning.split import LEAST_SAMPLES, Sample, Split
from proposers.learning.student import Student
from proposers.learning.succession import Succession
from proposers.learning.versions import Versions
from proposers.options import LearningOptions

ENOUGH_NEW = 24  # lessons, before any work is done
_STEP_LESSONS = 4
_LEAST_ANSWER = 3  # tokens: the first comes with the prompt, and the last needs no guess
_LEAST_FRESH, _MOST_SCORED = 16, 64
_LEAST_PROGRESS = 0.01
_RETRY_SECONDS = 10.0  # doubled after each failure, up to these
_MOST_DISK_SECONDS, _MOST_SWAP_SECONDS = 80.0, 3600.0

Activity = Literal["collecting", "training", "scoring"]


class Learner:
    """One thread calls `work`. Any thread may call the rest."""

    def __init__(
        self, options: LearningOptions, spec: DraftSpec, runtime: Runtime, give_way: Callable[[], None]
    ) -> None:
        """`runtime` is the drafter's, on the trainer's device. The folder decides its overlay."""
        assert options.learn
        self._wait, self._waiting, self._waited = give_way, False, 0.0
        self._activity: Activity = "collecting"
        self._reads_states = bool(spec.taps)
        self._buffer, self._split = Buffer(), Split()
        self._schedule = Schedule(lambda: time.monotonic() - self._waited)
        self._scorer = Scorer(options, spec, runtime, self._give_way)
        self._versions = Versions(options.learn.folder, options, spec)
        self._stretch: list[Held] = []
        self._trial_due = False
        self._lead = 0.0  # of the copy over the serving version, at its last trial
        self._fresh_after = 0  # the last lesson that came before the latest promotion
        self._error: str | None = None
        self._record_error: str | None = None
        self._pause = self._resume_at = 0.0
        try:
            self._succession = Succession(self._versions)
            self._student = Student(spec, replace(runtime, overlay=self.wanted), self._give_way)
        except BaseException:
            self.close()
            raise
        curve = self._succession.record.curve
        self._trained_on = curve[-1].trained_on if curve else 0

    @property
    def wanted(self) -> str | None:
        """The version that should serve. After it changes, work waits for `took_over` or `refused`."""
        return self._versions.path(self._succession.record.best)

    def add(self, lesson: Lesson) -> None:
        whole = lesson.states is not None or not self._reads_states
        if whole and len(lesson.tokens) - lesson.prompt_length >= _LEAST_ANSWER:
            self._buffer.add(lesson)

    def took_over(self, version: str | None) -> None:
        if version == self.wanted:
            self._error, self._pause, self._resume_at = None, 0.0, 0.0
            self._succession.end_swap(version, succeeded=True)

    def refused(self, version: str | None, cause: str) -> None:
        """The decision is undone, and its trial is held again later."""
        self._fail(f"{version or 'The original model'} could not take over: {cause}", _MOST_SWAP_SECONDS)
        self._trial_due |= self._succession.record.promotions > self._succession.settled.promotions
        self._succession.end_swap(version, succeeded=False)

    def status(self) -> Learning:
        record, held = self._succession.settled, self._buffer.held()
        return replace(
            record.standing(),
            state="giving_way" if self._waiting else self._activity,
            buffered=len(held),
            set_aside=sum(each.prompt.sample.set_aside for each in held if each.prompt),
            error=self._error or self._record_error,
        )

    def work(self) -> bool:
        """Does one piece of work. False if there is none for now."""
        worked = False
        if not self._succession.swapping and self._succession.mend():
            self._start_again()
        if not self._succession.swapping and time.monotonic() >= self._resume_at:
            worked = self._next_piece()
        self._save()
        if not worked:
            self._activity = "collecting"
        return worked

    def close(self) -> None:
        """Frees the folder for another trainer."""
        self._versions.close()

    def _next_piece(self) -> bool:
        if self._stretch:
            self._train()
            return True
        self._sort()
        held = self._buffer.held()
        fresh = _scorable(each for each in held if each.number > self._fresh_after)
        set_aside = _scorable(each for each in held if each.prompt and each.prompt.sample.set_aside)
        if self._succession.rivals and _sample_count(fresh) >= _LEAST_FRESH:
            self._check(fresh)
        elif _sample_count(set_aside) < LEAST_SAMPLES:
            return False
        elif self._trial_due:
            self._try(set_aside)
        else:
            self._stretch = self._schedule.next_stretch(self._training_side())
            return bool(self._stretch)
        return True

    def _training_side(self) -> list[Held]:
        return [each for each in self._buffer.held() if each.prompt and not each.prompt.sample.set_aside]

    def _sort(self) -> None:
        if sum(not each.prompt for each in self._buffer.held()) < ENOUGH_NEW:
            return
        self._give_way()
        new = [each for each in self._buffer.held() if not each.prompt]
        for each, prompt in zip(new, self._split.place([each.lesson for each in new]), strict=True):
            each.prompt = prompt
        self._buffer.thin()

    def _train(self) -> None:
        self._activity, self._trial_due = "training", True
        self._give_way()
        step, self._stretch = self._stretch[:_STEP_LESSONS], self._stretch[_STEP_LESSONS:]
        for each in step:
            self._trained_on += not each.studied
            each.studied = _sample(each).trained_on = True
        self._student.step([each.lesson for each in step])

    def _try(self, lessons: Sequence[Held]) -> None:
        """The copy against the version that serves.

        A winner waits while it has another pass to make. Were it promoted now, that pass would have to
        beat it by more than the noise, and what the last passes add would seldom be served. It is saved
        meanwhile, and takes over if the next trial is lost or the trainer ends.
        """
        self._activity, succession = "scoring", self._succession
        try:
            self._give_way()
            staged = self._versions.stage(partial(save_overlay, self._student.tensors()))
            scores = self._scorer.score(staged, [each.lesson for each in lessons])
            result, self._trial_due = self._against_serving(lessons, scores), False
            self._schedule.gaining |= result.gain > self._lead + _LEAST_PROGRESS * result.serving
            self._stretch = self._schedule.next_pass(self._training_side())
            wins = result.wins(risk_after(succession.record.tries))
            if promoted := wins and not self._stretch:
                succession.promote(self._trial(result, lessons, "promoted"))
            elif wins:
                succession.defer(self._trial(result, lessons, "deferred"))
        except OSError as error:
            self._trial_due = True
            return self._fail(f"A learned version could not be written: {error}", _MOST_DISK_SECONDS)
        finally:
            self._versions.discard()
        if promoted:
            self._lead, self._fresh_after = 0.0, self._buffer.arrived
            for each, score in zip(lessons, scores, strict=True):
                each.score = succession.record.latest, score
            return
        self._lead, self._error, self._pause = result.gain, None, 0.0
        if not wins:
            succession.decline(self._trial(result, lessons, "declined"))
            succession.promote_deferred()
        if succession.swapping:
            self._lead, self._fresh_after = 0.0, self._buffer.arrived
        if result.gain < -result.noise:
            self._start_again()

    def _check(self, fresh: Sequence[Held]) -> None:
        """The version that serves against those before it."""
        self._activity, succession, lessons = "scoring", self._succession, [each.lesson for each in fresh]
        results = {
            rival: self._against_serving(fresh, self._scorer.score(self._versions.path(rival), lessons))
            for rival in succession.rivals
        }
        wins = {rival: result.wins(RISK / len(results)) for rival, result in results.items()}
        rival = max(results, key=lambda rival: (wins[rival], results[rival].gain))
        if wins[rival]:
            succession.roll_back(self._trial(results[rival], fresh, "rolled_back"), rival)
            self._start_again()
        else:
            succession.confirm(self._trial(results[rival], fresh, "confirmed"))

    def _against_serving(self, lessons: Sequence[Held], scores: Sequence[Acceptance]) -> Comparison:
        version = self._succession.settled.best
        unknown = [each for each in lessons if not each.score or each.score[0] != version]
        found = self._scorer.score(self._versions.path(version), [each.lesson for each in unknown])
        for each, score in zip(unknown, found, strict=True):
            each.score = version, score
        return compare([each.score[1] for each in lessons if each.score], scores, list(map(_sample, lessons)))

    def _trial(self, result: Comparison, lessons: Sequence[Held], outcome: Outcome) -> Trial:
        figures = result.serving, result.candidate, result.noise
        return Trial(time.time(), self._trained_on, len(lessons), *figures, outcome)

    def _start_again(self) -> None:
        self._lead, self._trial_due, self._schedule.gaining = 0.0, False, False
        self._stretch = []
        self._student.reset(self.wanted)

    def _save(self) -> None:
        try:
            self._succession.save()
            self._record_error = None
        except OSError as error:
            self._record_error = f"The record of the learned versions could not be written: {error}"

    def _fail(self, error: str, most_seconds: float) -> None:
        self._error, self._pause = error, min(max(_RETRY_SECONDS, 2 * self._pause), most_seconds)
        self._resume_at = time.monotonic() + self._pause
        logger.warning("Learning goes on in %.0f s. %s", self._pause, error)

    def _give_way(self) -> None:
        self._waiting, began = True, time.monotonic()
        self._wait()
        self._waiting, self._waited = False, self._waited + time.monotonic() - began


def _sample(held: Held) -> Sample:
    assert held.prompt
    return held.prompt.sample


def _sample_count(lessons: Iterable[Held]) -> int:
    return len(set(map(_sample, lessons)))


def _scorable(lessons: Iterable[Held]) -> list[Held]:
    """The latest that resemble nothing trained on. Every sample has one before any has two."""
    counts: Counter[Sample] = Counter()
    turns = {}
    for each in reversed([each for each in lessons if each.prompt and each.prompt.unseen]):
        counts[_sample(each)] += 1
        turns[each] = counts[_sample(each)]
    return sorted(turns, key=turns.__getitem__)[:_MOST_SCORED]
