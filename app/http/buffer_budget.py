"""Counts the bytes that a process buffers for slow clients, and evicts the clients that stall."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

_TICK_SECONDS = 1.0
# Moving bytes reduces a client's stall time. A client never times out at a pace that would move its whole
# buffer in this time, which is 600 bytes a second for 8 MiB. An occasional byte is thus not enough.
_TURNOVER_SECONDS = 4 * 3600


class Eviction(Enum):
    TOO_SLOW = auto()
    NO_ROOM = auto()


@dataclass(slots=True, eq=False)
class ClientBuffer:
    """The bytes that are buffered for one client, and how long that client has stalled."""

    evict: Callable[[Eviction], None]
    measure: Callable[[], None] | None = None  # Polled at each tick, if nothing reports changes of size.
    size: int = 0
    stalled_ticks: float = 0.0

    def advance(self, moved: int) -> None:
        self.stalled_ticks = max(0.0, self.stalled_ticks - _TURNOVER_SECONDS * moved / max(1, self.size))


class BufferBudget:
    """Evicts a buffer after `patience` seconds without progress, and the worst ones when over `capacity`.

    The worst buffer has the largest product of size and stall time. A buffer that has stalled for less than
    `grace` seconds is not evicted for room. Time is counted in timer ticks of the event loop, so that no
    client is blamed for a pause of this process.
    """

    def __init__(self, capacity: int, patience: int, grace: int = 0) -> None:
        self._capacity, self._patience, self._grace = capacity, patience, grace
        self._holds: set[ClientBuffer] = set()
        self._timer: asyncio.TimerHandle | None = None
        self.total = 0

    def hold(self, hold: ClientBuffer, size: int) -> None:
        """Starts to track a buffer, or changes its size. The buffer may be evicted at once."""
        self._holds.add(hold)
        self.total, hold.size = self.total + size - hold.size, size
        self._timer = self._timer or asyncio.get_running_loop().call_later(_TICK_SECONDS, self.tick)
        if not self._grace:
            self._make_room()

    def release(self, hold: ClientBuffer) -> None:
        self._holds.discard(hold)
        self.total -= hold.size
        hold.size, hold.stalled_ticks = 0, 0.0

    def tick(self) -> None:
        if self._timer:
            self._timer.cancel()
        for hold in list(self._holds):
            hold.stalled_ticks += 1
            if hold.measure:
                hold.measure()
            if hold.stalled_ticks > self._patience:
                self._evict(hold, Eviction.TOO_SLOW)
        self._make_room()
        self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self.tick) if self._holds else None

    def _make_room(self) -> None:
        if self.total > self._capacity:
            candidates = [hold for hold in self._holds if hold.stalled_ticks >= self._grace]
            candidates.sort(key=lambda hold: hold.size * (hold.stalled_ticks + 0.1))
            while candidates and self.total > self._capacity:
                self._evict(candidates.pop(), Eviction.NO_ROOM)

    def _evict(self, hold: ClientBuffer, reason: Eviction) -> None:
        self.release(hold)
        hold.evict(reason)
