"""Estimates how often a proposer's top guess is right: overall, by kind of request, and by request."""

from collections.abc import Hashable
from typing import NamedTuple

_PRIOR_RATE = 0.7  # assumed until guesses have been checked
_RATE_PRIOR_TRIES, _TRUST_PRIOR_TRIES = 4, 16  # how many guesses each prior weighs as
_OVERALL_MEMORY, _KIND_MEMORY, _REQUEST_MEMORY = 500, 200, 40  # in guesses
_MIN_GUESSES_TO_JUDGE = 8
_MOST_KINDS = 1024
_PERSISTENCE_MEMORY = 4000  # in guesses
_PRIOR_PERSISTENCE, _PRIOR_WEIGHT = 0.7, 0.5  # The second is the weight of the first, in squared offsets.


class RateAndTrust(NamedTuple):
    rate: float
    trust: float


class AcceptanceEstimate:
    """A moving acceptance rate and trust. Its prior is its `parent`, which covers more traffic."""

    def __init__(self, memory: float, parent: "AcceptanceEstimate | None" = None) -> None:
        self.parent, self._decay = parent, 1 - 1 / memory
        self._tries = self._hits = self._confidence = 0.0  # decayed sums
        self.rate: float = parent.rate if parent else _PRIOR_RATE
        self.trust: float = parent.trust if parent else 1.0
        self.rate_offset = self.trust_offset = 0.0  # from the parent's, at the last update

    def record(self, tries: int, hits: int, confidence: float) -> None:
        decay, parent = self._decay**tries, self.parent
        self._tries = self._tries * decay + tries
        self._hits = self._hits * decay + hits
        self._confidence = self._confidence * decay + confidence
        prior_rate, prior_trust = _PRIOR_RATE, 1.0
        if parent:
            parent.record(tries, hits, confidence)
            # The parent includes these guesses, and they must not count twice. The parent is therefore
            # discounted, but only as far as it both has few guesses and has mostly these.
            share_of_parent = self._tries / parent._tries
            parent_uncertainty = _MIN_GUESSES_TO_JUDGE / (_MIN_GUESSES_TO_JUDGE + parent._tries)
            weight = 1 - min(share_of_parent, parent_uncertainty)
            prior_rate += weight * (parent.rate - prior_rate)
            prior_trust += weight * (parent.trust - prior_trust)
        self.rate = (self._hits + _RATE_PRIOR_TRIES * prior_rate) / (self._tries + _RATE_PRIOR_TRIES)
        self.trust = (self._hits + _TRUST_PRIOR_TRIES * prior_trust) / (self._confidence + _TRUST_PRIOR_TRIES)
        if parent:
            self.rate_offset, self.trust_offset = self.rate - parent.rate, self.trust - parent.trust


class Persistence:
    """Estimates what share of a request's offset from the usual acceptance rate lasts, and is not luck.

    It is the slope of a regression. The x is the offset so far, and the y is that of the next guesses.
    """

    def __init__(self) -> None:
        self._sum_xy = self._sum_xx = 0.0
        self.share = _PRIOR_PERSISTENCE

    def record(self, rate_offset: float, tries: int, hits_above_usual: float) -> None:
        decay = (1 - 1 / _PERSISTENCE_MEMORY) ** tries
        self._sum_xy = self._sum_xy * decay + rate_offset * hits_above_usual
        self._sum_xx = self._sum_xx * decay + rate_offset**2 * tries
        slope = (self._sum_xy + _PRIOR_WEIGHT * _PRIOR_PERSISTENCE) / (self._sum_xx + _PRIOR_WEIGHT)
        self.share = min(1.0, max(0.0, slope))


class ProposerAcceptance:
    """One proposer's estimates. They form a tree: the overall one, then the kinds, and then the requests."""

    def __init__(self) -> None:
        self._overall, self._num_guesses = AcceptanceEstimate(_OVERALL_MEMORY), 0
        self._by_kind: dict[Hashable, AcceptanceEstimate] = {}
        self._persistence = Persistence()

    @property
    def is_known(self) -> bool:
        """Whether enough guesses have been checked to tell a useful proposer from a useless one."""
        return self._num_guesses >= _MIN_GUESSES_TO_JUDGE

    def new_request_estimate(self, kind: Hashable) -> AcceptanceEstimate:
        return AcceptanceEstimate(_REQUEST_MEMORY, self._of_kind(kind))

    def predict(self, request: AcceptanceEstimate) -> RateAndTrust:
        """What to expect of a request's next guesses. It is rounded, so that requests can share a budget."""
        assert request.parent
        rate = request.parent.rate + self._persistence.share * request.rate_offset
        trust = request.parent.trust + self._persistence.share * request.trust_offset
        return RateAndTrust(min(99, max(0, round(100 * rate))) / 100, max(1, round(100 * trust)) / 100)

    def record(
        self, kind: Hashable, request: AcceptanceEstimate | None, tries: int, hits: int, confidence: float
    ) -> None:
        self._num_guesses += tries
        of_kind = self._of_kind(kind)
        if request:
            request.parent = of_kind  # A request's kind changes as its context grows.
            self._persistence.record(request.rate_offset, tries, hits - tries * of_kind.rate)
        (request or of_kind).record(tries, hits, confidence)

    def _of_kind(self, kind: Hashable) -> AcceptanceEstimate:
        if kind not in self._by_kind:
            if len(self._by_kind) >= _MOST_KINDS:  # A trainer may load a new adapter at every step.
                del self._by_kind[next(iter(self._by_kind))]
            self._by_kind[kind] = AcceptanceEstimate(_KIND_MEMORY, self._overall)
        return self._by_kind[kind]
