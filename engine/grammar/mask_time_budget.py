"""Limits the CPU time that a request's grammar may take in the router, where it delays every other stream."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import thread_time
from weakref import WeakSet

_CHOICE_SECONDS = 0.003  # per choice and round; a typical mask takes a fiftieth of this
_COSTLY_SECONDS = 0.05  # A request that takes longer than this in one round counts as costly.
_ROUND_SECONDS = 0.25  # per round, split among the costly requests
_BURST_SECONDS = 0.5  # the debt that costly requests may share, so that one slow mask ends no request
_GUESS_SECONDS = 0.01  # per round for the masks of draft tokens, plus a third of each choice's time


class MaskTimeBudget:
    """A request's grammar time, over all its choices. Time spent is a debt, and each round repays a part."""

    def __init__(self, costly: "WeakSet[MaskTimeBudget]") -> None:
        self.choices: WeakSet[object] = WeakSet()
        self.exhausted = False
        self._costly = costly
        self._advanced: set[int] = set()
        self._debt = self._spent = self._reserved = 0.0
        self._mask_seconds = (0.0, 0.0)  # the seconds that the last two masks took

    def advance(self, choice: object) -> None:
        """Notes that a choice has new tokens. When the same choice advances again, a new round has begun."""
        if id(choice) in self._advanced:
            if self._spent <= _COSTLY_SECONDS:
                self._costly.discard(self)
            self._debt = max(0.0, self._debt - self._share(_ROUND_SECONDS))
            self._spent = self._reserved = 0.0
            self._advanced.clear()
        self._advanced.add(id(choice))

    def affords_guess(self) -> bool:
        """Reserves the time for one more draft token's mask. Returns False if this round has no time left."""
        self._reserved += min(self._mask_seconds)
        return self._reserved <= _GUESS_SECONDS + len(self.choices) * _CHOICE_SECONDS / 3

    @contextmanager
    def spending(self, on_mask: bool = False) -> Iterator[None]:
        began = thread_time()
        yield
        seconds = thread_time() - began
        self._debt += seconds
        self._spent += seconds
        if on_mask:
            self._mask_seconds = self._mask_seconds[1], seconds
        if self._spent > _COSTLY_SECONDS:
            self._costly.add(self)
        self.exhausted |= self._debt > _COSTLY_SECONDS + self._share(_BURST_SECONDS)

    def _share(self, seconds: float) -> float:
        return seconds / max(1, len(self._costly)) + len(self.choices) * _CHOICE_SECONDS
