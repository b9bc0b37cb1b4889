"""The replay buffer: the most recent training samples, kept in memory only."""

import threading
from collections import Counter
from dataclasses import dataclass, field

from engine.samples import TrainingSample
from engine.stats.counts import Acceptance
from proposers.training.online.split import PromptSignature

MAX_SAMPLES, MAX_BYTES = 1024, 512 << 20
MAX_REPEATS, MAX_NEAR_DUPLICATES = 4, 8
# Samples from the target's earlier weights are dropped once this many prompts have been answered since. A
# trainer may change the weights every few dozen requests, which would be too few to train and evaluate on.
PROMPTS_ACROSS_UPDATES = 96
_NUMBER_BYTES = 40  # the size of a Python int and of its slot in a tuple


@dataclass(slots=True, eq=False)
class BufferedSample:
    """A sample in the buffer, with what the learner has recorded about it."""

    number: int  # Samples are numbered in order of arrival.
    sample: TrainingSample = field(repr=False)
    prompt: PromptSignature | None = None  # None until the sample is assigned to training or set aside
    trained: bool = False
    score: tuple[int, Acceptance] | None = None  # a version's number, and its acceptance on this sample


class SampleBuffer:
    """A thread-safe buffer that evicts its oldest samples, and keeps only a few samples of any one prompt."""

    def __init__(self, max_samples: int = MAX_SAMPLES, max_bytes: int = MAX_BYTES) -> None:
        self._max_samples, self._max_bytes = max_samples, max_bytes
        self._lock = threading.Lock()
        self._buffered: dict[BufferedSample, int] = {}  # the hash of each sample's prompt
        self.bytes = self.arrived = 0

    def add(self, sample: TrainingSample) -> None:
        if (size := _size(sample)) > self._max_bytes:
            return
        key = hash(PromptSignature.tokens_of(sample))
        with self._lock:
            self.arrived += 1
            buffered = BufferedSample(self.arrived, sample)
            self._buffered[buffered], self.bytes = key, self.bytes + size
            repeats = [each for each, own in self._buffered.items() if own == key]
            if len(repeats) > MAX_REPEATS:
                self._remove(repeats[0])
            while len(self._buffered) > self._max_samples or self.bytes > self._max_bytes:
                self._remove(next(iter(self._buffered)))
            self._drop_outdated(sample.fingerprint)

    def buffered(self) -> list[BufferedSample]:
        """Returns the samples, oldest first."""
        with self._lock:
            return list(self._buffered)

    def drop_near_duplicates(self) -> None:
        """Keeps only the latest few samples of each group of near-duplicates."""
        counts: Counter[object] = Counter()
        with self._lock:
            for buffered in list(reversed(self._buffered)):
                if buffered.prompt:
                    counts[buffered.prompt.group] += 1
                    if counts[buffered.prompt.group] > MAX_NEAR_DUPLICATES:
                        self._remove(buffered)

    def _drop_outdated(self, fingerprint: str) -> None:
        later_prompts: set[int] = set()
        for buffered, key in list(reversed(self._buffered.items())):
            if len(later_prompts) < PROMPTS_ACROSS_UPDATES:
                later_prompts.add(key)
            elif buffered.sample.fingerprint != fingerprint:
                self._remove(buffered)

    def _remove(self, buffered: BufferedSample) -> None:
        del self._buffered[buffered]
        self.bytes -= _size(buffered.sample)


def _size(sample: TrainingSample) -> int:
    sampling, states = sample.sampling, sample.states
    numbers = len(sample.tokens) + 3 * len(sampling.logit_bias) + 2 * len(sampling.stop_token_ids)
    return (
        _NUMBER_BYTES * numbers
        + len(sample.packed_tokens)
        + len(sample.packed_logprobs)
        + (states.data.nbytes if states and states.data is not None else 0)
    )
