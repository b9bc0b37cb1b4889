"""Accounts for the bytes that a process holds while it waits for its clients, and ends long waits."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

_TICK_SECONDS = 1.0
# A client earns back patience by moving bytes. It keeps all of it at any pace that would move as much as
# is held for it in this time: 600 bytes a second for 8 MiB. A byte now and then is thus not enough.
_TURNOVER_SECONDS = 4 * 3600


class Eviction(Enum):
    TOO_SLOW = auto()
    NO_ROOM = auto()


@dataclass(slots=True, eq=False)
class Hold:
    """The bytes that are held for one client."""

    evict: Callable[[Eviction], None]
    measure: Callable[[], None] | None = None  # called at each tick, if nothing reports the hold's changes
    size: int = 0
    silence: float = 0.0  # in ticks

    def advance(self, moved: int) -> None:
        self.silence = max(0.0, self.silence - _TURNOVER_SECONDS * moved / max(1, self.size))


class Ledger:
    """Evicts a hold after `patience` seconds without progress, and the worst ones when over `capacity`.

    The worst is the one with the most bytes for the longest silence. A hold that has been silent for less
    than `grace` seconds is not evicted for room. Time is counted in ticks of the event loop, so that no
    client is blamed for a pause of this process.
    """

    def __init__(self, capacity: int, patience: int, grace: int = 0) -> None:
        self._capacity, self._patience, self._grace = capacity, patience, grace
        self._holds: set[Hold] = set()
        self._timer: asyncio.TimerHandle | None = None
        self.total = 0

    def hold(self, hold: Hold, size: int) -> None:
        """Opens a hold, or changes its size. It may be evicted at once."""
        self._holds.add(hold)
        self.total, hold.size = self.total + size - hold.size, size
        self._timer = self._timer or asyncio.get_running_loop().call_later(_TICK_SECONDS, self.tick)
        if not self._grace:
            self._make_room()

    def release(self, hold: Hold) -> None:
        self._holds.discard(hold)
        self.total -= hold.size
        hold.size, hold.silence = 0, 0.0

    def tick(self) -> None:
        if self._timer:
            self._timer.cancel()
        for hold in list(self._holds):
            hold.silence += 1
            if hold.measure:
                hold.measure()
            if hold.silence > self._patience:
                self._evict(hold, Eviction.TOO_SLOW)
        self._make_room()
        self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self.tick) if self._holds else None

    def _make_room(self) -> None:
        if self.total > self._capacity:
            candidates = [hold for hold in self._holds if hold.silence >= self._grace]
            candidates.sort(key=lambda hold: hold.size * (hold.silence + 0.1))
            while candidates and self.total > self._capacity:
                self._evict(candidates.pop(), Eviction.NO_ROOM)

    def _evict(self, hold: Hold, reason: Eviction) -> None:
        self.release(hold)
        hold.evict(reason)
