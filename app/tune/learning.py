"""Trains a candidate's draft on further prompts, with the trainer that a server would run."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from engine.contracts import Rank
from engine.errors import ConfigError
from engine.messages import HiddenStates
from engine.model.spec import FINAL, DraftSpec, Runtime
from engine.requests.request import Generation
from engine.rounds.sample_recorder import to_sample
from engine.samples import HEAD_SAMPLE_TOKENS, TrainingSample
from proposers.options import LearningOptions
from proposers.training.generate import OfflineGenerator
from proposers.training.online.learner import Learner
from proposers.training.online.version_store import VersionStore


@dataclass(frozen=True, slots=True)
class LearningRequest:
    """What `--learn` asks for."""

    folder: Path
    minutes: float
    generations: Sequence[Generation]  # None of these is among the requests that candidates are ranked on.


def record_samples(
    target: Rank, generations: Sequence[Generation], with_states: bool, batch: int
) -> Iterator[TrainingSample]:
    """Answers the requests. As in a server, the samples never reach the disk."""
    for _, finished in OfflineGenerator(target, batch).generate(generations, recorded=True):
        for output in finished:
            request, length, states = output.request, len(output.tokens), None
            if with_states:
                last = range(max(0, length - HEAD_SAMPLE_TOKENS), length - 1)
                own = target.states({request.id: last}, [FINAL])
                states = HiddenStates({"": len(last)}, own.dtype, own.data)
            rows = bytes(output.topk_logprobs)
            if sample := to_sample(output.tokens, len(request.prompt), request.sampling, rows, states):
                yield sample


def train(
    options: LearningOptions,
    spec: DraftSpec,
    runtime: Runtime,
    samples: Sequence[TrainingSample],
    minutes: float,
    show: Callable[[str, float], None],
) -> str | None:
    """Returns the folder of the best version, or None if no copy beat the original."""
    assert options.learn
    with closing(Learner(options, spec, runtime, lambda: None)) as learner:
        for sample in samples:
            learner.add(sample)
        began = time.monotonic()
        while (spent := (time.monotonic() - began) / (60 * minutes)) < 1 and learner.work():
            learner.took_over(learner.wanted)
            show(f"Training {options.label}", spent)
        learner.finish()
        if error := learner.status().error:
            raise ConfigError(error)
    return VersionStore(options.learn.folder, options, spec).best()
