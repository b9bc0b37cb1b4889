"""Both ends of a router's connection to a trainer, which carries samples and whether the router is busy."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from engine.logs import logger
from engine.samples import TrainingSample
from engine.validation import valid_sample
from engine.wire.protocol import Activity, Received, ToTrainer, decode_from_trainer, decode_to_trainer
from engine.wire.sockets import Address, Connection, Listener, Peer, WireNode

# The limits on what a trainer has not yet acknowledged. Beyond either limit, samples are dropped.
MOST_MESSAGES, MOST_BYTES = 128, 32 << 20
_RETRY_SECONDS = 1.0
_SWEEP_SECONDS = 0.5


class RemoteTrainer:
    """The router's `TrainerChannel`. It lives on the event loop, never blocks, and reconnects by itself."""

    def __init__(self, address: Address, node: str, with_states: bool) -> None:
        self.address, self.with_states, self._node = address, with_states, node
        self._loop = asyncio.get_running_loop()
        self._retry: asyncio.TimerHandle | None = None
        self._busy = False
        self._told: bool | None = None
        self._connect()

    @property
    def ready(self) -> bool:
        """True if the trainer is connected and is keeping up."""
        return self._heard and len(self._in_flight) < MOST_MESSAGES and sum(self._in_flight) < MOST_BYTES

    def send_sample(self, sample: TrainingSample) -> None:
        if self.ready:
            states = sample.states.data if sample.states else None
            self._send(sample, 2 * len(sample.packed_tokens) + (0 if states is None else states.nbytes))

    def set_busy(self, busy: bool) -> None:
        """Tells the trainer whether the router is busy. A stalled trainer gets the latest state later."""
        self._busy = busy
        if busy != self._told and len(self._in_flight) < 2 * MOST_MESSAGES:
            self._told = busy
            self._send(Activity(busy), 0)

    def close(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._heard = False
        self._connection.close()

    def _connect(self) -> None:
        self._heard = False
        self._told = None
        self._in_flight: deque[int] = deque()  # each message's size
        self._connection: Connection[Received] = Connection(self.address, self._node, decode_from_trainer)
        self._connection.listen(self._receive, self._reconnect)
        self.set_busy(self._busy)

    def _send(self, message: ToTrainer, size: int) -> None:
        self._in_flight.append(size)
        self._connection.send(message)

    def _receive(self, _: Received) -> None:
        self._heard = True
        if self._in_flight:
            self._in_flight.popleft()
        self.set_busy(self._busy)

    def _reconnect(self) -> None:
        self._heard = False
        self._retry = self._loop.call_later(_RETRY_SECONDS, self._connect)


class TrainerServer:
    """The trainer's server for any number of routers. It calls `on_sample` on its event loop.

    Samples are validated against the target's `vocab_size`. If `width` is given, they must have hidden
    states.
    """

    def __init__(
        self,
        node: WireNode,
        on_sample: Callable[[TrainingSample], None],
        vocab_size: int = 1 << 31,
        width: int | None = None,
    ) -> None:
        self._listener, self._on_sample = Listener(node, decode_to_trainer), on_sample
        self._vocab_size, self._width = vocab_size, width
        self.address = self._listener.address
        self._busy: set[Peer] = set()
        self._idle_since: float | None = time.monotonic()
        self._listener.listen(self._handle)
        self._sweep()

    def idle_seconds(self) -> float:
        """Returns how long all connected routers have been idle. Any thread may call this."""
        since = self._idle_since
        return 0.0 if since is None else time.monotonic() - since

    def close(self) -> None:
        self._timer.cancel()
        self._listener.close()

    def _handle(self, peer: Peer, message: ToTrainer) -> None:
        self._listener.send(peer, Received())
        if isinstance(message, Activity):
            self._set_busy(self._busy | {peer} if message.busy else self._busy - {peer})
        elif valid_sample(message, self._vocab_size, self._width):
            self._on_sample(message)
        else:
            logger.warning("A training sample has a wrong shape or a value out of range, and was dropped.")

    def _sweep(self) -> None:
        self._set_busy(self._busy.difference(self._listener.departed(self._busy)))
        self._timer: asyncio.TimerHandle = asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)

    def _set_busy(self, routers: set[Peer]) -> None:
        if bool(routers) != bool(self._busy):
            self._idle_since = None if routers else time.monotonic()
        self._busy = routers
