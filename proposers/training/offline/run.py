"""The main loop of `outrider train`, which trains a new MTP head for a target within a time budget.

The target answers the prompts, the head is trained on those answers, and it is scored on held-out prompts.
"""

import hashlib
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import psutil
import torch

from engine.contracts import Proposer
from engine.errors import ConfigError
from engine.messages import HiddenStates, Sampling
from engine.model.spec import ModelSpec, Runtime
from engine.native.loading import load_decoder, time_passes
from engine.stats.counts import Acceptance
from proposers.mtp import MtpOptions
from proposers.ngram import NgramOptions
from proposers.training.offline.answers import MIN_KEPT_TOKENS, AnswerCollector, AnswerTask, TrainingAnswer
from proposers.training.offline.new_head import WINDOW, frequent_tokens, initial_weights, layer_config
from proposers.training.offline.run_folders import RunFolders, WriteError
from proposers.training.offline.speedup import SpeedupEstimate, estimate_speedup
from proposers.training.offline.trainer import AnswerDataset, HeadTrainer
from proposers.training.replay import RecordedRequest, replay

DEPTH = 3  # The head is scored on chains of this many draft tokens.
_LOOKUP_DEPTH = 7
_ANSWER_TOKENS, _PROMPT_TOKENS = 192, 384
_MAX_SET_ASIDE, _SET_ASIDE_TOKENS = 24, 96
_ANSWERING_SHARE = 0.5  # the part of the time budget that generates training data
_SCORING_SHARE, _SCORING_SECONDS = 0.1, 25.0  # The smaller of the two is reserved for scoring.
_SAVE_SECONDS = 30.0
_SET_ASIDE = "set-aside"

Show = Callable[[float, str], None]  # It reports the seconds used, and the current activity.


@dataclass(frozen=True, slots=True)
class TrainingResult:
    seconds: float
    tokens: int
    steps: int
    set_aside: int  # the number of held-out prompts
    acceptance: Acceptance
    without_states: Acceptance  # with the target's hidden states zeroed, as an ablation
    worth: SpeedupEstimate
    write_error: str | None  # why the head, or the state of its run, could not be saved


class TrainingRun:
    """One run of `outrider train`. It resumes from the work folder if that holds an earlier run."""

    def __init__(
        self,
        target: ModelSpec,
        runtime: Runtime,
        prompts: Sequence[Sequence[int]],
        out: Path,
        work: Path,
        show: Show,
        began: float,
    ) -> None:
        """`began` is when the time budget started, by `time.monotonic`."""
        room = min(_PROMPT_TOKENS, target.max_model_len // 2)
        self._answer_tokens = min(_ANSWER_TOKENS, target.max_model_len - room)
        # A long prompt costs as much as several answers, so only its ends (task and template) are kept.
        cut = {tuple(p if len(p) <= room else [*p[: room // 2], *p[-(room // 2) :]]) for p in prompts}
        ordered = sorted(cut)
        if len(ordered) < 2:
            raise ConfigError("Training needs at least two different prompts, so that one can be set aside.")
        random.Random(0).shuffle(ordered)
        aside = max(1, min(_MAX_SET_ASIDE, len(ordered) // 10))
        self._set_aside, self._prompts = ordered[:aside], ordered[aside:]
        self._target, self._runtime, self._show = target, runtime, show
        self._folder = RunFolders(out, work, target, hashlib.sha256(repr(ordered).encode()).hexdigest())
        self._progress = self._folder.progress
        self._origin = began - self._progress.seconds

    def complete(self, budget: float) -> TrainingResult:
        """`budget` is in seconds, and includes those of earlier runs in the same folder."""
        set_aside = self._generate_answers(budget)
        answers = self._folder.answers()
        if not answers or not set_aside:
            raise ConfigError(
                "The time ran out before the target had answered. Run again with more --minutes."
            )
        tokens = sum(len(answer.states) for answer in answers)
        head, write_error = self._trained_head(answers, budget)
        scored, ablated = (
            replay(head, [_with_states(answer, zeroed) for answer in set_aside], DEPTH)
            for zeroed in (False, True)
        )
        del head  # On a GPU, the target may need the head's memory.
        lookup = replay(
            NgramOptions.parse({}).build(), list(map(self._with_prompt, set_aside)), _LOOKUP_DEPTH
        )
        self._show(self._now(), "timing the target")
        pass_seconds = time_passes(load_decoder(self._target, self._runtime), _LOOKUP_DEPTH + 1)
        worth, steps = estimate_speedup(scored, lookup, pass_seconds), self._progress.steps
        acceptances = scored.acceptance, ablated.acceptance
        return TrainingResult(self._now(), tokens, steps, len(set_aside), *acceptances, worth, write_error)

    def _trained_head(self, answers: list[TrainingAnswer], budget: float) -> tuple[Proposer, str | None]:
        """Returns the trained head and any error in saving it. An unsaved head is still loaded and scored."""
        vocabulary = frequent_tokens(answers, self._target.vocab_size)
        trainer = self._new_trainer(answers, vocabulary)
        try:
            self._train(trainer, vocabulary, budget)
        except WriteError as error:
            with suppress(OSError, WriteError), tempfile.TemporaryDirectory() as spare:
                self._folder.save_head(trainer.weights(), vocabulary, Path(spare))
                return self._load_head(Path(spare)), str(error)
            raise
        del trainer  # On a GPU, the loaded head may need the trainer's memory.
        return self._load_head(self._folder.path), None

    def _load_head(self, folder: Path) -> Proposer:
        self._show(self._now(), "scoring")
        options = MtpOptions.parse({"model": str(folder)})
        return options.build(options.describe(self._target, None), options.runtime(self._runtime))

    def _with_prompt(self, answer: TrainingAnswer) -> RecordedRequest:
        """Restores the whole prompt for the n-gram lookup. A stored answer has only the prompt's end."""
        end = tuple(answer.tokens[: answer.prompt_length].tolist())
        prompt = next(prompt for prompt in self._set_aside if prompt[-len(end) :] == end)
        return RecordedRequest((*prompt, *answer.tokens[len(end) :].tolist()), len(prompt))

    def _now(self) -> float:
        self._progress.seconds = time.monotonic() - self._origin
        return self._progress.seconds

    def _generate_answers(self, budget: float) -> list[TrainingAnswer]:
        """Generates training answers into the work folder, and returns the held-out answers."""
        progress, folder = self._progress, self._folder
        set_aside = folder.answers(_SET_ASIDE)
        if set_aside and progress.budget >= budget:
            return set_aside
        self._show(self._now(), "loading the target")
        collector = AnswerCollector(self._target, self._runtime, self._answer_tokens)
        if not set_aside:
            set_aside = self._answer_set_aside(collector, self._now() + 0.15 * (budget - self._now()))
        began, earlier = self._now(), progress.answering_seconds
        until = began + _ANSWERING_SHARE * (budget - began + earlier) - earlier
        kept = sum(len(answer.states) for answer in folder.answers())
        most, saved, new = psutil.virtual_memory().available // (8 * self._target.width), began, []
        try:
            for answers in collector.answer(self._tasks()):
                new += answers
                kept += sum(len(answer.states) for answer in answers)
                progress.answering_seconds = earlier + self._now() - began
                self._show(progress.seconds, f"answering prompts: {kept:,} tokens")
                if progress.seconds >= until or kept >= most:
                    new += collector.interrupt()
                    break
                if progress.seconds > saved + _SAVE_SECONDS:
                    folder.add_answers(new)
                    saved, new = progress.seconds, []
        finally:
            folder.add_answers(new)
        return set_aside

    def _answer_set_aside(self, collector: AnswerCollector, until: float) -> list[TrainingAnswer]:
        answers: list[TrainingAnswer] = []
        tasks = [(prompt, Sampling(), WINDOW) for prompt in self._set_aside]
        for passes, ended in enumerate(collector.answer(tasks)):
            answers += ended
            self._show(self._now(), "answering the prompts that are set aside")
            if self._now() > until or passes > _SET_ASIDE_TOKENS + len(tasks):
                break
        if answers := answers + collector.interrupt():
            self._folder.save_answers(_SET_ASIDE, answers)
        return answers

    def _tasks(self) -> Iterator[AnswerTask]:
        """Yields each prompt twice in a row, to share its prefill. Only its first answer stores it whole."""
        for number in count(self._progress.answers):
            self._progress.answers = number + 1
            visit, repeat = divmod(number, 2)
            first = visit < len(self._prompts) and not repeat
            sampling = Sampling(temperature=0.3 if first else 0.8, seed=number)
            kept = _PROMPT_TOKENS if first else MIN_KEPT_TOKENS
            yield self._prompts[visit % len(self._prompts)], sampling, kept

    def _new_trainer(self, answers: list[TrainingAnswer], vocabulary: torch.Tensor) -> HeadTrainer:
        """The starting weights are written as a head's folder, and loaded as a server would load them."""
        data, stored = AnswerDataset(answers), self._folder.load_training_state()
        answers.clear()  # The dataset has its own copy.
        torch.manual_seed(self._progress.steps)
        weights = stored["student"] if stored else initial_weights(layer_config(self._target), data.states)
        with self._folder.scratch() as start:
            self._folder.save_head(weights, vocabulary, Path(start))
            trainer = HeadTrainer(
                MtpOptions.parse({"model": start}).describe(self._target, None), self._runtime, data
            )
        if stored:
            trainer.restore_optimiser(stored)
        return trainer

    def _train(self, trainer: HeadTrainer, vocabulary: torch.Tensor, budget: float) -> None:
        progress = self._progress
        if progress.budget < budget:
            progress.budget, progress.fitting_from = budget, self._now()
        until, saved, accuracy = budget - min(_SCORING_SHARE * budget, _SCORING_SECONDS), self._now(), None
        try:
            while self._now() < until or not progress.steps:
                rate = trainer.step(
                    (progress.seconds - progress.fitting_from) / max(1e-3, until - progress.fitting_from)
                )
                accuracy = rate if accuracy is None else accuracy + 0.03 * (rate - accuracy)
                progress.steps += 1
                self._show(
                    progress.seconds, f"fitting: step {progress.steps:,}, first guess right {accuracy:.0%}"
                )
                if progress.seconds > saved + _SAVE_SECONDS:
                    self._save(trainer, vocabulary)
                    saved = progress.seconds
        finally:
            self._save(trainer, vocabulary)

    def _save(self, trainer: HeadTrainer, vocabulary: torch.Tensor) -> None:
        """Saves the head even if the training state cannot be saved."""
        try:
            self._folder.save_training_state(trainer.state_dict())
        finally:
            self._folder.save_head(trainer.weights(), vocabulary, self._folder.path)


def _with_states(answer: TrainingAnswer, zeroed: bool) -> RecordedRequest:
    rows = torch.zeros_like(answer.states) if zeroed else answer.states
    states = HiddenStates({}, "bfloat16", rows.view(torch.uint8).numpy())
    sampling = Sampling(cache_salt=str(zeroed))
    return RecordedRequest(tuple(answer.tokens.tolist()), answer.prompt_length, sampling, states)
