"""The router's connection to its target: a group of ranks in other processes, which may die or stall."""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from engine.errors import TargetLostError
from engine.host.process_clock import TICK_SECONDS, ProcessClock
from engine.messages import TargetInfo
from engine.plans import Drafts, Plan, RoundResult
from engine.wire.protocol import (
    Availability,
    Connect,
    Failure,
    FromWorker,
    Halt,
    Ready,
    Reset,
    Route,
    decode_from_worker,
)
from engine.wire.sockets import Address, Connection

_RESET_SECONDS = 300.0
_UNWATCHED_SECONDS = 5.0  # Nearly every pass has ended by then, so no clock is read for it.


class _RankDeadline:
    """Calls `expire` when the ranks on this node have had `seconds` of their own time, unless cancelled."""

    def __init__(self, pids: Sequence[int], seconds: float, expire: Callable[[], None]) -> None:
        self._pids, self._left, self._expire = pids, seconds - _UNWATCHED_SECONDS, expire
        self._clocks: list[ProcessClock] = []
        self._timer = asyncio.get_running_loop().call_later(_UNWATCHED_SECONDS, self._tick)

    def cancel(self) -> None:
        self._timer.cancel()

    def _tick(self) -> None:
        self._left -= min((clock.lap().seconds for clock in self._clocks), default=TICK_SECONDS)
        self._clocks = self._clocks or [ProcessClock(pid) for pid in self._pids]
        if self._left > 0:
            self._timer = asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)
        else:
            self._expire()


class RemoteTarget:
    """Implements `Target` over the wire. The router's actor calls `connect` again whenever `lost` is set."""

    info: TargetInfo

    def __init__(self, node: str, on_loss: Callable[[], None] = lambda: None) -> None:
        self._node, self._on_loss = node, on_loss
        self._connections: list[Connection[FromWorker]] = []
        self._answers: deque[FromWorker] = deque()
        self._waiting: asyncio.Future[None] | None = None
        self._loss: str | None = None  # why the target was lost, until the router has recovered
        self._offered = asyncio.Event()
        self.lost = asyncio.Event()
        self._routes: Mapping[str, Route] = {}
        self._unavailable: frozenset[str] = frozenset()

    @property
    def ready(self) -> bool:
        return self._offered.is_set()

    async def connect(self, ranks: Sequence[Address]) -> None:
        """Resets the ranks, or raises TargetLostError. The router uses them only after `offer` is called."""
        # Only the first rank gets messages. The connections to the other ranks detect their deaths.
        self._connections = [Connection(address, self._node, decode_from_worker) for address in ranks]
        self._pids = [address.pid for address in ranks if address.node == self._node]
        self.lost.clear()
        ready: asyncio.Future[TargetInfo] = asyncio.get_running_loop().create_future()

        def receive(message: FromWorker) -> None:
            if isinstance(message, Failure):
                lose(message.reason)
            elif isinstance(message, Ready):
                ready.set_result(message.info)
            elif isinstance(message, Availability):
                self._unavailable = message.unavailable
            else:
                self._answers.append(message)
                self._wake()

        def lose(reason: str) -> None:
            if not ready.done():
                ready.set_exception(TargetLostError(reason))
            self._lose(reason)

        for rank, connection in enumerate(self._connections):
            connection.listen(receive, lambda rank=rank: lose(f"rank {rank} died or stalled"))  # type: ignore[misc]
        self._connections[0].send(Reset())
        timer = _RankDeadline(self._pids, _RESET_SECONDS, lambda: lose("the ranks did not start"))
        try:
            self.info = await ready
        finally:
            timer.cancel()
        self.set_routes(self._routes)

    def offer(self) -> None:
        if not self.lost.is_set():
            self._offered.set()

    def set_routes(self, routes: Mapping[str, Route]) -> None:
        """Tells the first rank how to reach each proposer. A new route counts as working until it fails."""
        self._unavailable &= {name for name, route in routes.items() if self._routes.get(name) == route}
        self._routes = routes
        self._connections[0].send(Connect(routes))

    def can_draft(self, proposer: str) -> bool:
        return proposer in self._routes and proposer not in self._unavailable

    def send(self, plan: Plan) -> None:
        if self._loss is None:
            self._connections[0].send(plan)

    def halt(self) -> None:
        if self._loss is None:
            self._connections[0].send(Halt())

    async def result(self) -> Drafts | RoundResult:
        loop = asyncio.get_running_loop()
        if not self._answers and self._loss is None:
            # The supervisor ends a stalled process much sooner. This is for a pass that hangs in a live one.
            rows = max(self.info.pass_seconds)
            deadline = 60 + 50 * self.info.pass_seconds[rows] * self.info.max_rows / rows
            timer = _RankDeadline(self._pids, deadline, lambda: self._lose("a pass did not end"))
            self._waiting = loop.create_future()
            try:
                await self._waiting
            finally:
                timer.cancel()
        if self._loss is not None:
            raise TargetLostError(self._loss)
        result = self._answers.popleft()
        assert isinstance(result, Drafts | RoundResult)
        return result

    async def recover(self) -> None:
        while not self.ready:
            await self._offered.wait()
        self._loss = None

    def _lose(self, reason: str) -> None:
        for connection in self._connections:
            connection.close()
        self._loss = reason if self.ready else self._loss
        self._answers.clear()
        self._offered.clear()
        self.lost.set()
        self._wake()
        self._on_loss()

    def _wake(self) -> None:
        if self._waiting and not self._waiting.done():
            self._waiting.set_result(None)
