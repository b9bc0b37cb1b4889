"""What the controller believes about the chance that a guess is right."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

_CONFIDENCE_BOUNDS = (0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95)
_PRIOR_TRIES = 4
SILENT = -1.0  # the confidence of a proposer that guessed nothing at a place


@dataclass(slots=True)
class Hits:
    """A fading record of a proposer's first guesses, which leans on a wider one while it is short."""

    memory: float
    wider: "Hits | None" = None
    tries: float = 0.0
    hits: float = 0.0
    claimed: float = 0.0

    def record(self, hit: bool, confidence: float) -> None:
        keep = 1 - 1 / self.memory
        self.tries = self.tries * keep + 1
        self.hits = self.hits * keep + hit
        self.claimed = self.claimed * keep + confidence
        if self.wider:
            self.wider.record(hit, confidence)

    @property
    def rate(self) -> float:
        prior = self.wider.rate if self.wider else 0.7
        return (self.hits + _PRIOR_TRIES * prior) / (self.tries + _PRIOR_TRIES)

    @property
    def trust(self) -> float:
        """Hits per unit of confidence claimed."""
        prior = self.wider.trust if self.wider else 1.0
        return (self.hits + _PRIOR_TRIES * prior) / (self.claimed + _PRIOR_TRIES)


Opinions = Sequence[tuple[str, float]]  # each proposer's confidence in one token at one place


class Calibration:
    """Learns how often a token is right, given what all the proposers said of it."""

    def __init__(self) -> None:
        self._errors: dict[tuple[tuple[str, int], ...], tuple[float, float]] = {}  # tries, sum

    def chance(self, opinions: Opinions) -> float:
        tries, error = self._errors.get(_cell(opinions), (0.0, 0.0))
        return min(0.995, max(0.0, _face_value(opinions) + error / (tries + 3 * _PRIOR_TRIES)))

    def record(self, opinions: Opinions, right: bool) -> None:
        cell = _cell(opinions)
        tries, error = self._errors.get(cell, (0.0, 0.0))
        self._errors[cell] = (tries * 0.995 + 1, error * 0.995 + right - _face_value(opinions))


def _cell(opinions: Opinions) -> tuple[tuple[str, int], ...]:
    return tuple((name, bisect_left(_CONFIDENCE_BOUNDS, c)) for name, c in opinions if c != SILENT)


def _face_value(opinions: Opinions) -> float:
    """Halfway between the keenest proposer and the mean of those that spoke."""
    spoken = [confidence for _, confidence in opinions if confidence != SILENT]
    return (max(spoken) + sum(spoken) / len(spoken)) / 2
