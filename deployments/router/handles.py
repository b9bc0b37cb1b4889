"""Gives a router a handle on each active proposer, and its first rank a route to each that has a worker.

A proposer runs in a draft worker, in the target, or in the router itself.
"""

import asyncio
from dataclasses import dataclass

import ray

from deployments import placement
from deployments.endpoints import ProposerEndpoints, WorkerEndpoint
from deployments.placement import ActorInfo
from engine.controller.proposer_handle import HandleOptions, ProposerHandle
from engine.errors import ConfigError
from engine.logs import logger
from engine.messages import ProposerInfo, TargetInfo
from engine.rounds.target_drafts import TargetDrafts
from engine.wire.protocol import Route
from engine.wire.remote_target import RemoteTarget
from proposers.options import LookupOptions, ProposerOptions, WorkerOptions
from proposers.registry import share_ranges
from proposers.vllm_speculators import SpeculatorOptions


@dataclass(frozen=True, slots=True)
class _Connection:
    options: ProposerOptions
    route: Route | None  # None for a proposer in the router, or one whose workers are all down
    handle: ProposerHandle


class ProposerHandles:
    """Builds a router's `ProposerHandle`s, and updates them when the proposers or the target change."""

    def __init__(self, target: RemoteTarget) -> None:
        self.error: str | None = None  # why a colocated proposer did not load
        self._target = target
        self._known: dict[str, _Connection] = {}
        self._is_hosting = False  # whether the first rank may hold colocated proposers
        self._lock = asyncio.Lock()

    async def update(self, endpoints: ProposerEndpoints, ranks: list[ActorInfo]) -> list[ProposerHandle]:
        """Returns the new handles. An unchanged proposer keeps its handle and its acceptance estimates."""
        async with self._lock:
            try:
                hosted = await self._host(endpoints, ranks[0])
            except ray.exceptions.RayActorError:
                hosted = {}  # They will be loaded into the replacement target.
            except (ConfigError, ray.exceptions.RayError) as error:
                self.error, self._is_hosting = str(error), True
                logger.error("The proposers were not changed: %s", error)
                return [each.handle for each in self._known.values()]
            target = self._target.info
            known, shares = {}, share_ranges([options for options, _ in endpoints.proposers])
            for (options, workers), share in zip(endpoints.proposers, shares, strict=True):
                worker = (
                    workers[(ranks[0].replica or 0) % len(workers)]
                    if workers
                    else hosted.get(options.workers_key)
                )
                ahead, depth = _works_ahead(options, worker, ranks), options.num_speculative_tokens
                settings = HandleOptions(
                    options.label, options.method, depth, share, ahead, not target.shared_noise
                )
                known[options.label] = self._connect(options, settings, worker, ranks[0], target)
            self._target.set_routes({name: each.route for name, each in known.items() if each.route})
            self.error, self._known = None, known
            return [each.handle for each in known.values()]

    async def _host(self, endpoints: ProposerEndpoints, rank: ActorInfo) -> dict[str, WorkerEndpoint]:
        was_hosting, self._is_hosting = self._is_hosting, bool(endpoints.colocated)
        if not (was_hosting or self._is_hosting):
            return {}
        infos = await placement.unwrap_config_error(rank.handle.host_drafts.remote(endpoints.colocated))
        return {key: WorkerEndpoint(rank, info) for key, info in infos.items()}

    def _connect(
        self,
        options: ProposerOptions,
        settings: HandleOptions,
        worker: WorkerEndpoint | None,
        rank: ActorInfo,
        target: TargetInfo,
    ) -> _Connection:
        route = None
        if worker:
            address = None if worker.member == rank else worker.member.address
            route = Route(options.workers_key, address, worker.info)
        known, info = self._known.get(options.label), worker.info if worker else ProposerInfo()
        if known and known.options.workers_key == options.workers_key:
            if known.route != route:
                known.handle.connect(info)
            known.handle.options = settings
            return _Connection(options, route, known.handle)
        if isinstance(options, LookupOptions):
            return _Connection(options, None, ProposerHandle(settings, options.build()))
        if isinstance(options, SpeculatorOptions):
            return _Connection(options, None, ProposerHandle(settings, TargetDrafts(target)))
        return _Connection(options, route, ProposerHandle(settings, info))


def _works_ahead(options: ProposerOptions, worker: WorkerEndpoint | None, ranks: list[ActorInfo]) -> bool:
    if not isinstance(options, WorkerOptions) or worker is None or worker.info.reads_states:
        return False
    if options.draft_ahead == "auto":  # On shared hardware, drafting ahead only slows the target.
        return not any(worker.member.placement.contends_with(rank.placement) for rank in ranks)
    return options.draft_ahead
