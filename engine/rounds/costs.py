"""What a model's pass costs, by rows, learned while serving."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import pairwise


class PassCosts:
    """A curve through timed points, times a drift.

    The drift follows quickly what slows every pass alike: longer contexts, a busy machine. The
    points follow slowly, so the curve keeps what it knows about sizes that are not in use.
    """

    def __init__(self, timed: Mapping[int, float], max_rows: int) -> None:
        self._rows = sorted(timed)
        self._seconds = [timed[rows] for rows in self._rows]
        self._drift = 1.0
        self._smooth()
        while self._rows[-1] < max(max_rows, 2):
            # Until such sizes have been run, assume that no more rows come free.
            self._rows.append(2 * self._rows[-1])
            self._seconds.append(2 * self._seconds[-1])
        self._visits = [0.0] * len(self._rows)

    def __call__(self, rows: float) -> float:
        index, weight = self._locate(rows)
        return self._drift * ((1 - weight) * self._seconds[index] + weight * self._seconds[index + 1])

    def observe(self, rows: float, seconds: float) -> None:
        surprise = min(1.5, max(0.5, seconds / self(rows)))  # one hiccup must not count for much
        self._drift *= surprise**0.2
        index, weight = self._locate(min(rows, self._rows[-1]))
        for point, share in ((index, 1 - weight), (index + 1, weight)):
            self._visits[point] += share
            self._seconds[point] *= surprise ** (share * max(0.05, 1 / (2 + self._visits[point])))
        self._smooth()

    def _locate(self, rows: float) -> tuple[int, float]:
        index = min(max(bisect_right(self._rows, rows), 1), len(self._rows) - 1) - 1
        return index, (rows - self._rows[index]) / (self._rows[index + 1] - self._rows[index])

    def _smooth(self) -> None:
        """Pulls down points that were timed badly, which would never be tried and corrected."""
        rows, seconds = self._rows, self._seconds
        for i in reversed(range(len(rows) - 1)):
            seconds[i] = min(seconds[i], seconds[i + 1] * 1.02)
        for i in range(1, len(rows)):
            seconds[i] = min(seconds[i], seconds[i - 1] * rows[i] / rows[i - 1] * 1.2)


def rising_steps(costs: Sequence[float]) -> list[float]:
    """The steps between successive costs, evened out so that none is less than the one before."""
    runs: list[tuple[float, int]] = []  # the mean step of a run, and its length
    for before, after in pairwise(costs):
        step, length = after - before, 1
        while runs and runs[-1][0] > step:
            earlier, count = runs.pop()
            step, length = (earlier * count + step * length) / (count + length), count + length
        runs.append((step, length))
    return [step for step, length in runs for _ in range(length)]
