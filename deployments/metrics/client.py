"""The clients through which the other actors call the metrics actor."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import ray

from deployments import internals
from deployments.metrics.actor import Metrics
from deployments.resolved import ResolvedConfig
from deployments.supervision import stalls
from engine.logs import logger
from engine.stats.http import HttpCounts

_HTTP_REPORT_SECONDS = 2.0
_BEAT_SECONDS = 3.0
_ATTEMPTS = 40
_MOST_READERS = 8  # The routers' reports would otherwise queue behind a flood of requests for statistics.


class MetricsClient:
    """Calls the metrics actor, and restarts it if it is missing or stalled, so it needs no supervisor."""

    def __init__(self, resolved: ResolvedConfig) -> None:
        self._instance, self._model = resolved.instance, resolved.served_model_name
        self._actor: Any = None
        self._answered: Any = None  # the last actor that answered a call

    async def call(
        self, method: str, *args: Any, while_sending: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> Any:
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                actor = self._actor = self._actor or await asyncio.to_thread(self._find)
                with while_sending():
                    sent = getattr(actor, method).remote(*args)
                return await self._answer(actor, sent)
            # Ray raises ValueError while the actor's name passes from a dead actor to a new one.
            except (ray.exceptions.RayActorError, stalls.StalledError, ValueError):
                self._actor = None
                if not attempts_left:
                    raise
                await asyncio.sleep(0.2)

    async def keep_beating(self) -> None:
        """Registers this Serve replica with the watchdog, and keeps the metrics actor running."""
        stalls.start_heartbeat(for_watchdog=True)
        while True:
            with contextlib.suppress(ray.exceptions.RayError, stalls.StalledError, ValueError):
                await self.call("beat")
            await asyncio.sleep(_BEAT_SECONDS)

    async def _answer(self, actor: Any, sent: Any) -> Any:
        started = self._answered is not None and actor == self._answered
        try:
            answer = await stalls.await_call(
                sent, stalls.STALL_SECONDS if started else stalls.LOADING_SECONDS
            )
        except (ray.exceptions.ActorDiedError, stalls.StalledError):
            ray.kill(actor)  # Even a dead actor keeps its name while its creator holds a handle.
            raise
        self._answered = actor
        return answer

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
    """Reads the statistics for an ingress, and reports that ingress's HTTP counts when they change."""

    def __init__(self, client: MetricsClient, position: int) -> None:
        self.counts, self._position = HttpCounts(), position
        self._client, self._id, self._reported = client, uuid.uuid4().hex, 0
        self._readers = asyncio.Semaphore(_MOST_READERS)

    async def call(self, method: str) -> Any:
        async with self._readers:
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
        counts = HttpCounts.sum([self.counts])  # This makes a copy, since requests keep arriving.
        try:
            await self._client.call("report_http", self._id, self._position, counts)
        except Exception as error:
            logger.warning("The metrics actor did not take a report: %s", error)
        else:
            self._reported = counts.requests
