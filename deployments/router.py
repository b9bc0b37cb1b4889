"""The Router deployment: one replica's rounds, wired to its ranks, the drafts and the metrics."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator
from itertools import count
from typing import Any

import ray
from ray.serve.handle import DeploymentHandle

from deployments.blueprint import Blueprint
from deployments.draft import Roster
from deployments.links import Links
from deployments.metrics import MetricsClient
from deployments.placement import Member, Site
from deployments.rank_group import RankGroup
from engine.errors import RequestError
from engine.logs import logger
from engine.rounds import router as rounds
from engine.rounds.request import Generation, Output
from engine.stats.cluster import Report
from engine.stats.counts import Counts

_REPORT_SECONDS = 1.0
_FLUSH_SECONDS = 0.5  # the longest that a response waits for its counts to reach the metrics


class Router:
    def __init__(
        self, blueprint: Blueprint, target: DeploymentHandle[Any], draft: DeploymentHandle[Any]
    ) -> None:
        self._blueprint, self._draft, self._target = blueprint, draft, RankGroup(target, self._link_up)
        self._metrics = MetricsClient(blueprint.instance, blueprint.served_model_name)
        self._id, self._sequence = uuid.uuid4().hex, count()
        self._links, self._linking = Links(), False
        self._tasks: list[asyncio.Task[None]] = []
        self._members_sent: list[Member] = []

    async def reconfigure(self, _: dict[str, Any]) -> None:
        """Serve calls this once at start, and sends no request until it has returned."""
        if self._tasks:
            return
        self._report_wanted, self._reported = asyncio.Event(), asyncio.Event()
        self._roster: Roster = await self._draft.roster.remote("")
        await self._target.recover()
        self._replica = self._target.ranks[0].replica or 0
        self._myself = Member(
            "router", ray.get_runtime_context().current_actor, Site.here(), replica=self._replica
        )
        blueprint, tokenizer = self._blueprint, self._blueprint.tokenizer()
        self._rounds = rounds.Router(
            self._target,
            [],
            tokenizer,
            blueprint.max_waiting_requests,
            grammars=blueprint.grammars(tokenizer),
        )
        self._linking = True
        await self._link_up()
        await self._report()
        loops = (
            self._rounds.run(),
            self._target.watch(self._rounds.wake),
            self._follow_roster(),
            self._keep_reporting(),
        )
        self._tasks = [asyncio.create_task(loop) for loop in loops]

    async def generate(self, generation: Generation) -> AsyncIterator[Output | RequestError]:
        """An empty output says that the request is admitted. An error is the last item."""
        try:
            await self._rounds.prepare(generation)
            request = self._rounds.submit(generation)
        except RequestError as error:
            yield error
            return
        try:
            yield Output()
            async for output in request.outputs():
                if output.ending:
                    await self._flush()
                yield output
        except RequestError as error:
            yield error
        finally:
            if self._rounds.requests.get(request.id) is request:
                self._rounds.cancel(request.id)

    async def ready(self) -> bool:
        return self._target.ready

    async def check_health(self) -> None:
        for task in self._tasks:
            if task.done():
                task.result()  # Serve replaces a router whose loop has failed

    async def _follow_roster(self) -> None:
        while True:
            try:
                self._roster = await self._draft.roster.remote(self._roster.version)
            except Exception as error:
                logger.warning("The Draft deployment did not answer: %s", error)
                await asyncio.sleep(1)
            else:
                await self._link_up()

    async def _link_up(self) -> None:
        if self._linking:
            self._rounds.relink(await self._links.update(self._roster, self._target.ranks, self._target.info))

    async def _flush(self) -> None:
        """So that whoever has a response finds it in the statistics."""
        self._report_wanted.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._reported.wait(), _FLUSH_SECONDS)

    async def _keep_reporting(self) -> None:
        shown = None
        while True:
            for _ in range(2):  # counts can wait for a second turn, but the gauges cannot
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._report_wanted.wait(), _REPORT_SECONDS)
                if self._report_wanted.is_set() or self._rounds.occupancy != shown:
                    break
            shown = self._rounds.occupancy
            self._report_wanted.clear()
            reported, self._reported = self._reported, asyncio.Event()
            await self._report()
            reported.set()

    async def _report(self) -> None:
        drafts = [worker.member for _, workers in self._roster.proposers for worker in workers]
        members, own_cost = [self._myself, *drafts, *self._target.ranks], self._rounds.recorder.own_cost
        with own_cost():
            report = self._snapshot()
        try:
            news = None if members == self._members_sent else members
            if not await self._metrics.call("report", report, news, while_sending=own_cost):
                await self._metrics.call("report", report, members, while_sending=own_cost)
            self._members_sent = members
        except Exception as error:
            logger.warning("The metrics actor did not take a report: %s", error)

    def _snapshot(self) -> Report:
        details = self._rounds.describe() | {"proposer_error": self._roster.error or self._links.error}
        details |= {"backend": "vllm" if self._blueprint.vllm else "native", "dtype": self._blueprint.dtype}
        counts = Counts.sum([self._rounds.recorder.counts])  # a copy, since rounds go on meanwhile
        occupancy, blocks = self._rounds.occupancy, self._target.info.total_blocks
        return Report(self._id, next(self._sequence), self._replica, counts, occupancy, blocks, details)
