"""The actor that runs one replica's rounds, wired to its ranks, the drafts and the ingresses."""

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
    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint, self._node = blueprint, this_node()
        self._target, self._links = RemoteTarget(self._node.id, self._note_loss), Links(self._node.id)
        self._metrics = MetricsClient(blueprint)
        self._id, self._sequence = uuid.uuid4().hex, count()
        self._tasks: list[asyncio.Task[None]] = []
        self._members_sent: list[Member] = []
        self._teachers: dict[str, Teacher] = {}
        self._drained = False

    async def adopt(self, ranks: list[Member], roster: Roster) -> Address:
        """Turns to these ranks, and returns where it listens. Raises TargetLostError if they fail."""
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
        """Returns when the ranks are lost. Raises if one of its own loops has failed."""
        losing = asyncio.ensure_future(self._target.lost.wait())
        done, _ = await asyncio.wait([losing, *self._tasks], return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()

    async def relink(self, roster: Roster) -> str | None:
        """Returns why its target could not load a colocated head, if it could not."""
        if self._tasks:
            self._roster = roster
            self._rounds.relink(await self._links.update(roster, self._ranks, self._target.info))
            self._teach(roster)
        return self._links.error

    async def load(self) -> int:
        return len(self._rounds.requests) if self._tasks else 0

    async def drain(self) -> None:
        await self._front.drain()
        self._drained = True
        await self._report()

    async def snapshot(self) -> Report:
        with self._rounds.recorder.own_cost():
            details = self._rounds.describe() | {"proposer_error": self._roster.error or self._links.error}
            details |= {
                "backend": "vllm" if self._blueprint.vllm else "native",
                "dtype": self._blueprint.dtype,
            }
            counts = Counts.sum([self._rounds.recorder.counts])  # a copy, since rounds go on meanwhile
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
        gc.freeze()  # so that no collection walks all that has been imported, in the middle of a round

    def _teach(self, roster: Roster) -> None:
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
        if self._tasks and not self._drained:  # After draining, the ranks are meant to go.
            self._front.set_ready(False)
            self._rounds.wake()

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            await self._report()

    async def _report(self) -> None:
        myself = Member(
            "router", ray.get_runtime_context().current_actor, self._placement, replica=self._replica
        )
        drafts = [worker.member for _, workers in self._roster.proposers for worker in workers]
        trainers = [each.member for each in self._roster.trainers]
        members, own_cost = [myself, *drafts, *trainers, *self._ranks], self._rounds.recorder.own_cost
        report = await self.snapshot()
        try:
            news = None if members == self._members_sent else members
            if not await self._metrics.call("report", report, news, while_sending=own_cost):
                await self._metrics.call("report", report, members, while_sending=own_cost)
            self._members_sent = members
        except Exception as error:
            logger.warning("The metrics actor did not take a report: %s", error)
