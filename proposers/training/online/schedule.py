"""Decides which samples online learning trains on next, and when it stops.

A cycle begins when enough new samples have arrived, and runs epochs over them while those improve the
student. Training goes in segments, and the student is evaluated after each segment. The first segment is
short, so that a large gain is served early. Later ones are longer, since an evaluation and a swap cost as
much as training on dozens of samples.
"""

import random
from collections.abc import Sequence

from proposers.training.online.buffer import BufferedSample

_MIN_NEW = 12
_FIRST_SEGMENT, _LONGEST_SEGMENT = 40, 256
_OLDER_SHARE = 0.25  # Older samples are mixed in with the new ones, so the student does not forget them.
_MAX_EPOCHS = 8  # Each epoch after the first needs an improvement.


class TrainingSchedule:
    """Picks the samples of each training segment, from those that are not set aside."""

    def __init__(self) -> None:
        self._random = random.Random(0)
        self._cycle: set[int] = set()  # the numbers of the current cycle's samples
        self.epoch = 0  # counted from 1 in each cycle
        self.improving = False  # True once the current epoch has improved the student.

    def next_segment(self, samples: Sequence[BufferedSample]) -> list[BufferedSample]:
        """Returns a segment of new samples and some older ones, or nothing if too few samples are new."""
        if len(new := _new(samples)) < _MIN_NEW:
            self._cycle.clear()
            return []
        self._cycle &= {buffered.number for buffered in samples}
        if not self._cycle or self.epoch > 1:
            self.improving = False
        size = min(max(_FIRST_SEGMENT, 3 * len(self._cycle)), _LONGEST_SEGMENT)
        chosen = self._random_subset(new, size if len(new) > 1.5 * size else len(new))
        self._cycle.update(buffered.number for buffered in chosen)
        self.epoch = 1
        return self._with_older(chosen, samples, new[0].number)

    def next_epoch(self, samples: Sequence[BufferedSample]) -> list[BufferedSample]:
        """Returns the cycle's samples again, or nothing if that would not pay or new samples are waiting."""
        cycle = [buffered for buffered in samples if buffered.number in self._cycle]
        if not cycle or len(_new(samples)) >= _MIN_NEW or not self.improving or self.epoch >= _MAX_EPOCHS:
            return []
        self.epoch, self.improving = self.epoch + 1, False
        return self._with_older(self._random_subset(cycle, _LONGEST_SEGMENT), samples, cycle[0].number)

    def _with_older(
        self, chosen: list[BufferedSample], samples: Sequence[BufferedSample], first: int
    ) -> list[BufferedSample]:
        older = self._random_subset(
            [buffered for buffered in samples if buffered.number < first], int(_OLDER_SHARE * len(chosen))
        )
        return self._random_subset(chosen + older, len(chosen) + len(older))

    def _random_subset(self, samples: Sequence[BufferedSample], most: int) -> list[BufferedSample]:
        return self._random.sample(samples, min(most, len(samples)))


def _new(samples: Sequence[BufferedSample]) -> list[BufferedSample]:
    return [buffered for buffered in samples if not buffered.trained]
