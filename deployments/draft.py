"""The Draft deployment: keeps the pool of draft workers alive, and swaps it while serving."""

import asyncio
from typing import Any

from deployments import placement
from deployments.blueprint import Blueprint
from deployments.draft_pool import DraftPool
from deployments.polling import Version
from deployments.roster import Roster
from deployments.sharing import fit_drafts
from engine.errors import ConfigError
from engine.logs import logger
from proposers.options import ProposerOptions, WorkerOptions
from proposers.registry import parse_live_config
from proposers.vllm_speculators import SpeculatorOptions

_HANDOVER_SECONDS = 3.0  # for the routers to turn to new workers before the old ones go


class DraftSupervisor:
    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        self._options: list[ProposerOptions] | None = None
        self._pools: dict[str, DraftPool] = {}
        self._error: str | None = None
        self._version = Version()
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
        await self._version.other_than(known)
        proposers = tuple(
            (o, tuple(self._pools[o.workers_key].workers) if isinstance(o, WorkerOptions) else ())
            for o in self._options or ()
        )
        colocated = tuple(
            (pool.options, pool.spec) for pool in self._pools.values() if pool.options.colocated
        )
        return Roster(self._version.name, proposers, colocated, self._error)

    async def _try_to_apply(self, config: dict[str, Any]) -> None:
        try:
            await self._apply(config)
        except Exception as error:
            self._error = str(error)
            logger.error("The proposers were not changed: %s", error)
            self._version.advance()

    async def _apply(self, config: dict[str, Any]) -> None:
        options = fit_drafts(parse_live_config(config), self._blueprint)
        self._check_speculator(options)
        wanted = {o.workers_key: o for o in options if isinstance(o, WorkerOptions)}
        new = {
            key: DraftPool(o, self._blueprint, self._version.advance)
            for key, o in wanted.items()
            if key not in self._pools
        }
        blueprint = self._blueprint
        target = ("the target", blueprint.num_replicas * blueprint.tensor_parallel_size, blueprint.hardware)
        if self._options is not None or not blueprint.wait_for_nodes:
            placement.check_fit([target, *((o.label, o.actors, o) for o in wanted.values())])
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

    def _check_speculator(self, proposers: list[ProposerOptions]) -> None:
        loaded = self._blueprint.vllm and self._blueprint.vllm.speculator
        for options in proposers:
            if isinstance(options, SpeculatorOptions) and options.workers_key != loaded:
                raise ConfigError(
                    f"{options.label} runs inside vLLM, and the running target has not loaded it. "
                    "Put it in args with backend: vllm, which restarts the target."
                )

    def _room_beside(self, target: tuple[str, int, Any], new: list[DraftPool]) -> bool:
        """Whether new workers can start while the old ones still serve."""
        pools = [*self._pools.values(), *new]
        try:
            placement.check_fit(
                [target, *((str(i), p.options.actors, p.options) for i, p in enumerate(pools))]
            )
        except ConfigError:
            return False
        return True

    def _install(self, options: list[ProposerOptions], new: dict[str, DraftPool]) -> None:
        keys = {o.workers_key for o in options if isinstance(o, WorkerOptions)}
        for key in self._pools.keys() - keys:
            asyncio.get_running_loop().call_later(_HANDOVER_SECONDS, self._pools.pop(key).stop)
        self._options, self._pools = options, self._pools | new
        self._version.advance()
