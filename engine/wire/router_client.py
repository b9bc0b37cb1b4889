"""The ingress's client of the routers. It picks a replica per request, and resumes it if its router dies."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from engine.errors import RequestError
from engine.requests.request import Generation, Output
from engine.rounds.affinity import PrefixAffinity
from engine.serving_state import ServingState
from engine.wire.codec import UNWRITABLE
from engine.wire.protocol import Cancel, FromRouter, Status, Submit, WatchStatus, decode_from_router
from engine.wire.sockets import Address, Connection

Sink = Callable[[Output | RequestError], None]

STOPPING = "The server is stopping, and could not finish this request."

_MOST_RESUMES = 3  # resumes of one request in a row, without a new token between them
_READY_SECONDS = 3.0
_RETRY_SECONDS = 0.5


@dataclass(slots=True, eq=False)
class _Replica:
    address: Address
    connection: Connection[FromRouter]
    status: Status | None = None  # None until the router has answered
    requests: dict[str, "_Flight"] = field(default_factory=dict)


@dataclass(slots=True)
class _Flight:
    """A request in flight, with the tokens received so far, from which another router can resume it."""

    generation: Generation
    sink: Sink
    replica: _Replica | None = None
    tokens: list[int] = field(default_factory=list)
    lineage: str | None = None  # of the weights that made those tokens
    failures: int = 0


class RouterClient:
    """Submits and cancels requests, and passes each request's outputs to its sink.

    Those methods never await, so a request cannot be left half submitted or half cancelled.
    """

    def __init__(self, node: str) -> None:
        self._node = node
        self._listed: set[Address] = set()
        self._drained: set[Address] = set()
        self._replicas: dict[Address, _Replica] = {}
        self._affinity: PrefixAffinity[str] = PrefixAffinity()
        self._flights: dict[str, _Flight] = {}
        self._waiting: dict[str, _Flight] = {}
        self._heard = asyncio.Event()
        self._outage: str | None = None  # why the target cannot restart; if set, requests do not wait
        self._stopping = self._stopped = False
        # The smallest context of the routers' targets, as last reported. Any thread may read it.
        self.max_model_len: int | None = None
        self.state = ServingState()  # the latest that any router has reported

    def use(self, addresses: Iterable[Address], outage: str | None = None) -> None:
        """Sets the routers' addresses. An unlisted router stays in use for as long as its connection holds.

        `outage` says why no target can be restarted for now. Without it, requests wait for a restart.
        """
        self._listed, self._outage = set(addresses), outage
        self._drained &= self._listed
        for address in self._listed:
            self._connect(address)
        self._dispatch_waiting()

    def begin_stopping(self) -> None:
        """Requests that have a router go on. The others are refused, since no new router is coming."""
        self._stopping = True
        self._dispatch_waiting()

    def stop(self) -> None:
        """Ends every request with an error, and refuses all later ones."""
        self._stopping = self._stopped = True
        for flight in list(self._flights.values()):
            self._end(flight, RequestError(STOPPING, 503))

    async def ready(self) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_READY_SECONDS):
                while not (self._open() or self._outage):
                    self._heard.clear()
                    await self._heard.wait()
        return bool(self._serving()) and not self.state.outage

    def start(self, generation: Generation, sink: Sink) -> None:
        """Submits a request. The sink's first output is empty, and means that the router has admitted it."""
        self._flights[generation.id] = flight = _Flight(generation, sink)
        self._dispatch(flight)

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

    def _serving(self) -> list[_Replica]:
        return [each for each in self._open() if each.status and each.status.ready]

    def _dispatch(self, flight: _Flight) -> None:
        generation, serving = flight.generation, self._serving()
        replicas = serving or self._open()
        self._waiting[generation.id] = flight
        if self._stopped or (self._stopping and not replicas):
            self._end(flight, RequestError(STOPPING, 503))
        elif self._outage and not serving:
            self._end(flight, self._outage_error())
        elif replicas:
            try:
                self._submit(flight, replicas)
            except UNWRITABLE as error:
                self._end(flight, RequestError(f"The request has a value that cannot be sent: {error}"))

    def _submit(self, flight: _Flight, replicas: list[_Replica]) -> None:
        generation = flight.generation
        named = {each.address.local: each for each in replicas}
        loads = {name: len(each.requests) for name, each in named.items()}
        replica = named[self._affinity.rank(generation.prompt, loads)[0]]
        resumed = replace(generation, resumed=tuple(flight.tokens), resumed_lineage=flight.lineage)
        replica.connection.send(Submit(resumed))
        flight.replica, replica.requests[generation.id] = replica, self._waiting.pop(generation.id)

    def _dispatch_waiting(self) -> None:
        for flight in list(self._waiting.values()):
            self._dispatch(flight)
        if self._outage and not self._serving():
            for replica in self._open():
                for flight in list(replica.requests.values()):
                    self._end(flight, self._outage_error())

    def _outage_error(self) -> RequestError:
        return RequestError(f"The model is down, and has failed to start again: {self._outage}", 503)

    def _end(self, flight: _Flight, error: RequestError) -> None:
        self.cancel(flight.generation.id)
        flight.sink(error)

    def _forget(self, flight: _Flight) -> None:
        request_id = flight.generation.id
        del self._flights[request_id]
        del (flight.replica.requests if flight.replica else self._waiting)[request_id]
        if flight.replica:
            self._leave_if_drained(flight.replica)

    def _leave_if_drained(self, replica: _Replica) -> None:
        if replica.status and replica.status.draining and not replica.requests:
            replica.connection.close()
            self._drained.add(replica.address)
            del self._replicas[replica.address]

    def _connect(self, address: Address) -> None:
        if address in self._listed and address not in self._replicas and address not in self._drained:
            connection = Connection(address, self._node, decode_from_router)
            replica = self._replicas[address] = _Replica(address, connection)
            connection.listen(partial(self._receive, replica), partial(self._on_disconnect, replica))
            connection.send(WatchStatus())

    def _receive(self, replica: _Replica, message: FromRouter) -> None:
        if isinstance(message, Status):
            replica.status = message
            if message.state.sequence >= self.state.sequence:
                self.state = message.state
            self._note_context()
            self._leave_if_drained(replica)
            self._heard.set()
            self._dispatch_waiting()
            return
        for request_id, output in message.outputs:
            if flight := replica.requests.get(request_id):
                if output.tokens:
                    flight.tokens += output.tokens
                    flight.failures = 0
                    flight.lineage = output.weights.lineage if output.weights else flight.lineage
                if output.ending:
                    self._forget(flight)
                flight.sink(output)
        for request_id, refusal in message.refusals:
            if flight := replica.requests.get(request_id):
                self._forget(flight)
                flight.sink(RequestError(*refusal))

    def _note_context(self) -> None:
        lengths = [each.status.max_model_len for each in self._open() if each.status]
        self.max_model_len = min(lengths, default=self.max_model_len)

    def _on_disconnect(self, replica: _Replica) -> None:
        del self._replicas[replica.address]
        self._note_context()
        asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._connect, replica.address)
        for flight in replica.requests.values():
            flight.replica, flight.failures = None, flight.failures + 1
            if flight.failures <= _MOST_RESUMES:
                self._dispatch(flight)
            else:
                del self._flights[flight.generation.id]
                flight.sink(RequestError("The request lost its router each time that it was resumed.", 503))
