"""The ingress's way to the routers. It knows what it has been sent, so it outlives their death."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from engine.errors import RequestError
from engine.rounds.affinity import Affinity
from engine.rounds.request import Generation, Output
from engine.wire.protocol import Cancel, FromRouter, Greet, Status, Submit, from_router
from engine.wire.sockets import Address, Connection

Sink = Callable[[Output | RequestError], None]

_MOST_RESUMES = 3  # in a row, without a token
_READY_SECONDS = 3.0
_RETRY_SECONDS = 0.5


@dataclass(slots=True, eq=False)
class _Replica:
    address: Address
    connection: Connection[FromRouter]
    status: Status | None = None  # until it has answered
    requests: dict[str, "_Flight"] = field(default_factory=dict)


@dataclass(slots=True)
class _Flight:
    generation: Generation
    sink: Sink
    replica: _Replica | None = None
    tokens: list[int] = field(default_factory=list)
    failures: int = 0


class RouterClient:
    """Nothing here awaits, so no request can be left half placed or half cancelled."""

    def __init__(self, node: str) -> None:
        self._node = node
        self._listed: set[Address] = set()
        self._drained: set[Address] = set()
        self._replicas: dict[Address, _Replica] = {}
        self._affinity: Affinity[str] = Affinity()
        self._flights: dict[str, _Flight] = {}
        self._unplaced: dict[str, _Flight] = {}
        self._heard = asyncio.Event()

    def use(self, addresses: Iterable[Address]) -> None:
        """A router that is no longer listed is still used for as long as its connection holds."""
        self._listed = set(addresses)
        self._drained &= self._listed
        for address in self._listed:
            self._connect(address)

    async def ready(self) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_READY_SECONDS):
                while not self._open():
                    self._heard.clear()
                    await self._heard.wait()
        return any(replica.status and replica.status.ready for replica in self._open())

    def start(self, generation: Generation, sink: Sink) -> None:
        """The sink's first output is empty, and says that the request is admitted."""
        self._flights[generation.id] = flight = _Flight(generation, sink)
        self._place(flight)

    def cancel(self, request_id: str) -> None:
        if flight := self._flights.get(request_id):
            if flight.replica:
                flight.replica.connection.send(Cancel(request_id))
            self._forget(flight)

    def close(self) -> None:
        self._listed = set()
        for replica in self._replicas.values():
            replica.connection.close()

    def _open(self) -> list[_Replica]:
        return [each for each in self._replicas.values() if each.status and not each.status.draining]

    def _place(self, flight: _Flight) -> None:
        generation, replicas = flight.generation, self._open()
        replicas = [each for each in replicas if each.status and each.status.ready] or replicas
        if not replicas:
            self._unplaced[generation.id] = flight
            return
        named = {each.address.local: each for each in replicas}
        loads = {name: len(each.requests) for name, each in named.items()}
        flight.replica = named[self._affinity.rank(generation.prompt, loads)[0]]
        flight.replica.requests[generation.id] = flight
        flight.replica.connection.send(Submit(replace(generation, resumed=tuple(flight.tokens))))

    def _forget(self, flight: _Flight) -> None:
        request_id = flight.generation.id
        del self._flights[request_id]
        del (flight.replica.requests if flight.replica else self._unplaced)[request_id]
        if flight.replica:
            self._leave_if_drained(flight.replica)

    def _leave_if_drained(self, replica: _Replica) -> None:
        if replica.status and replica.status.draining and not replica.requests:
            replica.connection.close()
            self._drained.add(replica.address)
            del self._replicas[replica.address]

    def _connect(self, address: Address) -> None:
        if address in self._listed and address not in self._replicas and address not in self._drained:
            replica = self._replicas[address] = _Replica(
                address, Connection(address, self._node, from_router)
            )
            replica.connection.listen(
                lambda message: self._receive(replica, message), lambda: self._lose(replica)
            )
            replica.connection.send(Greet())

    def _receive(self, replica: _Replica, message: FromRouter) -> None:
        if isinstance(message, Status):
            replica.status = message
            self._leave_if_drained(replica)
            self._heard.set()
            unplaced, self._unplaced = self._unplaced, {}
            for each in unplaced.values():
                self._place(each)
            return
        for request_id, output in message.outputs:
            if flight := replica.requests.get(request_id):
                if output.tokens:
                    flight.tokens += output.tokens
                    flight.failures = 0
                if output.ending:
                    self._forget(flight)
                flight.sink(output)
        for request_id, refusal in message.refusals:
            if flight := replica.requests.get(request_id):
                self._forget(flight)
                flight.sink(RequestError(refusal.message, refusal.status, refusal.param, refusal.code))

    def _lose(self, replica: _Replica) -> None:
        del self._replicas[replica.address]
        asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._connect, replica.address)
        for flight in replica.requests.values():
            flight.replica, flight.failures = None, flight.failures + 1
            if flight.failures <= _MOST_RESUMES:
                self._place(flight)
            else:
                del self._flights[flight.generation.id]
                flight.sink(RequestError("The request lost its router each time that it was resumed.", 503))
