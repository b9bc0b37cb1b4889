"""The Router deployment, which has one Serve replica for each copy of the target.

The rounds run in a separate actor, `RouterWorker`, since Serve cannot place a replica on a chosen node.
"""

import asyncio
import contextlib
from typing import Any

import ray
from ray.serve.handle import DeploymentHandle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from deployments import serve_internals
from deployments.endpoints import ProposerEndpoints
from deployments.metrics.client import MetricsClient
from deployments.placement import ActorInfo
from deployments.resolved import ResolvedConfig
from deployments.router.worker import RouterWorker
from deployments.supervision import stalls
from deployments.supervision.long_poll import follow
from deployments.target.staging import WEIGHTS_LOST
from deployments.target.supervisor import FailedStart
from engine.errors import TargetLostError
from engine.logs import logger

# One start can fail by chance, as when a rank is killed while it loads. Two in a row are an outage.
_FAILURES_BEFORE_OUTAGE = 2


class RouterSupervisor:
    """Acquires a group of target ranks, keeps a router worker on their node, and recovers from failures."""

    def __init__(
        self, resolved: ResolvedConfig, target: DeploymentHandle[Any], draft: DeploymentHandle[Any]
    ) -> None:
        self._resolved, self._target, self._draft = resolved, target, draft
        self._worker: Any = None
        self._node: str | None = None  # the node that the worker runs on
        self._ranks: list[ActorInfo] = []
        self._serving = asyncio.Event()
        self._served = False  # whether the latest attempt got as far as serving
        self._tasks: list[asyncio.Task[None]] = []
        self._updating: asyncio.Task[None] | None = None

    async def reconfigure(self, _: dict[str, Any]) -> None:
        """Serve calls this once at start, and counts the replica as running when it has returned."""
        if not self._tasks:
            if len(ray.nodes()) == 1:  # The ranks' node is known, so the worker starts while they load.
                self._place_worker(ray.get_runtime_context().get_node_id())
            self._endpoints: ProposerEndpoints = await self._draft.endpoints.remote("")
            loops = self._supervise(), self._follow_endpoints(), MetricsClient(self._resolved).keep_beating()
            self._tasks = [asyncio.create_task(loop) for loop in loops]
            await self._serving.wait()

    async def record_autoscaling_stats(self) -> dict[str, int]:
        """Tells Serve's autoscaler the number of requests, since they reach a router without Serve."""
        with contextlib.suppress(ray.exceptions.RayError):
            if self._worker:
                return {serve_internals.ONGOING_REQUESTS: await self._worker.num_requests.remote()}
        return {serve_internals.ONGOING_REQUESTS: 0}

    async def check_health(self) -> None:
        for task in self._tasks:
            if task.done():
                task.result()  # Raising here makes Serve replace the replica.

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
            if serve_internals.replica_is_stopping():  # Serve stops the Target deployment at the same time.
                return
            pause, failed_starts = (
                (0.0, 0) if self._served else (min(max(1.0, 2 * pause), 30), failed_starts + 1)
            )
            if failure is None:
                continue
            logger.warning("The replica is down, and is tried again in %.0f s: %s", pause, failure.cause)
            if failure.cause == WEIGHTS_LOST:
                # The next start can succeed, and its router then refuses requests until an update comes. A
                # reported failure would outlast that update. This worker still asks for the lost weights.
                self._kill_worker()
            elif failure.refused or failed_starts >= _FAILURES_BEFORE_OUTAGE:
                self._kill_worker()  # The worker's requests move to another replica, if there is one.
                with contextlib.suppress(Exception):  # If this report is lost, the next failure sends one.
                    await self._target.report_failure.remote(myself, failure.cause)

    async def _serve_until_failure(self, myself: Any) -> FailedStart | None:
        """Returns the failure, or None if the ranks died while serving, which the router has logged."""
        failure, keep_ranks = None, False
        try:
            ranks = self._ranks or await self._target.acquire.remote(myself)
            if isinstance(ranks, FailedStart):
                return ranks
            self._ranks = ranks
            new = self._place_worker(ranks[0].placement.node) or not self._serving.is_set()
            timeout = stalls.LOADING_SECONDS if new else stalls.STALL_SECONDS
            address = await stalls.await_long_call(
                [self._worker], self._worker.connect.remote(ranks, self._endpoints), timeout
            )
            self._update_proposers()
            await self._target.publish.remote(myself, address, self._worker)
            self._serving.set()
            self._served = True
            # This call returns when the ranks are lost.
            await stalls.await_long_call([self._worker], self._worker.serve.remote())
        except TargetLostError as error:
            failure = FailedStart.of(error)
        except Exception as error:
            if isinstance(error, ray.exceptions.RayTaskError) and not serve_internals.replica_is_stopping():
                logger.warning("The router failed: %s", error)  # The error includes its traceback.
            failure = FailedStart.of(error)
            self._kill_worker()
            keep_ranks = all(
                await asyncio.gather(*(stalls.is_responsive(rank.handle) for rank in self._ranks))
            )
        if not keep_ranks:  # All ranks are killed, since the survivors would wait for the failed rank.
            for rank in self._ranks:
                ray.kill(rank.handle)
            self._ranks = []
        return failure

    def _place_worker(self, node: str) -> bool:
        """Makes sure that the router worker runs on `node`. Returns whether a new worker was started."""
        if new := self._node != node:
            self._kill_worker()
            options = ray.remote(RouterWorker).options(
                num_cpus=0,
                enable_task_events=False,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            )
            self._worker, self._node = options.remote(self._resolved), node
        return new

    def _kill_worker(self) -> None:
        if self._worker:
            ray.kill(self._worker)
        self._worker = self._node = None

    async def _follow_endpoints(self) -> None:
        async for endpoints in follow(self._draft.endpoints, "Draft"):
            if endpoints.version != self._endpoints.version:
                self._endpoints = endpoints
                self._update_proposers()

    def _update_proposers(self) -> None:
        """Sends the endpoints to the worker, and tells the Draft deployment if a colocated draft fails."""

        async def send(worker: Any, endpoints: ProposerEndpoints) -> None:
            with contextlib.suppress(ray.exceptions.RayError):  # The next worker gets the endpoints again.
                if cause := await worker.set_handles.remote(endpoints):
                    await self._draft.refuse.remote(endpoints.change, cause)

        if self._worker:
            self._updating = asyncio.create_task(send(self._worker, self._endpoints))
