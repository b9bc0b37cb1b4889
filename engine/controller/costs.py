"""Learns while serving how long a forward pass takes for a number of rows (tokens), and a call's overhead."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import pairwise

_TILE_SLACK = 1.2  # a kernel works in tiles, so one more row can cost more than its share
_FADING = 0.002
_HOPEFUL_ROW = 0.1  # what a further row may add, as a share of a pass of one row
_BEYOND_NOISE, _LOWEST_RATIO = 0.7, 0.5  # a pass's seconds over those expected


class PassCosts:
    """The seconds of a forward pass by its rows: a piecewise linear curve, times a drift factor.

    The drift adapts quickly to what slows all passes alike, such as longer contexts or a busy machine. The
    curve's points adapt slowly, so the curve keeps what it knows about sizes that are not in use.
    """

    def __init__(self, timed: Mapping[int, float], max_rows: int) -> None:
        self._rows = sorted(timed)
        # Noise only adds time, so no pass is taken to be slower than a larger pass.
        self._seconds = [min(timed[more] for more in self._rows if more >= rows) for rows in self._rows]
        self._drift = 1.0
        self._timed_rows = self._rows[-1]
        self._smooth(0)
        while self._rows[-1] < max(max_rows, 2):
            # Until larger passes have been timed, their cost is assumed to be proportional to their rows.
            self._rows.append(2 * self._rows[-1])
            self._seconds.append(2 * self._seconds[-1])
        self._visits = [0.0] * len(self._rows)

    def __call__(self, rows: float) -> float:
        index, weight = self._locate(rows)
        return self._drift * ((1 - weight) * self._seconds[index] + weight * self._seconds[index + 1])

    @property
    def is_observed(self) -> bool:
        """Whether any pass has been timed while serving."""
        return any(self._visits)

    def from_rows(self, rows: int, count: int, step: int = 1) -> list[float]:
        """Returns the costs of `rows` and of `count` larger sizes. No size may exceed the largest pass."""
        costs, end = list[float](), rows + count * step
        while rows <= end:
            index, _ = self._locate(rows)
            (low, high), (first, last) = self._rows[index : index + 2], self._seconds[index : index + 2]
            base, slope = self._drift * first, self._drift * (last - first) / (high - low)
            sizes = range(rows, max(rows, min(high, end)) + 1, step)
            costs += [base + slope * (size - low) for size in sizes]
            rows = sizes[-1] + step
        return costs

    def observe(self, rows: float, seconds: float, is_telling: bool = False) -> None:
        """A pass that `is_telling` of the curve's shape moves its points more than others do."""
        # Noise only adds time, so a pass that is far quicker than expected is believed at once.
        index, weight = self._locate(min(rows, self._rows[-1]))
        # Costs above the largest size that was timed at start are guesses, and cannot prove the start wrong.
        anchor, ratio = index + round(weight), seconds / self(min(rows, self._timed_rows))
        if ratio < _BEYOND_NOISE and self._visits[anchor] < 1:
            self._distrust_start(ratio)
        elif not self.is_observed:  # The first pass may lower the drift at once, but not raise it.
            self._drift = min(1.0, ratio)
        elif is_telling and (ratio := seconds / self(rows)) < _BEYOND_NOISE:
            # The drift came from speculation itself, so the larger passes keep their costs.
            self._drift *= ratio
            self._seconds[anchor + 1 :] = [each / ratio for each in self._seconds[anchor + 1 :]]
            return self._smooth(anchor)
        elif ratio < _LOWEST_RATIO:  # The drift takes the part that the clipping below would lose.
            self._drift *= ratio / _LOWEST_RATIO
        surprise = min(1.5, max(_LOWEST_RATIO, seconds / self(rows)))  # one hiccup must not count for much
        self._drift *= surprise**0.2
        for point, share in ((index, 1 - weight), (index + 1, weight)):
            self._visits[point] += share
            self._seconds[point] *= surprise ** (
                share * max(0.3 if is_telling else 0.05, 1 / (2 + self._visits[point]))
            )
        self._smooth(anchor)

    def _distrust_start(self, ratio: float) -> None:
        """The host was busy at start, so the sizes that serving has not timed get hopeful costs."""
        rows, seconds = self._rows, self._seconds
        for point, visits in enumerate(self._visits):
            if visits < 1:
                lowered = min(seconds[point] * ratio, seconds[0] * (1 + _HOPEFUL_ROW * (rows[point] - 1)))
                seconds[point] = max([lowered, *seconds[:point]])

    def _locate(self, rows: float) -> tuple[int, float]:
        index = min(max(bisect_right(self._rows, rows), 1), len(self._rows) - 1) - 1
        return index, (rows - self._rows[index]) / (self._rows[index + 1] - self._rows[index])

    def _smooth(self, anchor: int) -> None:
        """Adjusts the other points to `anchor`, so that more rows never cost less, nor much more per row.

        A size that was timed too high would otherwise never be tried, and so never be corrected.
        """
        rows, seconds = self._rows, self._seconds
        for i in range(anchor + 1, len(rows)):
            most = seconds[i - 1] * rows[i] / rows[i - 1] * _TILE_SLACK
            seconds[i] = min(max(seconds[i], seconds[i - 1]), most)
        for i in reversed(range(anchor)):
            least = seconds[i + 1] * rows[i] / rows[i + 1] / _TILE_SLACK
            seconds[i] = min(max(seconds[i], least), seconds[i + 1])


def running_mean(usual: float, seconds: float) -> float:
    """Updates a running mean of a call's overhead. An outlier is clipped first."""
    return usual + 0.1 * (min(max(0.0, seconds), 2 * usual + 0.002) - usual)


class Overheads:
    """A call's overhead by its number of requests, since a small call says little about a full batch."""

    def __init__(self) -> None:
        self._seconds = [0.0] * 16  # indexed by the bit length of the number of requests

    def __call__(self, requests: int) -> float:
        return self._seconds[min(15, requests.bit_length())]

    def observe(self, requests: int, seconds: float) -> None:
        own, known = min(15, requests.bit_length()), self._seconds
        known[own] = least = running_mean(known[own], seconds)
        # Larger calls cost no less. Their estimates decay towards this one, so that they are tried again.
        known[own + 1 :] = [max(least, each + _FADING * (least - each)) for each in known[own + 1 :]]
        known[:own] = [min(least, each) if each else least for each in known[:own]]


def rising_steps(costs: Sequence[float]) -> list[float]:
    """Returns the differences between successive costs, averaged where needed so that they never fall."""
    runs: list[tuple[float, int]] = []  # the mean step of a run, and its length
    for before, after in pairwise(costs):
        step, length = after - before, 1
        while runs and runs[-1][0] > step:
            earlier, count = runs.pop()
            step, length = (earlier * count + step * length) / (count + length), count + length
        runs.append((step, length))
    return [step for step, length in runs for _ in range(length)]
