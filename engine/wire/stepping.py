"""A rank's end of the wire: it runs its router's steps, and runs on by itself when it may."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from engine.contracts import Rank
from engine.messages import Step, StepResult
from engine.wire.protocol import FromWorker, Halt, ReadStates, Ready, Reset, Rows, from_worker
from engine.wire.sockets import Address, Connection, Listener, Peer


class Stepping:
    """Only the first rank hears the router. It tells the others of each step before it starts that
    step itself, so all of them run the same passes whenever a router halts them, or dies.
    """

    def __init__(self, listener: Listener[Any], node: str) -> None:
        self._listener, self._node = listener, node
        self.router: Peer | None = None
        self._followers: list[Connection[FromWorker]] = []
        self._leads = True
        self._held: StepResult | None = None  # until the messages that came during its pass are read
        self._next: Step | None = None

    @property
    def busy(self) -> bool:
        return self._held is not None

    def lead(self, rank: Rank, followers: Sequence[Address] = ()) -> None:
        self._rank = rank
        self._followers = [Connection(address, self._node, from_worker) for address in followers]

    def follow(self, rank: Rank) -> None:
        self._rank, self._leads = rank, False

    def handle(self, peer: Peer, message: Reset | Step | Halt | ReadStates) -> None:
        if isinstance(message, ReadStates):
            self._listener.send(peer, Rows(self._rank.states(message.positions, message.taps)))
        elif isinstance(message, Reset):
            self.router, self._held, self._next = peer, None, None
            self._pass_on(message)
            info = self._rank.reset()
            if self._leads:
                self._listener.send(peer, Ready(info))
        elif peer != self.router:
            self._listener.dismiss(peer)
        elif isinstance(message, Step):
            self._run(message)
        elif self._held and self._next:
            self._next = self._next.after(self._held, halted=True)

    def go_on(self) -> None:
        result, step, self._held, self._next = self._held, self._next, None, None
        assert result and self.router
        if self._listener.send(self.router, replace(result, running_on=step is not None)) and step:
            self._run(step)

    def _run(self, step: Step) -> None:
        self._pass_on(step)
        result = self._rank.step(step)
        if self._leads:
            self._held, self._next = result, step.after(result)
            if self._next is None:
                self.go_on()

    def _pass_on(self, message: Reset | Step) -> None:
        for follower in self._followers:
            follower.send(message)
