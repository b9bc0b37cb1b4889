"""The Draft deployment: keeps the pool of draft workers alive, and swaps it while serving."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import ray

from deployments import internals, placement
from deployments.blueprint import Blueprint
from deployments.draft_worker import DraftWorker, Worker
from deployments.placement import Member
from engine.errors import ConfigError
from engine.logs import logger
from engine.model.spec import ModelSpec
from proposers.options import ProposerOptions, WorkerOptions
from proposers.registry import parse_live_config

_POLL_SECONDS = 20.0
_STALL_SECONDS = 60.0
_HANDOVER_SECONDS = 3.0  # for the routers to turn to new workers before the old ones go


@dataclass(frozen=True, slots=True)
class Roster:
    """The proposers in force, each with its live workers."""

    version: str
    proposers: tuple[tuple[ProposerOptions, tuple[Worker, ...]], ...]
    error: str | None  # why the latest change was not made


class Draft:
    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        self._options: list[ProposerOptions] | None = None
        self._pools: dict[str, _Pool] = {}
        self._error: str | None = None
        self._version = ""
        self._changed = asyncio.Event()
        self._applying: asyncio.Task[None] | None = None

    async def reconfigure(self, config: dict[str, Any]) -> None:
        if self._options is None:
            await self._apply(config)  # at start, an error fails the deployment
        else:
            # Serve holds back this replica's calls meanwhile, and the routers depend on them.
            if self._applying:
                self._applying.cancel()
            self._applying = asyncio.create_task(self._try_to_apply(config))

    async def roster(self, known: str) -> Roster:
        """Waits a while for a roster other than the one that the caller knows."""
        if known == self._version:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _POLL_SECONDS)
        proposers = tuple(
            (o, tuple(self._pools[o.workers_key].workers) if isinstance(o, WorkerOptions) else ())
            for o in self._options or ()
        )
        return Roster(self._version, proposers, self._error)

    async def _try_to_apply(self, config: dict[str, Any]) -> None:
        try:
            await self._apply(config)
        except Exception as error:
            self._error = str(error)
            logger.error("The proposers were not changed: %s", error)
            self._announce()

    async def _apply(self, config: dict[str, Any]) -> None:
        options = parse_live_config(config)
        wanted = {o.workers_key: o for o in options if isinstance(o, WorkerOptions)}
        new = {
            key: _Pool(o, self._blueprint, self._announce)
            for key, o in wanted.items()
            if key not in self._pools
        }
        blueprint = self._blueprint
        target = ("the target", blueprint.num_replicas * blueprint.tensor_parallel_size, blueprint.hardware)
        placement.check_fit([target, *((o.label, o.num_workers, o) for o in wanted.values())])
        try:
            for pool in new.values():
                await pool.describe()
            if not self._room_beside(target, list(new.values())):
                self._install(
                    [
                        o
                        for o in self._options or ()
                        if not isinstance(o, WorkerOptions) or o.workers_key in wanted
                    ],
                    {},
                )
            await asyncio.gather(*(pool.start() for pool in new.values()))
        except BaseException:
            for pool in new.values():
                pool.stop()
            raise
        self._error = None
        self._install(options, new)

    def _room_beside(self, target: tuple[str, int, Any], new: list["_Pool"]) -> bool:
        """Whether new workers can start while the old ones still serve."""
        pools = [*self._pools.values(), *new]
        try:
            placement.check_fit(
                [target, *((str(i), p.options.num_workers, p.options) for i, p in enumerate(pools))]
            )
        except ConfigError:
            return False
        return True

    def _install(self, options: list[ProposerOptions], new: dict[str, "_Pool"]) -> None:
        keys = {o.workers_key for o in options if isinstance(o, WorkerOptions)}
        for key in self._pools.keys() - keys:
            asyncio.get_running_loop().call_later(_HANDOVER_SECONDS, self._pools.pop(key).stop)
        self._options, self._pools = options, self._pools | new
        self._announce()

    def _announce(self) -> None:
        self._version = uuid.uuid4().hex
        self._changed.set()
        self._changed = asyncio.Event()


@ray.remote(num_cpus=0, max_calls=1)
def _describe(options: WorkerOptions, target: ModelSpec) -> ModelSpec:
    """In a process of its own, which takes transformers' memory with it when it ends."""
    from engine.model.describe import load_tokenizer

    return options.describe(target, load_tokenizer(target.name))


class _Pool:
    """The workers of one proposer."""

    def __init__(self, options: WorkerOptions, blueprint: Blueprint, on_change: Callable[[], None]) -> None:
        self.options, self._blueprint, self._on_change = options, blueprint, on_change
        self._slots: dict[int, Worker] = {}
        self._actors: dict[int, Any] = {}
        self._watchers: list[asyncio.Task[None]] = []

    @property
    def workers(self) -> list[Worker]:
        return [self._slots[slot] for slot in sorted(self._slots)]

    async def describe(self) -> None:
        known = self._blueprint.draft_specs.get(self.options.workers_key)
        self._spec = known or await placement.explained(_describe.remote(self.options, self._blueprint.spec))

    async def start(self) -> None:
        slots = range(self.options.num_workers)
        await asyncio.gather(*(placement.explained(self._launch(slot)) for slot in slots))
        self._watchers = [asyncio.create_task(self._watch(slot)) for slot in slots]

    def stop(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        for actor in self._actors.values():
            ray.kill(actor)

    async def _launch(self, slot: int) -> None:
        options, blueprint = self.options, self._blueprint
        resources = placement.actor_options(placement.bundle(options))
        self._actors[slot] = ray.remote(DraftWorker).options(**resources).remote()
        actor = self._actors[slot]
        site = await actor.locate.remote(options.cpu_cores)
        threads = options.num_threads or max(
            1, site.core_count // max(options.num_workers, blueprint.num_replicas)
        )
        target = blueprint.runtime
        shared_cache = target.kv_cache_tokens and target.kv_cache_tokens * -(
            -blueprint.num_replicas // options.num_workers
        )
        runtime = replace(
            target,
            dtype=options.dtype or target.dtype,
            # Who asks for float32 wants exact arithmetic, and gets it in the draft as well.
            int8=options.quantization == "int8"
            or (options.quantization == "auto" and (options.dtype or target.dtype) != "float32"),
            kv_cache_tokens=options.kv_cache_tokens or shared_cache,
            gpu_memory_share=0.9 * options.gpu_fraction,
        )
        info = await actor.load.remote(options, self._spec, runtime, threads)
        self._slots[slot] = Worker(Member("draft", actor, site, options.model, slot), info)

    async def _watch(self, slot: int) -> None:
        pause = 1.0
        while True:
            await asyncio.sleep(pause)
            if slot in self._slots and await internals.ping(self._actors[slot], _STALL_SECONDS):
                continue
            ray.kill(self._actors[slot])
            self._slots.pop(slot, None)
            self._on_change()
            try:
                await self._launch(slot)
                pause = 1.0
                self._on_change()
            except Exception as error:
                pause = min(2 * pause, 60)
                logger.warning("A draft worker did not restart; trying again in %.0f s: %s", pause, error)
