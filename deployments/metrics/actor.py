"""The application's metrics actor, which also runs the watchdog for stalled Serve actors."""

import asyncio
import contextlib
import time
from typing import Any

import ray

from deployments import internals
from deployments.placement import ActorInfo, Placement
from deployments.supervision import stalls
from engine.logs import logger
from engine.samples import LearningStatus
from engine.stats.cluster import ClusterStats, RouterReport
from engine.stats.http import HttpCounts, IngressStats
from engine.stats.prometheus import prometheus_text
from engine.stats.summary import cluster_json, log_line

LOG_SECONDS = 5.0
_PING_SECONDS = 0.3
_SNAPSHOT_SECONDS = 1.0


class Metrics:
    """Sums the counts of all routers and ingresses, for `/stats`, `/metrics` and the periodic log line.

    Reports are also written to the cluster's store, so a restarted actor keeps the counts of dead routers.
    The watchdog runs here because every role can find this actor and restart it.
    """

    def __init__(self, instance: str, model: str) -> None:
        self._model, self._cluster = model, ClusterStats(internals.ClusterStore(f"{instance}/routers"))
        self._cluster.mark(time.monotonic())
        self._ingresses = IngressStats(internals.ClusterStore(f"{instance}/ingresses"))
        self._members: dict[str, list[ActorInfo]] = {}
        self._placement = Placement.here()
        stalls.start_heartbeat()
        self._tasks = [asyncio.ensure_future(loop) for loop in (self._log(), stalls.run_watchdog())]

    async def beat(self) -> None:
        """A liveness check. The caller starts a new metrics actor if this call is not answered."""

    async def report(self, report: RouterReport, members: list[ActorInfo] | None) -> bool:
        """Returns whether the router's actors are known. Handles are costly, so unchanged ones are None."""
        self._cluster.receive(report, time.monotonic())
        if members is not None:
            self._members[report.router] = members
            self._forget_silent()
        return report.router in self._members

    async def report_http(self, ingress: str, position: int, counts: HttpCounts) -> None:
        self._ingresses.receive(ingress, position, counts)

    async def report_learning(self, learning: dict[str, LearningStatus]) -> None:
        self._cluster.learning = learning

    async def stats(self) -> dict[str, Any]:
        await self._catch_up()
        members = list(
            {(m.placement.node, m.placement.pid): m for each in self._members.values() for m in each}.values()
        )
        answers = await asyncio.gather(*map(self._inspect, members))
        myself = ActorInfo("metrics", ray.get_runtime_context().current_actor, self._placement)
        actors = [*(answer for answer in answers if answer), myself.json()]
        return {"model": self._model, **cluster_json(self._cluster, time.monotonic()), "actors": actors}

    async def prometheus(self) -> bytes:
        await self._catch_up()
        return prometheus_text(self._model, self._cluster, time.monotonic(), self._ingresses.total())

    async def routers(self) -> list[Any]:
        """The actors of the routers that have reported."""
        return [router.handle for router in self._routers()]

    def _routers(self) -> list[ActorInfo]:
        return [member for each in self._members.values() for member in each if member.role == "router"]

    def _forget_silent(self) -> None:
        live = {report.router for report in self._cluster.live(time.monotonic())}
        self._members = {router: members for router, members in self._members.items() if router in live}

    async def _catch_up(self) -> None:
        """Pulls a fresh report from each router, so the statistics include every response already sent."""

        async def ask(router: ActorInfo) -> None:
            with contextlib.suppress(TimeoutError, ray.exceptions.RayError):
                report = await asyncio.wait_for(router.handle.snapshot.remote(), _SNAPSHOT_SECONDS)
                self._cluster.receive(report, time.monotonic())

        self._forget_silent()
        await asyncio.gather(*map(ask, self._routers()))

    async def _inspect(self, member: ActorInfo) -> dict[str, Any] | None:
        if member.role != "draft":
            return None if await internals.ping(member.handle, _PING_SECONDS) is False else member.json()
        try:
            held = await asyncio.wait_for(member.handle.held_blocks.remote(), _PING_SECONDS)
        except TimeoutError:
            held = None
        except ray.exceptions.RayError:
            return None
        return member.json() | {"held_blocks": held}

    async def _log(self) -> None:
        while True:
            began = time.monotonic()
            await asyncio.sleep(LOG_SECONDS)
            added = self._cluster.mark(time.monotonic()).total
            if added.rounds:
                logger.info("%s", log_line(added, time.monotonic() - began))
