"""The actor that holds one draft model, and the router's channel to it."""

import asyncio
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import ray

from deployments.blueprint import Blueprint, Described
from deployments.placement import Member, Site, pin
from engine.errors import DraftLostError
from engine.logs import logger
from engine.messages import Ask, Proposal, ProposerInfo, States
from engine.model.spec import Runtime
from engine.tree import Tree

T = TypeVar("T")

_STATES_SECONDS = 1.0  # a stalled target must not hold up the draft's other targets


class DraftWorker:
    """Calls run in order on the model's own thread, which works ahead while none is waiting."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._called = threading.Event()
        self._targets: dict[str, Any] = {}

    def locate(self, cores: list[int] | None) -> Site:
        pin(cores)
        self._site = Site.here()
        return self._site

    def load(
        self, described: Described, runtime: Runtime, threads: int, blueprint: Blueprint
    ) -> ProposerInfo:
        options, spec = described

        def build() -> ProposerInfo:
            import torch

            torch.set_num_threads(threads)
            self._proposer = options.build(spec, replace(runtime, device=self._site.device))
            self._proposer.grammars = blueprint.grammars()
            return self._proposer.info

        return self._call(build)

    def attach(self, replica: str, rank: Any) -> None:
        """Says where a head gets the states of that replica's requests. They never pass the router."""
        self._targets[replica] = rank

    def propose(self, asks: Sequence[Ask], replica: str) -> Proposal:
        def states(positions: Mapping[str, range], taps: Sequence[int]) -> States:
            try:
                fetched: States = ray.get(
                    self._targets[replica].states.remote(positions, taps), timeout=_STATES_SECONDS
                )
            except ray.exceptions.RayError:
                return States({})
            return fetched

        self._proposer.states = states
        return self._call(self._proposer.propose, asks)

    def expect(self, asks: Sequence[Ask], trees: Mapping[str, Tree]) -> None:
        self._call(self._proposer.expect, asks, trees)
        self._thread.submit(self._work_ahead).add_done_callback(_log_failure)

    def release(self, ids: Sequence[str], replica: str) -> None:
        self._call(self._proposer.release, ids)

    def held_blocks(self) -> int:
        return self._proposer.held_blocks

    def _call(self, function: Callable[..., T], *args: Any) -> T:
        self._called.set()
        try:
            return self._thread.submit(function, *args).result()
        finally:
            self._called.clear()

    def _work_ahead(self) -> None:
        while not self._called.is_set() and self._proposer.work_ahead():
            pass


def _log_failure(done: "Future[None]") -> None:
    if error := done.exception():
        logger.error("Drafting ahead failed", exc_info=error)


@dataclass(frozen=True, slots=True)
class Worker:
    member: Member
    info: ProposerInfo
    head: str | None = None  # its key in the target rank that holds it


class WorkerChannel:
    """A worker that misses a deadline is left alone until it has answered that call."""

    def __init__(self, worker: Worker | None, rank: Member) -> None:
        self._worker, self._rank, self.info = worker, rank, worker.info if worker else ProposerInfo()
        self._key = (worker and worker.head) or str(rank.replica)
        self._handle: Any = worker.member.handle if worker else None
        self._dead = worker is None
        self._late: asyncio.Future[Proposal] | None = None
        if worker and worker.info.reads_states and not worker.head:
            worker.member.handle.attach.remote(self._key, rank.handle)

    @property
    def available(self) -> bool:
        return not self._dead and (self._late is None or self._late.done())

    def joins(self, worker: Worker | None, rank: Member) -> bool:
        return worker == self._worker and (rank == self._rank or not self.info.reads_states)

    async def propose(self, asks: Sequence[Ask], deadline: float) -> Proposal:
        call: asyncio.Future[Proposal] = asyncio.wrap_future(
            self._handle.propose.remote(asks, self._key).future()
        )
        call.add_done_callback(self._note_failure)
        await asyncio.wait([call], timeout=deadline)
        if not call.done() or call.exception():
            self._late = call
            raise DraftLostError
        return call.result()

    def expect(self, asks: Sequence[Ask], trees: Mapping[str, Tree]) -> None:
        self._handle.expect.remote(asks, trees)

    def release(self, ids: Sequence[str]) -> None:
        if not self._dead:
            self._handle.release.remote(ids, self._key)

    def _note_failure(self, call: "asyncio.Future[Proposal]") -> None:
        if not call.cancelled() and (error := call.exception()):
            logger.warning("A draft worker failed; decoding goes on without it: %s", error)
            # After an error its state is in doubt. The Draft deployment replaces a dead worker.
            self._dead = True
            if self._worker and not self._worker.head:
                ray.kill(self._handle)
