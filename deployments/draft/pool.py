"""Checks a proposer's model against the target, and runs the proposer's draft workers."""

import asyncio
from collections.abc import Callable
from typing import Any

import ray

from deployments import internals, placement
from deployments.draft.worker import DraftWorker
from deployments.endpoints import WorkerEndpoint
from deployments.placement import ActorInfo
from deployments.resolved import ResolvedConfig
from deployments.supervision import stalls
from engine.errors import ConfigError
from engine.logs import logger
from engine.model.spec import DraftSpec, ModelSpec
from proposers.options import WorkerOptions


@ray.remote(num_cpus=0, max_calls=1, resources=internals.ON_HEAD_NODE)
def _describe(options: WorkerOptions, target: ModelSpec, trust_remote_code: bool) -> DraftSpec:
    """Runs in a process of its own, so that the memory that transformers takes is freed afterwards."""
    from engine.loader.tokenizer import load_tokenizer

    return options.describe(target, load_tokenizer(target.name, trust_remote_code, target.tokenizer))


async def describe(options: WorkerOptions, resolved: ResolvedConfig) -> DraftSpec:
    spec = next((own for known, own in resolved.drafts if known.workers_key == options.workers_key), None)
    trusted = bool(resolved.vllm and resolved.vllm.arguments["trust_remote_code"])
    spec = spec or await placement.unwrap_config_error(_describe.remote(options, resolved.spec, trusted))
    if not set(spec.aux_layers) <= set(resolved.runtime.aux_layers):
        raise ConfigError(
            f"{options.label} reads hidden states that the running target does not keep. "
            "Put it in args, which restarts the target."
        )
    return spec


class DraftPool:
    """The draft workers of one proposer. They start together, and each is replaced when it fails."""

    def __init__(
        self,
        options: WorkerOptions,
        spec: DraftSpec,
        resolved: ResolvedConfig,
        on_change: Callable[[], None],
        on_unloadable: Callable[[WorkerOptions, str], object],
    ) -> None:
        """`on_unloadable` is called with the cause whenever a replacement worker cannot load its model."""
        self._on_unloadable = on_unloadable
        self.options, self.spec, self._resolved, self._on_change = options, spec, resolved, on_change
        self._slots: dict[int, WorkerEndpoint] = {}
        self._actors: dict[int, Any] = {}
        self._watchers: list[asyncio.Task[None]] = []

    @property
    def workers(self) -> list[WorkerEndpoint]:
        return [self._slots[slot] for slot in sorted(self._slots)]

    async def start(self, timeout: float | None) -> None:
        """`timeout` is how long the workers may wait for room in the cluster."""
        slots = range(self.options.actors)
        await asyncio.gather(*(placement.unwrap_config_error(self._launch(slot, timeout)) for slot in slots))
        self._watchers = [asyncio.create_task(self._watch(slot)) for slot in slots]

    def stop(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        for actor in self._actors.values():
            ray.kill(actor)

    async def _launch(self, slot: int, timeout: float | None = None) -> None:
        options, resolved = self.options, self._resolved
        resources = placement.actor_options(placement.bundle(options))
        self._actors[slot] = ray.remote(DraftWorker).options(**resources).remote()
        actor = self._actors[slot]
        try:
            place = await asyncio.wait_for(actor.locate.remote(options.cpu_cores), timeout)
        except TimeoutError:
            raise ConfigError(f"The cluster had no room for {options.label} in {timeout:.0f} s.") from None
        threads = place.num_threads(options, max(options.num_workers, resolved.num_replicas))
        runtime = options.runtime(resolved.runtime, -(-resolved.num_replicas // options.num_workers))
        loading = actor.load.remote((options, self.spec), runtime, threads, resolved)
        address, info = await stalls.await_long_call([actor], loading, stalls.LOADING_SECONDS)
        member = ActorInfo("draft", actor, place, self.spec.model.name, slot, address=address)
        self._slots[slot] = WorkerEndpoint(member, info)

    async def _watch(self, slot: int) -> None:
        pause = 1.0
        while True:
            await asyncio.sleep(pause)
            if slot in self._slots and await stalls.is_responsive(
                self._actors[slot], stalls.DRAFT_STALL_SECONDS
            ):
                continue
            ray.kill(self._actors[slot])
            self._slots.pop(slot, None)
            self._on_change()
            try:
                await placement.unwrap_config_error(self._launch(slot))
                pause = 1.0
                self._on_change()
            except Exception as error:
                pause = min(2 * pause, 60)
                logger.warning("A draft worker did not restart; trying again in %.0f s: %s", pause, error)
                if isinstance(error, ConfigError):
                    self._on_unloadable(self.options, str(error))
