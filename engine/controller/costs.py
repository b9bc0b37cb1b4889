"""Learns while serving how long a forward pass takes for a number of rows (tokens), and a call's overhead."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import pairwise

_TILE_SLACK = 1.2  # A kernel works in tiles, so one more row can cost more than its share.
_OVERHEAD_LEARNING_RATE = 0.002  # at which the overhead of a size that is not in use is forgotten
_HOPEFUL_ROW = 0.1  # what a further row may add at best, as a share of a pass of one row
# These three are ratios of a pass's measured seconds to those expected.
_BEYOND_NOISE = 0.7  # Noise only adds time, so a pass that is quicker than this is believed at once.
_LOWEST_RATIO, _HIGHEST_RATIO = 0.5, 1.5  # Any other is clipped, so that one stall does not count for much.
# An estimate is multiplied by a pass's ratio to the power of one of these learning rates.
_DRIFT_RATE, _POINT_RATE, _FIRST_PLAIN_POINT_RATE = 0.2, 0.05, 0.3


class PassTimeCurve:
    """The seconds of a forward pass by its rows: a piecewise linear curve, times a drift factor.

    The drift adapts quickly to what slows all passes alike, such as longer contexts or a busy machine. The
    curve's points adapt slowly, so the curve keeps what it knows about sizes that are not in use.
    """

    def __init__(self, profiled: Mapping[int, float], max_rows: int) -> None:
        """`profiled` has the seconds by rows from the profile run at start."""
        self._rows = sorted(profiled)
        # Noise only adds time, so no pass is taken to be slower than a larger pass.
        self._seconds = [min(profiled[more] for more in self._rows if more >= rows) for rows in self._rows]
        self._drift = 1.0
        self._max_profiled_rows = self._rows[-1]
        self._smooth(0)
        while self._rows[-1] < max(max_rows, 2):
            # Until larger passes have been timed, their cost is assumed to be proportional to their rows.
            self._rows.append(2 * self._rows[-1])
            self._seconds.append(2 * self._seconds[-1])
        self._visits = [0.0] * len(self._rows)  # how many passes have been timed at each point while serving

    def __call__(self, rows: float) -> float:
        index, weight = self._locate(rows)
        return self._drift * ((1 - weight) * self._seconds[index] + weight * self._seconds[index + 1])

    @property
    def is_observed(self) -> bool:
        """Whether any pass has been timed while serving."""
        return any(self._visits)

    def seconds_for_range(self, rows: int, count: int, step: int = 1) -> list[float]:
        """Returns the seconds for `rows`, `rows + step` and so on, up to `rows + count * step`."""
        costs, end = list[float](), rows + count * step
        while rows <= end:  # Each turn takes all the sizes on one straight piece of the curve.
            index, _ = self._locate(rows)
            (low, high), (first, last) = self._rows[index : index + 2], self._seconds[index : index + 2]
            base, slope = self._drift * first, self._drift * (last - first) / (high - low)
            sizes = range(rows, max(rows, min(high, end)) + 1, step)
            costs += [base + slope * (size - low) for size in sizes]
            rows = sizes[-1] + step
        return costs

    def observe(self, rows: float, seconds: float, is_first_plain_pass: bool = False) -> None:
        """Takes a measured pass.

        The first plain pass after some with drafts is timed close to passes of another size. It therefore
        says more than others about the curve's shape, and moves the points further.
        """
        index, weight = self._locate(min(rows, self._rows[-1]))
        nearest = index + round(weight)
        # Points above the largest profiled size are guesses, and cannot prove the profile run wrong.
        ratio_in_profiled_range = seconds / self(min(rows, self._max_profiled_rows))
        ratio = seconds / self(rows)
        if ratio_in_profiled_range < _BEYOND_NOISE and self._visits[nearest] < 1:
            # The first pass of this size is far quicker than profiled, so the profile run was disturbed.
            self._lower_unvisited_points(ratio_in_profiled_range)
        elif not self.is_observed:  # The first pass may lower the drift at once, but not raise it.
            self._drift = min(1.0, ratio_in_profiled_range)
        elif is_first_plain_pass and ratio < _BEYOND_NOISE:
            # Only the passes with drafts have been slow, and not the host.
            return self._lower_up_to(nearest, ratio)
        elif ratio_in_profiled_range < _LOWEST_RATIO and not is_first_plain_pass:
            # The host has become much quicker. The drift takes the part that the clipping below would lose.
            self._drift *= ratio_in_profiled_range / _LOWEST_RATIO
        clipped = min(_HIGHEST_RATIO, max(_LOWEST_RATIO, seconds / self(rows)))
        self._drift *= clipped**_DRIFT_RATE
        least_rate = _FIRST_PLAIN_POINT_RATE if is_first_plain_pass else _POINT_RATE
        for point, share in ((index, 1 - weight), (index + 1, weight)):
            self._visits[point] += share
            # A point that has seldom been visited learns faster, as a mean of few samples does.
            self._seconds[point] *= clipped ** (share * max(least_rate, 1 / (2 + self._visits[point])))
        self._smooth(nearest)

    def _lower_unvisited_points(self, ratio: float) -> None:
        """The host was busy in the profile run, so the sizes that serving has not timed get hopeful costs."""
        rows, seconds = self._rows, self._seconds
        for point, visits in enumerate(self._visits):
            if visits < 1:
                lowered = min(seconds[point] * ratio, seconds[0] * (1 + _HOPEFUL_ROW * (rows[point] - 1)))
                seconds[point] = max([lowered, *seconds[:point]])

    def _lower_up_to(self, point: int, ratio: float) -> None:
        """Slow passes with drafts have raised the drift, but plain ones are not slow. Larger sizes stay."""
        self._drift *= ratio
        self._seconds[point + 1 :] = [seconds / ratio for seconds in self._seconds[point + 1 :]]
        self._smooth(point)

    def _locate(self, rows: float) -> tuple[int, float]:
        """Returns the point before `rows`, and how far `rows` lies from there towards the next point."""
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
        bucket, known = min(15, requests.bit_length()), self._seconds
        known[bucket] = mean = running_mean(known[bucket], seconds)
        # Larger calls cost no less. Their estimates decay towards this one, so that they are tried again.
        known[bucket + 1 :] = [
            max(mean, larger + _OVERHEAD_LEARNING_RATE * (mean - larger)) for larger in known[bucket + 1 :]
        ]
        # Smaller calls cost no more. One that has never been timed is taken to cost the same.
        known[:bucket] = [min(mean, smaller) if smaller else mean for smaller in known[:bucket]]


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
