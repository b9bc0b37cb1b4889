"""The Draft deployment. A change of its proposers is made whole, or the last that worked are put back."""

import asyncio
import json
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any

import ray

from deployments import internals, stalls
from deployments.blueprint import Blueprint
from deployments.lineup import Lineup, training_key
from deployments.metrics_client import MetricsClient
from deployments.polling import Version
from deployments.roster import Roster, Trainer
from deployments.sharing import fit_drafts
from deployments.training import Training, keep_reporting
from engine.errors import ConfigError
from engine.logs import logger
from proposers.registry import parse_live_config

_RETRY_SECONDS = 10.0

Config = dict[str, Any]


@dataclass(frozen=True, slots=True)
class _Setup:
    config: Config
    # The learned versions that serve, by training. None leaves every model as it came.
    versions: dict[str, str | None] | None = field(default_factory=dict)


class DraftSupervisor:
    """Keeps the proposers running, and changes them for Serve, for `outrider update` and for trainers."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint, self._metrics = blueprint, MetricsClient(blueprint)
        self._version, self._change = Version(), 0
        self._lineup = Lineup(blueprint, self._promote, self._version.advance)
        self._error: str | None = None  # why the config was refused
        self._applying: asyncio.Task[str | None] | None = None
        self._tasks: list[asyncio.Task[None]] = []
        # Serve gives a successor its own latest config, even if that was refused or an update replaced it.
        # So the store has the config that last worked, and Serve's config at the time of the last update.
        self._store = internals.Store(f"{blueprint.instance}/proposers")
        self._working = _Setup(json.loads(self._store["working"])) if "working" in self._store else None
        self._previous: _Setup | None = None

    async def reconfigure(self, config: Config) -> None:
        self._error, self._serves_config = None, config
        if self._working is None:
            await self._apply(_Setup(config))  # at the first start, an error fails the deployment
        else:
            if json.loads(self._store.get("overridden", b"null")) == config:
                config = self._working.config
            else:
                self._store.pop("overridden", None)
            # Serve holds back this replica's calls until this returns, and the routers depend on them.
            self._begin(self._try(_Setup(config)))
            while self._lineup.options is None and self._error is None:  # it has only just been restarted
                await self._version.other_than(self._version.name)
        if not self._tasks:
            loops = (
                self._metrics.keep_beating(),
                keep_reporting(lambda: [*self._lineup.trainings.values()], self._metrics),
            )
            self._tasks = [asyncio.create_task(loop) for loop in loops]

    async def update(self, config: Config) -> str | None:
        """Returns once every router has the new proposers, or else why they do not serve."""

        async def change() -> str | None:
            if (cause := await self._try(_Setup(config))) is None:
                self._store["overridden"] = json.dumps(self._serves_config).encode()
            return cause

        self._error = None
        await asyncio.wait([applying := self._begin(change())])  # It goes on if the caller leaves.
        return "Another change came meanwhile." if applying.cancelled() else applying.result()

    async def refuse(self, change: int, cause: str) -> None:
        """A router's target could not load a colocated head of that change."""
        if change != self._change or self._busy:
            return
        learned = [self._lineup.fall_back(options, cause) for options, _ in self._lineup.colocated]
        if self._working and self._previous and not any(learned):
            failed, self._working, self._previous = self._working, self._previous, None
            self._begin(self._restore(failed, cause))

    async def roster(self, known: str) -> Roster:
        await self._version.other_than(known)
        return self._roster()

    def _roster(self) -> Roster:
        lineup = self._lineup
        trainers = tuple(
            Trainer(each.options.label, each.member, bool(each.spec.taps))
            for each in lineup.trainings.values()
            if each.member
        )
        return Roster(
            self._version.name, lineup.proposers, lineup.colocated, trainers, self._change, self._error
        )

    @property
    def _busy(self) -> bool:
        return self._applying is not None and not self._applying.done()

    async def _promote(self, training: Training, version: str | None) -> str | None:
        """A change of the config goes first, and the trainer then asks again."""
        if self._busy or self._working is None:
            return None
        versions = (self._working.versions or {}) | {training_key(training.options): version}
        await asyncio.wait([applying := self._begin(self._try(_Setup(self._working.config, versions)))])
        return None if applying.cancelled() else applying.result()

    def _begin(self, work: Coroutine[Any, Any, str | None]) -> "asyncio.Task[str | None]":
        if self._applying:
            self._applying.cancel()
        self._applying = asyncio.create_task(work)
        return self._applying

    async def _try(self, setup: _Setup) -> str | None:
        """Returns why it was undone, if it was."""
        working = self._working
        try:
            await self._apply(setup)
        except Exception as error:
            cause = str(error) or type(error).__name__
            await self._restore(setup, cause)
            return cause
        self._previous = working if working and working.config != setup.config else None
        return None

    async def _restore(self, failed: _Setup, cause: str) -> None:
        """Returns after one try, and leaves any further ones to a task."""
        assert self._working
        if failed.config != self._working.config or self._lineup.options is None:
            self._error = cause
        logger.error("The proposers were not changed: %s", cause)
        self._version.advance()
        if not await self._put_back(self._working):
            self._applying = asyncio.create_task(self._keep_putting_back(self._working))

    async def _keep_putting_back(self, setup: _Setup) -> None:
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            if await self._put_back(setup):
                return

    async def _put_back(self, setup: _Setup) -> bool:
        """If the learned versions have been lost meanwhile, the models serve as they came."""
        learns = any(each.serving for each in self._lineup.trainings.values()) or self._lineup.options is None
        for attempt in (setup, _Setup(setup.config, None))[: 1 + learns]:
            try:
                await self._apply(attempt)
                return True
            except Exception as error:
                logger.warning("The earlier proposers did not start, and will be tried again: %s", error)
        return False

    async def _apply(self, setup: _Setup) -> None:
        # Reading it may ask the hub what a model is.
        options = fit_drafts(await asyncio.to_thread(parse_live_config, setup.config), self._blueprint)
        resumed = self._working is not None and self._working.config == setup.config
        await self._lineup.change(options, setup.versions, resumed)
        self._change += 1
        if self._working:
            await self._relink_routers()
        versions = {key: each.serving for key, each in self._lineup.trainings.items()}
        self._working = _Setup(setup.config, versions)
        self._store["working"] = json.dumps(setup.config).encode()

    async def _relink_routers(self) -> None:
        """Raises ConfigError if a router's target cannot load a colocated head.

        A router that cannot be reached now finds the roster by itself, and calls `refuse` if need be.
        """
        try:
            routers = await self._metrics.call("routers")
        except (ray.exceptions.RayError, stalls.StalledError, ValueError):
            return
        calls = [router.relink.remote(self._roster()) for router in routers]
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(outcome, str):
                raise ConfigError(outcome)
