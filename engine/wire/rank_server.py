"""A target rank's server. It runs its router's steps, and continues multi-step runs by itself."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from engine.contracts import Rank
from engine.messages import Step, StepResult
from engine.wire.protocol import FromWorker, Halt, ReadStates, Ready, Reset, StatesReply, decode_from_worker
from engine.wire.sockets import Address, Connection, Listener, Peer


class RankServer:
    """Runs steps on one `Rank`. Only the first rank talks to the router, and it leads the other ranks.

    It forwards each step before running it, so all ranks run the same passes even if the router halts or
    dies.
    """

    def __init__(self, listener: Listener[Any], node: str) -> None:
        self._listener, self._node = listener, node
        self.router: Peer | None = None
        self._followers: list[Connection[FromWorker]] = []
        self._leads = True
        self._unsent: StepResult | None = None  # a result that waits until any `Halt` has been read
        self._next: Step | None = None

    @property
    def busy(self) -> bool:
        return self._unsent is not None

    def lead(self, rank: Rank, followers: Sequence[Address] = ()) -> None:
        self._rank = rank
        self._followers = [Connection(address, self._node, decode_from_worker) for address in followers]

    def follow(self, rank: Rank) -> None:
        self._rank, self._leads = rank, False

    def handle(self, peer: Peer, message: Reset | Step | Halt | ReadStates) -> None:
        if isinstance(message, ReadStates):
            self._listener.send(peer, StatesReply(self._rank.states(message.positions, message.aux_layers)))
        elif isinstance(message, Reset):
            self.router, self._unsent, self._next = peer, None, None
            self._forward(message)
            info = self._rank.reset()
            if self._leads:
                self._listener.send(peer, Ready(info))
        elif peer != self.router:
            self._listener.dismiss(peer)
        elif isinstance(message, Step):
            self._run(message)
        elif self._unsent and self._next:
            self._next = self._next.after(self._unsent, halted=True)

    def send_and_continue(self) -> None:
        """Sends the held result to the router, and runs the next step of a multi-step run if there is one."""
        result, step, self._unsent, self._next = self._unsent, self._next, None, None
        assert result and self.router
        if self._listener.send(self.router, replace(result, next_started=step is not None)) and step:
            self._run(step)

    def _run(self, step: Step) -> None:
        self._forward(step)
        result = self._rank.step(step)
        if self._leads:
            self._unsent, self._next = result, step.after(result)
            if self._next is None:
                self.send_and_continue()

    def _forward(self, message: Reset | Step) -> None:
        for follower in self._followers:
            follower.send(message)
