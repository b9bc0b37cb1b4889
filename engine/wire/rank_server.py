"""A target rank's server. The first rank runs its router's plans, and the other ranks repeat its steps."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import astuple

from engine.contracts import ProposerChannel, Rank, ResidentRun
from engine.logs import logger
from engine.messages import Step, StepResult
from engine.plans import Plan
from engine.rounds.colocated import ColocatedProposer
from engine.rounds.runner import RoundRunner
from engine.tree_shape import TreeShape
from engine.wire.parallel_run import LeadingRun, repeat_call
from engine.wire.protocol import (
    Availability,
    BeginRun,
    Connect,
    EndRun,
    FromWorker,
    Halt,
    ReadStates,
    Ready,
    Reset,
    Route,
    StatesReply,
    ToFollower,
    ToRank,
    ToWorker,
    decode_from_worker,
)
from engine.wire.remote_proposer import RemoteProposer
from engine.wire.sockets import Address, Connection, Listener, Peer


class RankServer:
    """Serves one `Rank`. Only the first rank talks to the router and the proposers, and it leads the others.

    It forwards each call before running it, so all ranks run the same passes even if the router halts or
    dies.
    """

    def __init__(self, listener: Listener[Any], node: str) -> None:
        self._listener, self._node = listener, node
        self.router: Peer | None = None
        self.colocated: dict[str, ColocatedProposer] = {}  # by key
        self.deferred: deque[tuple[Peer, ToWorker]] = deque()  # messages that came in the middle of a round
        self.runner = RoundRunner(self._step, self._open_resident)
        self._followers: list[Connection[FromWorker]] = []
        self._leads = True
        self._followed: ResidentRun | None = None  # the open run of a rank that follows
        self._names: frozenset[str] = frozenset()  # the proposers that the router has named
        self._unavailable: frozenset[str] | None = None  # as last told to the router

    def lead(self, rank: Rank, followers: Sequence[Address] = ()) -> None:
        self._rank = rank
        self._followers = [Connection(address, self._node, decode_from_worker) for address in followers]

    def follow(self, rank: Rank) -> None:
        self._rank, self._leads = rank, False

    def handle(self, peer: Peer, message: ToRank) -> None:
        if isinstance(message, ReadStates):
            self._listener.send(peer, StatesReply(self._rank.states(message.positions, message.aux_layers)))
        elif isinstance(message, Reset):
            if self.router and self.router != peer:  # It may be waiting for the result of a round.
                self._listener.dismiss(self.router)
            self.router = peer
            self.runner.reset()
            self._follow(EndRun())
            self._connect({})
            self._forward(message)
            info = self._rank.reset()
            if self._leads:
                self._listener.send(peer, Ready(info))
        elif peer != self.router or isinstance(message, ToFollower) == self._leads:
            self._listener.dismiss(peer)
        elif isinstance(message, ToFollower):
            self._follow(message)
        elif isinstance(message, Plan):
            self.runner.receive(message)
        elif isinstance(message, Halt):
            self.runner.halt()
        elif isinstance(message, Connect):
            self._connect(message.routes)

    def unload(self, key: str) -> None:
        """Frees a colocated proposer. Its requests go on without drafts until the router names another."""
        gone, sessions = self.colocated.pop(key), self.runner.sessions
        self.runner.connect(
            {name: each.channel for name, each in sessions.items() if each.channel is not gone}
        )
        gone.unload()
        self.report_availability()

    def turn(self) -> None:
        """Does the next piece of the running plan, and sends its report."""
        assert self.router
        if report := self.runner.turn():
            self.report_availability()
            if not self._listener.send(self.router, report):
                self.runner.reset()

    def report_availability(self) -> None:
        if self._names and (unavailable := self._names - self.runner.available()) != self._unavailable:
            assert self.router
            self._unavailable = unavailable
            self._listener.send(self.router, Availability(unavailable))

    def _connect(self, routes: Mapping[str, Route]) -> None:
        channels: dict[str, ProposerChannel] = {}
        for name, route in routes.items():
            known = self.runner.sessions[name].channel if name in self.runner.sessions else None
            if isinstance(known, RemoteProposer) and known.route == route:
                channels[name] = known
            elif route.worker:
                channels[name] = RemoteProposer(route, self._listener, self._read_listener)
            elif route.key in self.colocated:
                channels[name] = self.colocated[route.key]
        self.runner.connect(channels)
        self._names, self._unavailable = frozenset(routes), None
        self.report_availability()

    def _read_listener(self) -> None:
        """Answers the heads that ask for hidden states while this rank waits for their drafts."""
        while received := self._listener.receive():
            peer, message = received
            if not isinstance(message, ReadStates):
                self.deferred.append(received)
                continue
            try:
                self.handle(peer, message)
            except Exception:  # A failed read leaves the model's state intact, so the round goes on.
                logger.exception("Hidden states could not be read")
                self._listener.dismiss(peer)

    def _step(self, step: Step) -> StepResult:
        self._forward(step)
        return self._rank.step(step)

    def _open_resident(
        self, ids: Sequence[str], shape: TreeShape, depths: Sequence[int], max_lengths: Sequence[int]
    ) -> ResidentRun | None:
        # Even a refusal changes the order of the free blocks, which must stay the same on every rank.
        self._forward(BeginRun(ids, shape, depths, max_lengths))
        run = self._rank.open_resident(ids, shape, depths, max_lengths)
        return LeadingRun(run, self._forward) if run and self._followers else run

    def _follow(self, message: ToFollower) -> None:
        if isinstance(message, Step):
            self._rank.step(message)
        elif isinstance(message, BeginRun):
            self._followed = self._rank.open_resident(*astuple(message))
        elif self._followed:
            self._followed = repeat_call(self._followed, message)

    def _forward(self, message: Reset | ToFollower) -> None:
        for follower in self._followers:
            follower.send(message)
