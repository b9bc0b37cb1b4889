"""The Ray actor around the engine's `Router`."""

import asyncio
import gc
import uuid
from itertools import count

import ray

from deployments import stalls
from deployments.blueprint import Blueprint
from deployments.links import Links
from deployments.metrics_client import MetricsClient
from deployments.placement import Member, Placement, this_node
from deployments.roster import Roster
from engine import heap
from engine.logs import logger
from engine.rounds.router import Router
from engine.stats.cluster import Report
from engine.stats.counts import Counts
from engine.wire.front import Front
from engine.wire.remote_target import RemoteTarget
from engine.wire.sockets import Address
from engine.wire.teaching import Teacher

_REPORT_SECONDS = 2.0


class RouterWorker:
    """Runs one replica's rounds, connected to its target ranks, the proposers, trainers and ingresses."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint, self._node = blueprint, this_node()
        self._target, self._handles = RemoteTarget(self._node.id, self._note_loss), Links(self._node.id)
        self._metrics = MetricsClient(blueprint)
        self._id, self._sequence = uuid.uuid4().hex, count()
        self._tasks: list[asyncio.Task[None]] = []
        self._members_sent: list[Member] = []
        self._teachers: dict[str, Teacher] = {}
        self._drained = False

    async def adopt(self, ranks: list[Member], roster: Roster) -> Address:
        """Connects to these ranks and returns the router's address. Raises TargetLostError if they fail."""
        self._ranks, self._roster = ranks, roster
        await self._target.connect([rank.address for rank in ranks if rank.address])
        if not self._tasks:
            self._start()
        await self.relink(self._roster)
        self._target.offer()
        self._front.set_ready(self._target.ready)
        await self._report()
        return self._front.address

    async def serve(self) -> None:
        """Returns when the ranks are lost. Raises if one of the worker's own loops has failed."""
        losing = asyncio.ensure_future(self._target.lost.wait())
        done, _ = await asyncio.wait([losing, *self._tasks], return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()

    async def relink(self, roster: Roster) -> str | None:
        """Switches to these proposers and trainers. Returns the error if a colocated head did not load."""
        if self._tasks:
            self._roster = roster
            self._rounds.relink(await self._handles.update(roster, self._ranks, self._target.info))
            self._connect_trainers(roster)
        return self._handles.error

    async def load(self) -> int:
        return len(self._rounds.requests) if self._tasks else 0

    async def drain(self) -> None:
        await self._front.drain()
        self._drained = True
        await self._report()

    async def snapshot(self) -> Report:
        with self._rounds.recorder.own_cost():
            details = self._rounds.describe() | {"proposer_error": self._roster.error or self._handles.error}
            details |= {
                "backend": "vllm" if self._blueprint.vllm else "native",
                "dtype": self._blueprint.dtype,
            }
            counts = Counts.sum([self._rounds.recorder.counts])  # This makes a copy, since rounds go on.
        occupancy, blocks = self._rounds.occupancy, self._target.info.total_blocks
        return Report(self._id, next(self._sequence), self._replica, counts, occupancy, blocks, details)

    @property
    def _replica(self) -> int:
        return self._ranks[0].replica or 0

    def _start(self) -> None:
        blueprint, tokenizer, self._placement = self._blueprint, self._blueprint.tokenizer(), Placement.here()
        grammars = blueprint.grammars(tokenizer)
        self._rounds = Router(self._target, [], tokenizer, blueprint.max_waiting_requests, grammars=grammars)
        self._front = Front(self._rounds, self._node)
        loops = self._rounds.run(), self._front.run(), self._keep_reporting()
        self._tasks = [asyncio.create_task(loop) for loop in loops]
        stalls.keep_pulse()
        heap.limit_kept_memory()
        gc.freeze()  # Otherwise a collection in the middle of a round would walk every imported object.

    def _connect_trainers(self, roster: Roster) -> None:
        known = {teacher.address: teacher for teacher in self._teachers.values()}
        teachers = {}
        for each in roster.trainers:
            address = each.member.address
            assert address
            teachers[each.proposer] = (
                known.pop(address) if address in known else Teacher(address, self._node.id, each.reads_states)
            )
        self._rounds.teachers = self._teachers = teachers
        for teacher in known.values():
            teacher.close()

    def _note_loss(self) -> None:
        if self._tasks and not self._drained:  # After draining, the ranks are expected to exit.
            self._front.set_ready(False)
            self._rounds.wake()

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            await self._report()

    async def _report(self) -> None:
        actor = ray.get_runtime_context().current_actor
        myself = Member("router", actor, self._placement, replica=self._replica)
        drafts = [worker.member for _, workers in self._roster.proposers for worker in workers]
        trainers = [each.member for each in self._roster.trainers]
        members, own_cost = [myself, *drafts, *trainers, *self._ranks], self._rounds.recorder.own_cost
        report = await self.snapshot()
        try:
            changed = None if members == self._members_sent else members
            if not await self._metrics.call("report", report, changed, while_sending=own_cost):
                await self._metrics.call("report", report, members, while_sending=own_cost)
            self._members_sent = members
        except Exception as error:
            logger.warning("The metrics actor did not take a report: %s", error)
