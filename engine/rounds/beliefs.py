"""What the controller believes about the chance that a guess is right."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

_CONFIDENCE_BOUNDS = (-0.6, 0.0, 0.1, 0.3, 0.6, 0.9)
_PRIOR_TRIES = 4
_TRUST_PRIOR = 16
_CALIBRATION_PRIOR = 30
_SUREST = 0.995
_AGREE, _DISSENT = 0.7, 0.9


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
        return (self.hits + _TRUST_PRIOR * prior) / (self.claimed + _TRUST_PRIOR)


# What each proposer that spoke at a place says of one token there: its confidence in that token,
# or if it guessed another, minus its confidence in that.
Opinions = Sequence[tuple[str, float]]


class Calibration:
    """Learns how often a token is right, given what all the proposers said of it."""

    def __init__(self) -> None:
        self._errors: dict[tuple[tuple[str, int], ...], tuple[float, float]] = {}  # tries, sum

    def chance(self, opinions: Opinions) -> float:
        tries, error = self._errors.get(_cell(opinions), (0.0, 0.0))
        return min(_SUREST, max(0.0, _face_value(opinions) + error / (tries + _CALIBRATION_PRIOR)))

    def chance_alone(self, name: str, opinion: float) -> float:
        """`chance` where one proposer has spoken, which is most places."""
        tries, error = self._errors.get(((name, bisect_left(_CONFIDENCE_BOUNDS, opinion)),), (0.0, 0.0))
        chance = opinion + error / (tries + _CALIBRATION_PRIOR)
        return 0.0 if chance < 0 else chance if chance < _SUREST else _SUREST

    def record(self, opinions: Opinions, right: bool) -> None:
        cell = _cell(opinions)
        tries, error = self._errors.get(cell, (0.0, 0.0))
        self._errors[cell] = (tries * 0.998 + 1, error * 0.998 + right - _face_value(opinions))


def _cell(opinions: Opinions) -> tuple[tuple[str, int], ...]:
    return tuple([(name, bisect_left(_CONFIDENCE_BOUNDS, opinion)) for name, opinion in opinions])


def _face_value(opinions: Opinions) -> float:
    """The keenest proposer's confidence, raised by each that agrees and lowered by each that does not."""
    chance, *others = sorted([opinion for _, opinion in opinions], reverse=True)
    for opinion in others:
        chance += (1 - chance) * opinion * _AGREE if opinion > 0 else -chance * opinion**2 * _DISSENT
    return chance
