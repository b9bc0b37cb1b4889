"""The one actor that sums the cluster's counts, and the way to reach it."""

import asyncio
import contextlib
import pickle
import time
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import ray

from deployments import internals
from deployments.placement import Member, Placement
from engine.logs import logger
from engine.stats.cluster import Cluster, Report
from engine.stats.http import HttpCounts, Ingresses
from engine.stats.prometheus import prometheus_text
from engine.stats.summary import cluster_json, log_line

LOG_SECONDS = 5.0
_PING_SECONDS = 0.3
_SNAPSHOT_SECONDS = 1.0
_HTTP_REPORT_SECONDS = 2.0


class Metrics:
    """Reports are also written to the cluster's store, so a successor knows those of dead routers."""

    def __init__(self, instance: str, model: str) -> None:
        self._prefix, self._model = f"{instance}/", model
        self._cluster = Cluster()
        for stored in internals.stored(self._prefix):
            self._cluster.receive(pickle.loads(stored), None)
        self._cluster.mark(time.monotonic())
        self._http_prefix, self._ingresses = f"http/{instance}/", Ingresses()
        for stored in internals.stored(self._http_prefix):
            self._ingresses.receive(*pickle.loads(stored))
        self._members: dict[str, list[Member]] = {}
        self._placement = Placement.here()
        self._logging: asyncio.Task[None] | None = None

    async def report(self, report: Report, members: list[Member] | None) -> bool:
        """Actor handles are costly to send, so `members` is None if unchanged. Says if they are known."""
        self._logging = self._logging or asyncio.create_task(self._log())
        if members is not None:
            self._members[report.router] = members
        self._receive(report)
        return report.router in self._members

    async def report_http(self, ingress: str, counts: HttpCounts) -> None:
        if self._ingresses.receive(ingress, counts):
            internals.store(self._http_prefix + ingress, pickle.dumps((ingress, counts)))

    async def stats(self) -> dict[str, Any]:
        await self._catch_up()
        members = list(
            {(m.placement.node, m.placement.pid): m for each in self._members.values() for m in each}.values()
        )
        answers = await asyncio.gather(*map(self._inspect, members))
        myself = Member("metrics", ray.get_runtime_context().current_actor, self._placement)
        actors = [*(answer for answer in answers if answer), myself.json()]
        return {"model": self._model, **cluster_json(self._cluster, time.monotonic()), "actors": actors}

    async def prometheus(self) -> bytes:
        await self._catch_up()
        return prometheus_text(self._model, self._cluster, time.monotonic(), self._ingresses.total())

    def _receive(self, report: Report) -> None:
        if self._cluster.receive(report, time.monotonic()):
            internals.store(self._prefix + report.router, pickle.dumps(report))

    async def _catch_up(self) -> None:
        """So that whoever has a response finds it in the statistics, though it never waited for them."""

        async def ask(router: Member) -> None:
            with contextlib.suppress(TimeoutError, ray.exceptions.RayError):
                self._receive(await asyncio.wait_for(router.handle.snapshot.remote(), _SNAPSHOT_SECONDS))

        live = {report.router for report in self._cluster.live(time.monotonic())}
        self._members = {router: members for router, members in self._members.items() if router in live}
        await asyncio.gather(*(ask(m) for each in self._members.values() for m in each if m.role == "router"))

    async def _inspect(self, member: Member) -> dict[str, Any] | None:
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


class MetricsClient:
    """Whoever finds the actor missing starts it, so it needs no supervisor."""

    def __init__(self, instance: str, model: str) -> None:
        self._instance, self._model = instance, model
        self._actor: Any = None

    async def call(
        self, method: str, *args: Any, while_sending: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> Any:
        for attempts_left in reversed(range(20)):
            try:
                self._actor = self._actor or await asyncio.to_thread(self._find)
                with while_sending():
                    sent = getattr(self._actor, method).remote(*args)
                return await sent
            except (ray.exceptions.RayActorError, ValueError):  # ValueError: its name is changing hands
                self._actor = None
                if not attempts_left:
                    raise
                await asyncio.sleep(0.2)

    def _find(self) -> Any:
        actor = ray.remote(Metrics).options(
            name=f"outrider-metrics-{self._instance}",
            get_if_exists=True,
            num_cpus=0,
            enable_task_events=False,
            resources=internals.ON_HEAD_NODE,
        )
        return actor.remote(self._instance, self._model)


class IngressMetrics:
    """An ingress's way to the statistics. It reports the ingress's own counts while they change."""

    def __init__(self, client: MetricsClient) -> None:
        self.counts = HttpCounts()
        self._client, self._id, self._reported = client, uuid.uuid4().hex, 0

    async def call(self, method: str) -> Any:
        if method == "prometheus":
            await self.report()
        return await self._client.call(method)

    async def keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(_HTTP_REPORT_SECONDS)
            await self.report()

    async def report(self) -> None:
        if self.counts.requests == self._reported:
            return
        counts = HttpCounts.sum([self.counts])  # a copy, since requests go on meanwhile
        try:
            await self._client.call("report_http", self._id, counts)
        except Exception as error:
            logger.warning("The metrics actor did not take a report: %s", error)
        else:
            self._reported = counts.requests
