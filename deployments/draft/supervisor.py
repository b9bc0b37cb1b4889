"""The Draft deployment. A change of proposers applies in full, or the last working set is restored."""

import asyncio
import json
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any

import ray

from deployments import internals
from deployments.draft.proposer_set import ProposerSet, trainer_key
from deployments.draft.trainer_supervisor import TrainerSupervisor, keep_reporting
from deployments.endpoints import ProposerEndpoints, TrainerEndpoint
from deployments.gpu_sharing import fit_drafts
from deployments.metrics.client import MetricsClient
from deployments.resolved import ResolvedConfig
from deployments.supervision import stalls
from deployments.supervision.long_poll import PolledVersion
from engine.errors import ConfigError
from engine.logs import logger
from proposers.registry import parse_live_config

_RETRY_SECONDS = 10.0

Config = dict[str, Any]


@dataclass(frozen=True, slots=True)
class _Setup:
    config: Config
    # The learned version that serves, by trainer key. None serves every model's original weights.
    versions: dict[str, str | None] | None = field(default_factory=dict)


class DraftSupervisor:
    """Keeps the proposers running, and changes them on a Serve config, `outrider update` or a promotion."""

    def __init__(self, resolved: ResolvedConfig) -> None:
        self._resolved, self._metrics = resolved, MetricsClient(resolved)
        self._version, self._change = PolledVersion(), 0
        self._active = ProposerSet(resolved, self._promote, self._version.advance)
        self._error: str | None = None  # why the config was refused
        self._applying: asyncio.Task[str | None] | None = None
        self._tasks: list[asyncio.Task[None]] = []
        # Serve gives a restarted replica its latest config, even if that was refused or updated since.
        # So the store has the config that last worked, and Serve's config at the time of the last update.
        self._store = internals.ClusterStore(f"{resolved.instance}/proposers")
        self._working = _Setup(json.loads(self._store["working"])) if "working" in self._store else None
        self._previous: _Setup | None = None

    async def reconfigure(self, config: Config) -> None:
        self._error, self._serve_config = None, config
        if self._working is None:
            await self._apply(_Setup(config))  # At the first start, an error fails the deployment.
        else:
            if json.loads(self._store.get("overridden", b"null")) == config:
                config = self._working.config
            else:
                self._store.pop("overridden", None)
            # Serve holds back this replica's calls until this returns, and the routers depend on them.
            self._begin(self._try(_Setup(config)))
            while self._active.options is None and self._error is None:  # The replica has just restarted.
                await self._version.wait_for_change(self._version.name)
        if not self._tasks:
            loops = (
                self._metrics.keep_beating(),
                keep_reporting(lambda: [*self._active.trainers.values()], self._metrics),
            )
            self._tasks = [asyncio.create_task(loop) for loop in loops]

    async def update(self, config: Config) -> str | None:
        """Returns None once every router has the new proposers, or the reason why they were rejected."""

        async def change() -> str | None:
            if (cause := await self._try(_Setup(config))) is None:
                self._store["overridden"] = json.dumps(self._serve_config).encode()
            return cause

        self._error = None
        await asyncio.wait([applying := self._begin(change())])  # It outlives a cancelled call.
        return "Another change came meanwhile." if applying.cancelled() else applying.result()

    async def refuse(self, change: int, cause: str) -> None:
        """Rolls back `change`, because a router's target could not load one of its colocated drafts."""
        if change != self._change or self._busy:
            return
        learned = [self._active.fall_back(options, cause) for options, _ in self._active.colocated]
        if self._working and self._previous and not any(learned):
            failed, self._working, self._previous = self._working, self._previous, None
            self._begin(self._restore(failed, cause))

    async def endpoints(self, known: str) -> ProposerEndpoints:
        await self._version.wait_for_change(known)
        return self._endpoints()

    def _endpoints(self) -> ProposerEndpoints:
        active = self._active
        trainers = tuple(
            TrainerEndpoint(each.options.label, each.member, bool(each.spec.aux_layers))
            for each in active.trainers.values()
            if each.member
        )
        return ProposerEndpoints(
            self._version.name, active.proposers, active.colocated, trainers, self._change, self._error
        )

    @property
    def _busy(self) -> bool:
        return self._applying is not None and not self._applying.done()

    async def _promote(self, trainer: TrainerSupervisor, version: str | None) -> str | None:
        """Serves a trainer's new version. During a config change it does nothing, and the trainer retries."""
        if self._busy or self._working is None:
            return None
        versions = (self._working.versions or {}) | {trainer_key(trainer.options): version}
        await asyncio.wait([applying := self._begin(self._try(_Setup(self._working.config, versions)))])
        return None if applying.cancelled() else applying.result()

    def _begin(self, work: Coroutine[Any, Any, str | None]) -> "asyncio.Task[str | None]":
        if self._applying:
            self._applying.cancel()
        self._applying = asyncio.create_task(work)
        return self._applying

    async def _try(self, setup: _Setup) -> str | None:
        """Applies `setup`. On failure, restores the last working setup and returns the cause."""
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
        """Tries once to restore the last working setup, and leaves any retries to a background task."""
        assert self._working
        if failed.config != self._working.config or self._active.options is None:
            self._error = cause
        logger.error("The proposers were not changed: %s", cause)
        self._version.advance()
        if not await self._reapply(self._working):
            self._applying = asyncio.create_task(self._keep_reapplying(self._working))

    async def _keep_reapplying(self, setup: _Setup) -> None:
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            if await self._reapply(setup):
                return

    async def _reapply(self, setup: _Setup) -> bool:
        """Applies `setup`, with the models' original weights if its learned versions no longer load."""
        learns = any(each.serving for each in self._active.trainers.values()) or self._active.options is None
        for attempt in (setup, _Setup(setup.config, None))[: 1 + learns]:
            try:
                await self._apply(attempt)
                return True
            except Exception as error:
                logger.warning("The earlier proposers did not start, and will be tried again: %s", error)
        return False

    async def _apply(self, setup: _Setup) -> None:
        # Parsing may block, since it can fetch a model's config from the hub.
        options = fit_drafts(await asyncio.to_thread(parse_live_config, setup.config), self._resolved)
        resumed = self._working is not None and self._working.config == setup.config
        await self._active.change(options, setup.versions, resumed)
        self._change += 1
        if self._working:
            await self._update_routers()
        versions = {key: each.serving for key, each in self._active.trainers.items()}
        self._working = _Setup(setup.config, versions)
        self._store["working"] = json.dumps(setup.config).encode()

    async def _update_routers(self) -> None:
        """Sends the endpoints to every router. Raises ConfigError if a target cannot load a colocated draft.

        A router that cannot be reached now gets the endpoints by polling, and calls `refuse` on failure.
        """
        try:
            routers = await self._metrics.call("routers")
        except (ray.exceptions.RayError, stalls.StalledError, ValueError):
            return
        calls = [router.set_handles.remote(self._endpoints()) for router in routers]
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(outcome, str):
                raise ConfigError(outcome)
