"""Turns the proposers' confidences in a draft token into the token's true chance of acceptance."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence

# These bounds sort opinions into buckets. A negative opinion means that the proposer drafted another token.
_CONFIDENCE_BOUNDS = (-0.6, 0.0, 0.1, 0.3, 0.6, 0.9)
CONFIDENCE_LEVELS = len(_CONFIDENCE_BOUNDS) + 1
_PRIOR_TRIES = 30  # A bucket starts as if this many guesses had shown no error.
_DECAY = 0.998  # the share of a bucket's history that is kept at each guess
_SUREST = 0.995
_AGREEMENT_WEIGHT, _DISSENT_WEIGHT = 0.7, 0.9  # of a second proposer's opinion

# For one token, the opinion of each proposer that drafted at its position: the proposer's confidence in the
# token or, if it drafted another token, minus its confidence in that other token.
Opinions = Sequence[tuple[str, float]]
Cell = tuple[tuple[str, int], ...]  # opinions, with each confidence replaced by its bucket


class Calibration:
    """Learns, for each combination of opinions, how far their face value is from the acceptance rate."""

    def __init__(self) -> None:
        self._errors: dict[Cell, tuple[float, float]] = {}  # each cell's decayed tries and summed error
        self._corrections = defaultdict[str, list[float]](lambda: [0.0] * CONFIDENCE_LEVELS)

    def chance(self, opinions: Opinions) -> float:
        tries, error = self._errors.get(_cell(opinions), (0.0, 0.0))
        return min(_SUREST, max(0.0, _face_value(opinions) + error / (tries + _PRIOR_TRIES)))

    def corrections(self, name: str) -> Sequence[float]:
        """What `corrected` adds to this proposer's confidences, for tokens that no other has drafted."""
        return self._corrections[name]

    def record(self, opinions: Opinions, right: bool) -> None:
        if len(opinions) > 1:
            self._learn(_cell(opinions), right - _face_value(opinions))
        else:
            ((name, opinion),) = opinions
            level = bisect_left(_CONFIDENCE_BOUNDS, opinion)
            self._corrections[name][level] = self._learn(((name, level),), right - opinion)

    def _learn(self, cell: Cell, surprise: float) -> float:
        """Takes the outcome of a guess minus its face value. Returns the cell's new correction."""
        tries, error = self._errors.get(cell, (0.0, 0.0))
        self._errors[cell] = tries, error = tries * _DECAY + 1, error * _DECAY + surprise
        return error / (tries + _PRIOR_TRIES)


def corrected(corrections: Sequence[float], opinions: Iterable[float]) -> list[float]:
    """A faster `Calibration.chance` for many tokens in the usual case, in which one proposer has drafted."""
    chances = []
    for opinion in opinions:
        chance = (opinion if opinion < 1 else 1) + corrections[bisect_left(_CONFIDENCE_BOUNDS, opinion)]
        chances.append(0.0 if chance < 0 else chance if chance < _SUREST else _SUREST)
    return chances


def _cell(opinions: Opinions) -> Cell:
    return tuple([(name, bisect_left(_CONFIDENCE_BOUNDS, opinion)) for name, opinion in opinions])


def _face_value(opinions: Opinions) -> float:
    """Returns the highest confidence, raised by each proposer that agrees and lowered by each other one."""
    chance, *others = sorted([opinion for _, opinion in opinions], reverse=True)
    for opinion in others:
        chance += (
            (1 - chance) * opinion * _AGREEMENT_WEIGHT
            if opinion > 0
            else -chance * opinion**2 * _DISSENT_WEIGHT
        )
    return chance
