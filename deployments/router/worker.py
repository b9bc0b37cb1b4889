"""The Ray actor around the engine's `Router`."""

import asyncio
import gc
import uuid
from itertools import count

import ray

from deployments.endpoints import ProposerEndpoints
from deployments.metrics.client import MetricsClient
from deployments.placement import ActorInfo, Placement, this_node
from deployments.resolved import ResolvedConfig
from deployments.router.handles import ProposerHandles
from deployments.router.rank_updates import RankUpdates
from deployments.supervision import stalls
from deployments.target.staging import Staged
from engine.host import heap
from engine.logs import logger
from engine.rounds.router import Router
from engine.serving_state import ServingState
from engine.stats.cluster import RouterReport
from engine.stats.counts import Counts
from engine.wire.remote_target import RemoteTarget
from engine.wire.router_server import RouterServer
from engine.wire.sockets import Address
from engine.wire.trainer_connection import RemoteTrainer

_REPORT_SECONDS = 2.0


class RouterWorker:
    """Plans one replica's rounds. It is connected to its target's ranks, the trainers and the ingresses."""

    def __init__(self, resolved: ResolvedConfig) -> None:
        self._resolved, self._node = resolved, this_node()
        self._target = RemoteTarget(self._node.id, self._note_loss)
        self._handles = ProposerHandles(self._target)
        self._updates = RankUpdates(is_native=resolved.vllm is None)
        self._applying = asyncio.Lock()  # The ranks take one change at a time, and none while they start.
        self._metrics = MetricsClient(resolved)
        self._id, self._sequence = uuid.uuid4().hex, count()
        self._tasks: list[asyncio.Task[None]] = []
        self._members_sent: list[ActorInfo] = []
        self._trainers: dict[str, RemoteTrainer] = {}
        self._drained = False
        self._tokenizer = resolved.tokenizer()
        self._grammars = resolved.grammars(self._tokenizer)

    async def connect(self, ranks: list[ActorInfo], endpoints: ProposerEndpoints) -> Address:
        """Connects to these ranks and returns the router's address. Raises TargetLostError if they fail."""
        self._ranks, self._endpoints = ranks, endpoints
        async with self._applying:
            await self._target.connect([rank.address for rank in ranks if rank.address])
            await self._updates.connect(ranks)
        if not self._tasks:
            self._start()
        await self.set_handles(self._endpoints)
        self._target.offer()
        self._server.set_ready(self._target.ready)
        await self._report()
        return self._server.address

    async def serve(self) -> None:
        """Returns when the ranks are lost. Raises if one of the worker's own loops has failed."""
        losing = asyncio.ensure_future(self._target.lost.wait())
        done, _ = await asyncio.wait([losing, *self._tasks], return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()

    async def set_handles(self, endpoints: ProposerEndpoints) -> str | None:
        """Switches to these proposers and trainers. Returns the error if a colocated draft did not load."""
        if self._tasks:
            self._endpoints = endpoints
            self._rounds.set_handles(await self._handles.update(endpoints, self._ranks))
            self._connect_trainers(endpoints)
        return self._handles.error

    async def apply(self, state: ServingState, staged: Staged) -> None:
        """Changes the ranks, and then the router. Raises ConfigError if the ranks cannot wake."""
        async with self._applying:
            if state.sequence < self._rounds.state.sequence:
                return
            await self._updates.apply(staged, state.sleep_level)
            self._server.set_state(state)
            in_use = {request.sampling.adapter for request in self._rounds.requests.values()}
            await self._updates.keep_adapters(in_use.union(staged.adapters))
        await self._server.settle()

    async def num_requests(self) -> int:
        return len(self._rounds.requests) if self._tasks else 0

    async def drain(self) -> None:
        await self._server.drain()
        self._drained = True
        await self._report()

    async def snapshot(self) -> RouterReport:
        with self._rounds.recorder.own_cost():
            details = self._rounds.describe() | {
                "proposer_error": self._endpoints.error or self._handles.error
            }
            details |= {
                "backend": "vllm" if self._resolved.vllm else "native",
                "dtype": self._resolved.dtype,
            }
            counts = Counts.sum([self._rounds.recorder.counts])  # This makes a copy, since rounds go on.
        occupancy, blocks = self._rounds.occupancy, self._target.info.total_blocks
        return RouterReport(self._id, next(self._sequence), self._replica, counts, occupancy, blocks, details)

    @property
    def _replica(self) -> int:
        return self._ranks[0].replica or 0

    def _start(self) -> None:
        self._placement, most_waiting = Placement.here(), self._resolved.max_waiting_requests
        self._rounds = Router(self._target, [], self._tokenizer, most_waiting, grammars=self._grammars)
        self._server = RouterServer(self._rounds, self._node)
        loops = self._rounds.run(), self._server.run(), self._keep_reporting()
        self._tasks = [asyncio.create_task(loop) for loop in loops]
        stalls.start_heartbeat()
        heap.limit_kept_memory()
        gc.freeze()  # Otherwise a collection in the middle of a round would walk every imported object.

    def _connect_trainers(self, endpoints: ProposerEndpoints) -> None:
        known = {trainer.address: trainer for trainer in self._trainers.values()}
        trainers = {}
        for each in endpoints.trainers:
            address = each.member.address
            assert address
            trainers[each.proposer] = (
                known.pop(address)
                if address in known
                else RemoteTrainer(address, self._node.id, each.reads_states)
            )
        self._rounds.trainers = self._trainers = trainers
        for trainer in known.values():
            trainer.close()

    def _note_loss(self) -> None:
        if self._tasks and not self._drained:  # After draining, the ranks are expected to exit.
            self._server.set_ready(False)
            self._rounds.wake()

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            await self._report()

    async def _report(self) -> None:
        actor = ray.get_runtime_context().current_actor
        myself = ActorInfo("router", actor, self._placement, replica=self._replica)
        drafts = [worker.member for _, workers in self._endpoints.proposers for worker in workers]
        trainers = [each.member for each in self._endpoints.trainers]
        members, own_cost = [myself, *drafts, *trainers, *self._ranks], self._rounds.recorder.own_cost
        report = await self.snapshot()
        try:
            changed = None if members == self._members_sent else members
            if not await self._metrics.call("report", report, changed, while_sending=own_cost):
                await self._metrics.call("report", report, members, while_sending=own_cost)
            self._members_sent = members
        except Exception as error:
            logger.warning("The metrics actor did not take a report: %s", error)
