"""The Router deployment. Each replica acquires a group of ranks, and keeps a router on their node.

The rounds run in an actor of their own, since Serve cannot say on which node a replica starts.
"""

import asyncio
import contextlib
from typing import Any

import ray
from ray.serve.handle import DeploymentHandle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from deployments import internals, stalls
from deployments.blueprint import Blueprint
from deployments.metrics_client import MetricsClient
from deployments.placement import Member
from deployments.polling import follow
from deployments.roster import Roster
from deployments.router_worker import RouterWorker
from deployments.target import FailedStart
from engine.errors import TargetLostError
from engine.logs import logger

# One start can fail by chance, as when a rank is killed while it loads. Two in a row are an outage.
_FAILURES_BEFORE_OUTAGE = 2


class RouterSupervisor:
    def __init__(
        self, blueprint: Blueprint, target: DeploymentHandle[Any], draft: DeploymentHandle[Any]
    ) -> None:
        self._blueprint, self._target, self._draft = blueprint, target, draft
        self._worker: Any = None
        self._node: str | None = None  # the worker's
        self._ranks: list[Member] = []
        self._serving = asyncio.Event()
        self._served = False  # whether the latest attempt got as far as serving
        self._tasks: list[asyncio.Task[None]] = []
        self._relinking: asyncio.Task[None] | None = None

    async def reconfigure(self, _: dict[str, Any]) -> None:
        """Serve calls this once at start, and counts the replica as running when it has returned."""
        if not self._tasks:
            self._roster: Roster = await self._draft.roster.remote("")
            loops = self._supervise(), self._follow_roster(), MetricsClient(self._blueprint).keep_beating()
            self._tasks = [asyncio.create_task(loop) for loop in loops]
            await self._serving.wait()

    async def record_autoscaling_stats(self) -> dict[str, int]:
        """Requests do not pass through Serve on their way to a router, so it is told their number."""
        with contextlib.suppress(ray.exceptions.RayError):
            if self._worker:
                return {internals.ONGOING_REQUESTS: await self._worker.load.remote()}
        return {internals.ONGOING_REQUESTS: 0}

    async def check_health(self) -> None:
        for task in self._tasks:
            if task.done():
                task.result()  # Serve replaces a replica whose loop has failed

    async def __del__(self) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            if self._worker and self._serving.is_set():
                await self._worker.drain.remote()

    async def _supervise(self) -> None:
        myself, pause, failed_starts = ray.get_runtime_context().current_actor, 0.0, 0
        while True:
            await asyncio.sleep(pause)
            self._served = False
            failure = await self._serve_until_failure(myself)
            if internals.replica_is_stopping():  # Serve stops the Target deployment at the same time.
                return
            pause, failed_starts = (
                (0.0, 0) if self._served else (min(max(1.0, 2 * pause), 30), failed_starts + 1)
            )
            if failure is None:
                continue
            logger.warning("The replica is down, and is tried again in %.0f s: %s", pause, failure.cause)
            if failure.refused or failed_starts >= _FAILURES_BEFORE_OUTAGE:
                self._end_worker()  # Its requests move to another replica, if there is one.
                with contextlib.suppress(Exception):  # The next failure is reported again.
                    await self._target.report_failure.remote(myself, failure.cause)

    async def _serve_until_failure(self, myself: Any) -> FailedStart | None:
        """Returns None if it was the ranks that were lost while they served, which the router has logged."""
        failure, keep_ranks = None, False
        try:
            ranks = self._ranks or await self._target.acquire.remote(myself)
            if isinstance(ranks, FailedStart):
                return ranks
            self._ranks = ranks
            new = self._place_worker(ranks[0].placement.node)
            patience = stalls.LOADING_SECONDS if new else stalls.STALL_SECONDS
            address = await stalls.watched(
                [self._worker], self._worker.adopt.remote(ranks, self._roster), patience
            )
            self._relink()
            await self._target.publish.remote(myself, address)
            self._serving.set()
            self._served = True
            await stalls.watched([self._worker], self._worker.serve.remote())  # until the ranks are lost
        except TargetLostError as error:
            failure = FailedStart.of(error)
        except Exception as error:
            if isinstance(error, ray.exceptions.RayTaskError) and not internals.replica_is_stopping():
                logger.warning("The router failed: %s", error)  # with its traceback
            failure = FailedStart.of(error)
            self._end_worker()
            keep_ranks = all(await asyncio.gather(*(stalls.answers(rank.handle) for rank in self._ranks)))
        if not keep_ranks:  # The whole group goes, since the others would wait for one that failed.
            for rank in self._ranks:
                ray.kill(rank.handle)
            self._ranks = []
        return failure

    def _place_worker(self, node: str) -> bool:
        """Says whether it had to start one."""
        if new := self._node != node:
            self._end_worker()
            options = ray.remote(RouterWorker).options(
                num_cpus=0,
                enable_task_events=False,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            )
            self._worker, self._node = options.remote(self._blueprint), node
        return new

    def _end_worker(self) -> None:
        if self._worker:
            ray.kill(self._worker)
        self._worker = self._node = None

    async def _follow_roster(self) -> None:
        async for roster in follow(self._draft.roster, "Draft"):
            if roster.version != self._roster.version:
                self._roster = roster
                self._relink()

    def _relink(self) -> None:
        """A colocated head loads in the target, so only the router learns whether it did."""

        async def relink(worker: Any, roster: Roster) -> None:
            with contextlib.suppress(ray.exceptions.RayError):  # the next worker is asked again
                if cause := await worker.relink.remote(roster):
                    await self._draft.refuse.remote(roster.change, cause)

        if self._worker:
            self._relinking = asyncio.create_task(relink(self._worker, self._roster))
