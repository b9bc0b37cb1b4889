"""Supervises online training: the trainer actor of a proposer, and the learned versions that serve."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any

import ray

from deployments import placement
from deployments.draft.trainer_worker import TrainerWorker
from deployments.metrics.client import MetricsClient
from deployments.placement import ActorInfo
from deployments.resolved import ResolvedConfig
from deployments.supervision import stalls
from engine.errors import ConfigError
from engine.logs import logger
from engine.model.spec import DraftSpec
from engine.samples import LearningStatus
from proposers.options import LearningOptions
from proposers.training.online.learnable import check_learnable
from proposers.training.online.version_store import DamagedRecordError, VersionStore, version_number

_POLL_SECONDS = 2.0
_LONGEST_PAUSE = 60.0
_RELOAD_SECONDS = 600.0  # before a version that did not load is tried again

# Puts a trainer's learned version into service. Returns the error if that fails.
Promote = Callable[["TrainerSupervisor", str | None], Awaitable[str | None]]


@dataclass(frozen=True, slots=True)
class _Unloadable:
    version: str | None
    cause: str
    since: float = field(default_factory=time.monotonic)


class TrainerSupervisor:
    """Keeps one trainer alive and promotes the versions it picks. Serving goes on while it is down."""

    def __init__(
        self, options: LearningOptions, spec: DraftSpec, resolved: ResolvedConfig, resumed: bool
    ) -> None:
        """Reads the versions folder, which blocks. Raises ConfigError if it is not this proposer's folder.

        Nothing is raised if the folder is damaged or these options have served before (`resumed`). The model
        then serves its original weights, and `status` reports the fault.
        """
        assert options.learn
        check_learnable(spec)
        self.options, self.spec, self._resolved = options, spec, resolved
        self.serving: str | None = None
        try:
            versions = VersionStore(options.learn.folder, options, spec)
            self.serving, self._status = versions.best(), versions.learning_status()
        except ConfigError as error:
            if not (resumed or isinstance(error, DamagedRecordError)):
                raise
            self._status = LearningStatus(state="down", error=str(error))
        self._unloadable: _Unloadable | None = None
        self.member: ActorInfo | None = None
        self._actor: Any = None
        self._task: asyncio.Task[None] | None = None

    @property
    def status(self) -> LearningStatus:
        """The trainer's report, with the version that is actually serving."""
        error = self._status.error or (self._unloadable.cause if self._unloadable else None)
        return replace(self._status, version=version_number(self.serving), error=error)

    async def fall_back(self, cause: str, promote: Promote) -> None:
        """Replaces a serving version that no longer loads with an earlier version or the original weights."""
        assert self.options.learn
        failed, number = self.serving, version_number(self.serving)
        logger.warning("Learned version %d cannot be loaded, and gives way: %s", number, cause)
        self._unloadable = _Unloadable(failed, f"Version {number} could not be loaded: {cause}")
        folder, earlier = self.options.learn.folder, None
        with contextlib.suppress(ConfigError):
            earlier = await asyncio.to_thread(
                lambda: VersionStore(folder, self.options, self.spec).best(number)
            )
        if self.serving == failed:
            await promote(self, earlier)

    def start(self, promote: Promote, on_change: Callable[[], None]) -> None:
        self._task = asyncio.create_task(self._supervise(promote, on_change))

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
        if self._actor:
            ray.kill(self._actor)

    async def _supervise(self, promote: Promote, on_change: Callable[[], None]) -> None:
        pause = 1.0
        while True:
            try:
                await placement.unwrap_config_error(self._launch())
                pause = 1.0
                on_change()
                await self._follow(promote)
            except Exception as error:
                cause = str(error).strip().partition("\n")[0]
                logger.warning("The trainer is down, and starts again in %.0f s: %s", pause, cause)
                ray.kill(self._actor)
                self.member, self._status = None, replace(self._status, state="down", error=cause)
                on_change()
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _launch(self) -> None:
        assert self.options.learn
        resources = placement.actor_options(placement.bundle(self.options.learn))
        actor: Any = ray.remote(TrainerWorker).options(**resources).remote()
        self._actor = actor
        place = await actor.locate.remote(self.options.learn.cpu_cores)
        starting = actor.start.remote(self.options, self.spec, self._resolved)
        address = await stalls.await_long_call([actor], starting, stalls.LOADING_SECONDS)
        self.member = ActorInfo("trainer", actor, place, self.spec.model.name, address=address)

    async def _follow(self, promote: Promote) -> None:
        await stalls.await_call(self._actor.took_over.remote(self.serving))
        while True:
            wanted, self._status = await stalls.await_call(self._actor.learning_status.remote())
            failed = self._unloadable
            if failed and (failed.version != wanted or time.monotonic() > failed.since + _RELOAD_SECONDS):
                self._unloadable = None
            if wanted != self.serving and not self._unloadable:
                if cause := await promote(self, wanted):
                    self._unloadable = _Unloadable(wanted, cause)
                    await stalls.await_call(self._actor.refused.remote(wanted, cause))
                elif self.serving == wanted:
                    await stalls.await_call(self._actor.took_over.remote(wanted))
                    continue
            await asyncio.sleep(_POLL_SECONDS)


async def keep_reporting(trainers: Callable[[], list[TrainerSupervisor]], metrics: MetricsClient) -> None:
    reported = False
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        learning = {each.options.label: each.status for each in trainers()}
        if learning or reported:
            with contextlib.suppress(ray.exceptions.RayError, stalls.StalledError, ValueError):
                await metrics.call("report_learning", learning)
                reported = bool(learning)
