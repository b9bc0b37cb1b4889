"""The router's view of its target: a group of rank actors that may die or stall."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import ray
from ray.serve.handle import DeploymentHandle

from deployments import internals
from deployments.placement import Member
from engine.errors import TargetLostError
from engine.logs import logger
from engine.messages import Step, StepResult, TargetInfo

_PING_SECONDS = 2.0
_STALL_SECONDS = 8.0
_RESET_SECONDS = 300.0


class RankGroup:
    info: TargetInfo

    def __init__(self, supervisor: DeploymentHandle[Any], on_ranks: Callable[[], Awaitable[None]]) -> None:
        self._supervisor, self._on_ranks = supervisor, on_ranks
        self.ranks: list[Member] = []
        self.ready = False

    async def verify(self, step: Step) -> StepResult:
        # Pings find a stalled process much sooner. This is for a pass that hangs in a live one.
        rows = max(self.info.pass_seconds)
        deadline = 60 + 50 * self.info.pass_seconds[rows] * self.info.max_rows / rows
        try:
            async with asyncio.timeout(deadline):
                results = await asyncio.gather(*(rank.handle.verify.remote(step) for rank in self.ranks))
        except (ray.exceptions.RayError, TimeoutError) as error:
            self.ready = False
            raise TargetLostError(str(error).strip() or "a pass did not end") from None
        result: StepResult = results[0]
        return result

    async def recover(self) -> None:
        self.ready, pause = False, 1.0
        while not self.ready:
            try:
                self.ranks = await self._supervisor.acquire.remote(ray.get_runtime_context().current_actor)
                # Ranks hang here if their last router died between its calls to them.
                async with asyncio.timeout(_RESET_SECONDS):
                    self.info, *_ = await asyncio.gather(*(r.handle.reset.remote() for r in self.ranks))
                await self._on_ranks()
                self.ready = True
            except Exception as error:
                logger.warning("The target is not available; trying again in %.0f s: %s", pause, error)
                await asyncio.sleep(pause)
                pause = min(2 * pause, 30)

    async def watch(self, on_loss: Callable[[], None]) -> None:
        """Ends the whole group when one rank fails, since the others would wait for it."""
        while True:
            await asyncio.sleep(_PING_SECONDS)
            ranks = self.ranks
            answers = await asyncio.gather(*(internals.ping(rank.handle, _STALL_SECONDS) for rank in ranks))
            if not all(answers) and ranks is self.ranks:
                for rank in ranks:
                    ray.kill(rank.handle)
                on_loss()
