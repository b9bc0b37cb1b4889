"""The controller's running estimates of the chance that a draft token is accepted."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence

# A negative confidence means that the proposer drafted another token.
_CONFIDENCE_BOUNDS = (-0.6, 0.0, 0.1, 0.3, 0.6, 0.9)
CONFIDENCE_LEVELS = len(_CONFIDENCE_BOUNDS) + 1
_PRIOR_RATE, _PRIOR_SHARE = 0.7, 0.7  # assumed until guesses have been checked
_PRIOR_TRIES, _TRUST_PRIOR, _CALIBRATION_PRIOR = 4, 16, 30  # how many guesses each prior weighs as
_FEW_TRIES = 8
_PERSISTENCE_MEMORY, _PERSISTENCE_PRIOR = 4000, 0.5  # in guesses, and in squared deviations
_SUREST = 0.995
_AGREEMENT_WEIGHT, _DISSENT_WEIGHT = 0.7, 0.9  # of a second proposer's opinion


class AcceptanceEstimate:
    """A moving acceptance rate of a proposer's top guesses, with a `wider` estimate as its prior."""

    def __init__(self, memory: float, wider: "AcceptanceEstimate | None" = None) -> None:
        self.wider, self._keep = wider, 1 - 1 / memory
        self._tries = self._hits = self._claimed = 0.0
        self.rate: float = wider.rate if wider else _PRIOR_RATE
        self.trust: float = wider.trust if wider else 1.0  # hits per unit of confidence claimed
        self.departure = 0.0, 0.0  # `rate` and `trust` minus the wider estimate's, at the last update

    def record(self, tries: int, hits: int, claimed: float) -> None:
        keep, wider = self._keep**tries, self.wider
        self._tries = self._tries * keep + tries
        self._hits = self._hits * keep + hits
        self._claimed = self._claimed * keep + claimed
        rate, trust = _PRIOR_RATE, 1.0
        if wider:
            wider.record(tries, hits, claimed)
            # The wider estimate includes these guesses. While it has few others, they must not count twice.
            wider_weight = 1 - min(self._tries / wider._tries, _FEW_TRIES / (_FEW_TRIES + wider._tries))
            rate, trust = (
                rate + wider_weight * (wider.rate - rate),
                trust + wider_weight * (wider.trust - trust),
            )
        self.rate = (self._hits + _PRIOR_TRIES * rate) / (self._tries + _PRIOR_TRIES)
        self.trust = (self._hits + _TRUST_PRIOR * trust) / (self._claimed + _TRUST_PRIOR)
        if wider:
            self.departure = self.rate - wider.rate, self.trust - wider.trust


class Persistence:
    """Estimates what share of a request's deviation from the usual acceptance rate lasts, and is not luck."""

    def __init__(self) -> None:
        self._product = self._square = 0.0
        self.share = _PRIOR_SHARE

    def record(self, departure: float, tries: int, excess_hits: float) -> None:
        """Regresses the hits above the usual rate on the deviation that was seen before them."""
        keep = (1 - 1 / _PERSISTENCE_MEMORY) ** tries
        self._product = self._product * keep + departure * excess_hits
        self._square = self._square * keep + departure**2 * tries
        share = (self._product + _PERSISTENCE_PRIOR * _PRIOR_SHARE) / (self._square + _PERSISTENCE_PRIOR)
        self.share = min(1.0, max(0.0, share))


# For one token, the opinion of each proposer that drafted at its position: the proposer's confidence in the
# token or, if it drafted another token, minus its confidence in that other token.
Opinions = Sequence[tuple[str, float]]
Cell = tuple[tuple[str, int], ...]  # opinions, with each confidence replaced by its bucket


class Calibration:
    """Learns to turn the proposers' confidences in a token into the token's true chance of acceptance."""

    def __init__(self) -> None:
        self._errors: dict[Cell, tuple[float, float]] = {}  # each cell's decayed tries and summed error
        self._corrections = defaultdict[str, list[float]](lambda: [0.0] * CONFIDENCE_LEVELS)

    def chance(self, opinions: Opinions) -> float:
        tries, error = self._errors.get(_cell(opinions), (0.0, 0.0))
        return min(_SUREST, max(0.0, _face_value(opinions) + error / (tries + _CALIBRATION_PRIOR)))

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
        tries, error = self._errors.get(cell, (0.0, 0.0))
        self._errors[cell] = tries, error = tries * 0.998 + 1, error * 0.998 + surprise
        return error / (tries + _CALIBRATION_PRIOR)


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
