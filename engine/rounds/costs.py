"""What a model's pass costs, by rows, learned while serving."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import pairwise

_TILE_SLACK = 1.2  # a kernel works in tiles, so one more row can cost more than its share
_FADING = 0.002


class PassCosts:
    """A curve through timed points, times a drift.

    The drift follows quickly what slows every pass alike: longer contexts, a busy machine. The
    points follow slowly, so the curve keeps what it knows about sizes that are not in use.
    """

    def __init__(self, timed: Mapping[int, float], max_rows: int) -> None:
        self._rows = sorted(timed)
        # Noise only ever adds time, so a larger pass that was quicker is believed.
        self._seconds = [min(timed[more] for more in self._rows if more >= rows) for rows in self._rows]
        self._drift = 1.0
        self._timed_rows = self._rows[-1]
        self._smooth(0)
        while self._rows[-1] < max(max_rows, 2):
            # Until such sizes have been run, assume that no more rows come free.
            self._rows.append(2 * self._rows[-1])
            self._seconds.append(2 * self._seconds[-1])
        self._visits = [0.0] * len(self._rows)

    def __call__(self, rows: float) -> float:
        index, weight = self._locate(rows)
        return self._drift * ((1 - weight) * self._seconds[index] + weight * self._seconds[index + 1])

    def from_rows(self, rows: int, count: int, step: int = 1) -> list[float]:
        """The costs of `rows` and of `count` sizes above it, none of which is past the largest pass."""
        costs, end = list[float](), rows + count * step
        while rows <= end:
            index, _ = self._locate(rows)
            (low, high), (first, last) = self._rows[index : index + 2], self._seconds[index : index + 2]
            base, slope = self._drift * first, self._drift * (last - first) / (high - low)
            sizes = range(rows, max(rows, min(high, end)) + 1, step)
            costs += [base + slope * (size - low) for size in sizes]
            rows = sizes[-1] + step
        return costs

    def observe(self, rows: float, seconds: float) -> None:
        if rows <= self._timed_rows and not any(self._visits):
            self._drift = min(1.0, seconds / self(rows))  # at start, other models were still loading
        surprise = min(1.5, max(0.5, seconds / self(rows)))  # one hiccup must not count for much
        self._drift *= surprise**0.2
        index, weight = self._locate(min(rows, self._rows[-1]))
        for point, share in ((index, 1 - weight), (index + 1, weight)):
            self._visits[point] += share
            self._seconds[point] *= surprise ** (share * max(0.05, 1 / (2 + self._visits[point])))
        self._smooth(index + round(weight))

    def _locate(self, rows: float) -> tuple[int, float]:
        index = min(max(bisect_right(self._rows, rows), 1), len(self._rows) - 1) - 1
        return index, (rows - self._rows[index]) / (self._rows[index + 1] - self._rows[index])

    def _smooth(self, anchor: int) -> None:
        """Makes the other points agree with one: more rows cost no less, nor much more per row.

        A point that was timed badly would otherwise never be tried, and so never corrected.
        """
        rows, seconds = self._rows, self._seconds
        for i in range(anchor + 1, len(rows)):
            most = seconds[i - 1] * rows[i] / rows[i - 1] * _TILE_SLACK
            seconds[i] = min(max(seconds[i], seconds[i - 1]), most)
        for i in reversed(range(anchor)):
            least = seconds[i + 1] * rows[i] / rows[i + 1] / _TILE_SLACK
            seconds[i] = min(max(seconds[i], least), seconds[i + 1])


def follow(usual: float, seconds: float) -> float:
    """A running mean of a call's overhead, which one hiccup moves little."""
    return usual + 0.1 * (min(max(0.0, seconds), 2 * usual + 0.002) - usual)


class Overheads:
    """A call's overhead, by about how many requests it drafts for: a probe says little of a full batch."""

    def __init__(self) -> None:
        self._seconds = [0.0] * 16  # by the bits of that number

    def __call__(self, requests: int) -> float:
        return self._seconds[min(15, requests.bit_length())]

    def observe(self, requests: int, seconds: float) -> None:
        own, known = min(15, requests.bit_length()), self._seconds
        known[own] = least = follow(known[own], seconds)
        # Larger calls cost no less. What is known of them fades, so that they are tried again.
        known[own + 1 :] = [max(least, each + _FADING * (least - each)) for each in known[own + 1 :]]
        known[:own] = [min(least, each) if each else least for each in known[:own]]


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
