"""The main loop of online learning, which trains a copy of a drafter on the traffic that it serves.

The loop buffers samples, trains the student on a segment of them, and evaluates it on held-out samples. A
student that beats the serving version is promoted. On later traffic it is then confirmed or rolled back.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from engine.loader.overlay import save_overlay
from engine.logs import logger
from engine.model.spec import DraftSpec, Runtime
from engine.samples import LearningOutcome, LearningStatus, LearningTrial, TrainingSample
from proposers.options import LearningOptions
from proposers.training.online.buffer import BufferedSample, SampleBuffer
from proposers.training.online.comparison import Evidence
from proposers.training.online.progress import SegmentProgress
from proposers.training.online.schedule import TrainingSchedule
from proposers.training.online.scoring import VersionScorer
from proposers.training.online.split import MIN_GROUPS, DuplicateGroup, HeldOutSplit
from proposers.training.online.student import Student
from proposers.training.online.version_manager import VersionManager
from proposers.training.online.version_store import VersionStore

ENOUGH_NEW = 24  # New samples are split into training and held-out sets once there are this many.
_STEP_SAMPLES = 4
_MIN_ANSWER = 3  # Prefill gives an answer's first token, and the last token needs no draft.
_MIN_FRESH = 16  # The check after a promotion needs this many groups of new samples.
_MAX_SCORED = 64  # in one step of a comparison
_ENOUGH_TO_CONFIRM = 96  # On this many samples, the check after a promotion ends even if it is in doubt.
_LOSS_SAMPLES = 16
_MIN_PROGRESS = 0.01  # the relative fall of the held-out loss for which an epoch counts as an improvement
_RETRY_SECONDS = 10.0  # The delay doubles after each failure, up to one of the limits below.
_MAX_DISK_SECONDS, _MAX_SWAP_SECONDS = 80.0, 3600.0

Activity = Literal["collecting", "training", "scoring"]


class Learner:
    """Trains one drafter, and decides which of its versions should serve.

    One thread calls `work`, and any thread may call the other methods. `give_way` is called between small
    pieces of work, and blocks while the server needs the hardware.
    """

    def __init__(
        self, options: LearningOptions, spec: DraftSpec, runtime: Runtime, give_way: Callable[[], None]
    ) -> None:
        """`runtime` is the drafter's, on the trainer's device. Its overlay comes from the learning folder."""
        assert options.learn
        self._wait, self._waited = give_way, 0.0
        self._waiting_since: float | None = None
        self._activity: Activity = "collecting"
        self._needs_states = bool(spec.aux_layers)
        self._buffer, self._split = SampleBuffer(), HeldOutSplit()
        self._schedule = TrainingSchedule()
        self._progress = SegmentProgress(lambda: (self._waiting_since or time.monotonic()) - self._waited)
        self._scorer = VersionScorer(options, spec, runtime, self._give_way)
        self._versions = VersionStore(options.learn.folder, options, spec)
        self._segment: list[BufferedSample] = []  # the samples left to train on before the next evaluation
        self._evaluation_due = False
        self._last_loss: tuple[list[int], float] = [], math.inf  # held-out samples, and the loss on them
        self._fresh_after = 0  # Samples up to this number cannot check the latest promotion, or have done so.
        self._checks = defaultdict[int, Evidence](Evidence)  # of the latest promotion, by earlier version
        self._error: str | None = None
        self._record_error: str | None = None
        self._pause = self._resume_at = 0.0
        try:
            self._manager = VersionManager(self._versions)
            self._student = Student(spec, replace(runtime, overlay=self.wanted), self._give_way)
        except BaseException:
            self.close()
            raise
        curve = self._manager.record.curve
        self._trained_on = curve[-1].trained_on if curve else 0

    @property
    def wanted(self) -> str | None:
        """The folder of the version to serve. After a change, `work` waits for `took_over` or `refused`."""
        return self._versions.path(self._manager.record.best)

    def add(self, sample: TrainingSample) -> None:
        whole = sample.states is not None or not self._needs_states
        if whole and len(sample.tokens) - sample.prompt_length >= _MIN_ANSWER:
            self._buffer.add(sample)

    def took_over(self, version: str | None) -> None:
        """Notes that the draft workers now serve `version`."""
        if version == self.wanted:
            self._error, self._pause, self._resume_at = None, 0.0, 0.0
            self._manager.end_swap(version, succeeded=True)

    def refused(self, version: str | None, cause: str) -> None:
        """Notes that the draft workers could not load `version`. The decision is undone and retried later."""
        self._back_off(f"{version or 'The original model'} could not take over: {cause}", _MAX_SWAP_SECONDS)
        self._evaluation_due |= self._manager.record.promotions > self._manager.settled.promotions
        self._manager.end_swap(version, succeeded=False)

    def status(self) -> LearningStatus:
        record, buffered = self._manager.settled, self._buffer.buffered()
        set_aside = sum(each.prompt.group.set_aside for each in buffered if each.prompt)
        return replace(
            record.learning_status(),
            state="giving_way" if self._waiting_since else self._activity,
            buffered=len(buffered),
            set_aside=set_aside,
            error=self._error or self._record_error,
            epoch=self._schedule.epoch if self._progress.total else 0,
            trained=self._progress.done,
            to_train=self._progress.total,
            seconds_left=self._progress.seconds_left(min(_MAX_SCORED, set_aside)),
        )

    def work(self) -> bool:
        """Runs one training step, evaluation or check. Returns False if there is nothing to do for now."""
        worked = False
        if not self._manager.swapping and self._manager.repair():
            self._reset_student()
        if not self._manager.swapping and time.monotonic() >= self._resume_at:
            worked = self._next_task()
        self._save()
        if not worked:
            self._activity = "collecting"
        return worked

    def finish(self) -> None:
        """Cuts the current segment short, and gives the training so far its trial."""
        self._segment = []
        while self._evaluation_due and self.work():
            self.took_over(self.wanted)

    def close(self) -> None:
        """Unlocks the learning folder for another trainer."""
        self._versions.close()

    def _next_task(self) -> bool:
        if self._segment:
            self._train()
            return True
        self._split_new()
        buffered = self._buffer.buffered()
        fresh = _scorable(each for each in buffered if each.number > self._fresh_after)
        set_aside = _scorable(each for each in buffered if each.prompt and each.prompt.group.set_aside)
        if self._manager.baselines and _group_count(fresh) >= _MIN_FRESH:
            self._confirm_or_roll_back(fresh)
        elif _group_count(set_aside) < MIN_GROUPS:
            return False
        elif self._evaluation_due:
            with self._progress.trial():
                self._evaluate(set_aside)
        else:
            self._segment = self._schedule.next_segment(self._training_set())
            return bool(self._segment)
        return True

    def _training_set(self) -> list[BufferedSample]:
        return [each for each in self._buffer.buffered() if each.prompt and not each.prompt.group.set_aside]

    def _split_new(self) -> None:
        if sum(not each.prompt for each in self._buffer.buffered()) < ENOUGH_NEW:
            return
        self._give_way()
        new = [each for each in self._buffer.buffered() if not each.prompt]
        for each, prompt in zip(new, self._split.assign([each.sample for each in new]), strict=True):
            each.prompt = prompt
        self._buffer.drop_near_duplicates()

    def _train(self) -> None:
        self._activity, self._evaluation_due = "training", True
        self._give_way()
        step, self._segment = self._segment[:_STEP_SAMPLES], self._segment[_STEP_SAMPLES:]
        for each in step:
            self._trained_on += not each.trained
            each.trained = _group(each).trained_on = True
        with self._progress.training(len(step), len(self._segment)):
            self._student.step([each.sample for each in step])

    def _evaluate(self, samples: list[BufferedSample]) -> None:
        """Compares the student with the serving version on held-out samples, and promotes it if it wins.

        A small gain is deferred once while another epoch is due, which saves a swap. The deferred version is
        saved, and is promoted if the student does not win the next evaluation or the trainer restarts.
        """
        self._activity, manager, evidence = "scoring", self._manager, Evidence()
        try:
            self._give_way()
            staged = self._versions.stage(partial(save_overlay, self._student.tensors()))
            self._gather(evidence, staged, samples)
            if evidence.result.is_in_doubt:  # Samples that it has yet to train on are as good as held out.
                more = _scorable(each for each in self._buffer.buffered() if each not in samples)
                self._gather(evidence, staged, more)
                samples = samples + more
            result, self._evaluation_due = evidence.result, False
            self._schedule.improving |= (
                self._loss_fell(samples[:_LOSS_SAMPLES]) and result.gain > -result.noise
            )
            self._segment = self._schedule.next_epoch(self._training_set())
            may_wait = bool(self._segment) and not (result.is_large_gain or manager.record.deferred)
            if promoted := result.repays_swap and not may_wait:
                manager.promote(self._trial(evidence, "promoted"))
            elif result.repays_swap:
                manager.defer(self._trial(evidence, "deferred"))
        except OSError as error:
            self._evaluation_due = True
            return self._back_off(f"A learned version could not be written: {error}", _MAX_DISK_SECONDS)
        finally:
            self._versions.discard()
        if promoted:
            for each, score in zip(samples, evidence.candidate, strict=True):
                each.score = manager.record.latest, score
        else:
            self._error, self._pause = None, 0.0
        if not result.repays_swap:
            manager.decline(self._trial(evidence, "declined"))
            manager.promote_deferred()
        if manager.swapping:
            self._fresh_after = self._buffer.arrived
            self._checks.clear()
        if result.gain < -result.noise:
            self._reset_student()

    def _loss_fell(self, samples: Sequence[BufferedSample]) -> bool:
        """Whether the held-out loss has fallen since the last evaluation. On other samples it may have."""
        (scored, before), numbers = self._last_loss, [each.number for each in samples]
        self._last_loss = _, loss = numbers, self._student.loss([each.sample for each in samples])
        return numbers != scored or loss < (1 - _MIN_PROGRESS) * before

    def _confirm_or_roll_back(self, fresh: Sequence[BufferedSample]) -> None:
        """Compares a promoted version with earlier ones on new samples. If in doubt, it waits for more."""
        self._activity, manager = "scoring", self._manager
        for baseline in manager.baselines:
            self._gather(self._checks[baseline], self._versions.path(baseline), fresh)
        self._fresh_after = max(each.number for each in fresh)
        baseline = max(manager.baselines, key=lambda each: self._checks[each].result.expected_gain)
        result = (evidence := self._checks[baseline]).result
        if result.is_in_doubt and len(evidence) < _ENOUGH_TO_CONFIRM:
            return
        self._checks.clear()
        if result.repays_swap:
            manager.roll_back(self._trial(evidence, "rolled_back"), baseline)
            self._reset_student()
        else:
            manager.confirm(self._trial(evidence, "confirmed"))

    def _gather(self, evidence: Evidence, rival: str | None, samples: Sequence[BufferedSample]) -> None:
        """Adds a rival version's scores, and the serving version's, which are cached with the samples."""
        version, scores = (
            self._manager.settled.best,
            self._scorer.score(rival, [each.sample for each in samples]),
        )
        unknown = [each for each in samples if not each.score or each.score[0] != version]
        found = self._scorer.score(self._versions.path(version), [each.sample for each in unknown])
        for each, score in zip(unknown, found, strict=True):
            each.score = version, score
        evidence.add([each.score[1] for each in samples if each.score], scores, list(map(_group, samples)))

    def _trial(self, evidence: Evidence, outcome: LearningOutcome) -> LearningTrial:
        result = evidence.result
        figures = result.serving, result.candidate, result.noise
        return LearningTrial(time.time(), self._trained_on, len(evidence), *figures, outcome)

    def _reset_student(self) -> None:
        self._last_loss, self._evaluation_due, self._schedule.improving = ([], math.inf), False, False
        self._segment = []
        self._student.reset(self.wanted)

    def _save(self) -> None:
        try:
            self._manager.save()
            self._record_error = None
        except OSError as error:
            self._record_error = f"The record of the learned versions could not be written: {error}"

    def _back_off(self, error: str, most_seconds: float) -> None:
        self._error, self._pause = error, min(max(_RETRY_SECONDS, 2 * self._pause), most_seconds)
        self._resume_at = time.monotonic() + self._pause
        logger.warning("Learning goes on in %.0f s. %s", self._pause, error)

    def _give_way(self) -> None:
        self._waiting_since = began = time.monotonic()
        self._wait()
        self._waiting_since, self._waited = None, self._waited + time.monotonic() - began


def _group(buffered: BufferedSample) -> DuplicateGroup:
    assert buffered.prompt
    return buffered.prompt.group


def _group_count(samples: Iterable[BufferedSample]) -> int:
    return len(set(map(_group, samples)))


def _scorable(samples: Iterable[BufferedSample]) -> list[BufferedSample]:
    """Returns the latest samples that resemble nothing trained on, taking from each group in turn."""
    counts: Counter[DuplicateGroup] = Counter()
    turns = {}
    for each in reversed([each for each in samples if each.prompt and each.prompt.unseen]):
        counts[_group(each)] += 1
        turns[each] = counts[_group(each)]
    return sorted(turns, key=turns.__getitem__)[:_MAX_SCORED]
