"""Keeps a router's ranks up to date with the staged weights, the adapters and the sleep level."""

import asyncio
from collections.abc import Collection, Sequence

import ray

from deployments.placement import ActorInfo, unwrap_config_error
from deployments.target.staging import Staged
from engine.errors import ConfigError, TargetLostError
from engine.logs import logger


class RankUpdates:
    """Remembers what the ranks should have, so that their successors get it before they serve."""

    def __init__(self, is_native: bool) -> None:
        self._is_native, self._ranks = is_native, list[ActorInfo]()
        self._staged, self._sleep_level = Staged(), 0
        self._is_known = False  # A new router may get ranks that are ahead of it.

    async def connect(self, ranks: Sequence[ActorInfo]) -> None:
        self._ranks = list(ranks)
        if self._is_known and (failure := await self._send()):
            raise TargetLostError(str(failure))

    async def apply(self, staged: Staged, sleep_level: int) -> None:
        """Adapters that are no longer staged stay until `keep_adapters`, since requests may have them."""
        was_asleep, self._is_known, self._sleep_level = self._sleep_level > 0, True, sleep_level
        self._staged = Staged(staged.weights, {**self._staged.adapters, **staged.adapters})
        if (failure := await self._send()) is None:
            return
        if isinstance(failure, ConfigError) and was_asleep and not sleep_level:
            raise failure
        if not isinstance(failure, ray.exceptions.RayActorError):
            logger.warning("The ranks could not be changed, and are replaced: %s", failure)
        for rank in self._ranks:  # Their successors start with what is staged.
            ray.kill(rank.handle)

    async def keep_adapters(self, ids: Collection[str]) -> None:
        if self._staged.adapters.keys() - ids:
            kept = {key: adapter for key, adapter in self._staged.adapters.items() if key in ids}
            self._staged = Staged(self._staged.weights, kept)
            await self._send()

    async def _send(self) -> BaseException | None:
        """Returns the first failure."""
        ranks = self._ranks if self._is_native else []
        calls = [rank.handle.admin.remote("apply", self._staged, self._sleep_level) for rank in ranks]
        outcomes = await asyncio.gather(*map(unwrap_config_error, calls), return_exceptions=True)
        return next((each for each in outcomes if isinstance(each, BaseException)), None)
