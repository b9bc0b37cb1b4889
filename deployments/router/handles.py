"""Connects a router to each active proposer: in a draft worker, in the target, or in the router itself."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import ray

from deployments import placement
from deployments.endpoints import ProposerEndpoints, WorkerEndpoint
from deployments.placement import ActorInfo
from engine.contracts import ProposerChannel
from engine.controller.proposer_handle import HandleOptions, LocalChannel, ProposerHandle
from engine.errors import ConfigError, DraftLostError
from engine.logs import logger
from engine.messages import Ask, Proposal, ProposerInfo, TargetInfo
from engine.rounds.target_drafts import TargetDrafts
from engine.tree import Tree
from engine.wire.protocol import Attach
from engine.wire.remote_proposer import RemoteProposer
from engine.wire.sockets import Address
from proposers.options import LookupOptions, ProposerOptions, WorkerOptions
from proposers.registry import share_ranges
from proposers.vllm_speculators import SpeculatorOptions

Route = tuple[Address, Attach] | None  # how to reach the proposer's worker, if it has one


class NoWorker:
    """The channel of a proposer whose workers are all down."""

    info, available = ProposerInfo(), False

    async def propose(self, asks: Sequence[Ask], deadline: float) -> Proposal:
        raise DraftLostError

    def expect(self, asks: Sequence[Ask], trees: Mapping[str, Tree]) -> None:
        pass

    def release(self, ids: Sequence[str]) -> None:
        pass


@dataclass(frozen=True, slots=True)
class _Connection:
    options: ProposerOptions
    route: Route
    handle: ProposerHandle


class ProposerHandles:
    """Builds a router's `ProposerHandle`s, and updates them when the proposers or the target change."""

    def __init__(self, node: str) -> None:
        self.error: str | None = None  # why a colocated head did not load
        self._node = node
        self._known: dict[str, _Connection] = {}
        self._lock = asyncio.Lock()

    async def update(
        self, endpoints: ProposerEndpoints, ranks: list[ActorInfo], target: TargetInfo
    ) -> list[ProposerHandle]:
        """Returns the new handles. An unchanged proposer keeps its handle and its acceptance estimates."""
        async with self._lock:
            try:
                hosted = await self._host(endpoints, ranks[0])
            except ray.exceptions.RayActorError:
                hosted = {}  # The heads will be loaded into the replacement target.
            except (ConfigError, ray.exceptions.RayError) as error:
                self.error = str(error)
                logger.error("The proposers were not changed: %s", error)
                return [each.handle for each in self._known.values()]
            before = {each.handle.channel for each in self._known.values()}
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
            for channel in before - {each.handle.channel for each in known.values()}:
                if isinstance(channel, RemoteProposer):
                    channel.close()
            self.error, self._known = None, known
            return [each.handle for each in known.values()]

    async def _host(self, endpoints: ProposerEndpoints, rank: ActorInfo) -> dict[str, WorkerEndpoint]:
        held = any(isinstance(k.options, WorkerOptions) and k.options.colocated for k in self._known.values())
        if not (held or endpoints.colocated):
            return {}
        infos = await placement.unwrap_config_error(rank.handle.host_heads.remote(endpoints.colocated))
        return {key: WorkerEndpoint(rank, info) for key, info in infos.items()}

    def _connect(
        self,
        options: ProposerOptions,
        settings: HandleOptions,
        worker: WorkerEndpoint | None,
        rank: ActorInfo,
        target: TargetInfo,
    ) -> _Connection:
        route: Route = None
        if worker and worker.member.address:
            apart = worker.info.reads_states and worker.member != rank
            route = worker.member.address, Attach(options.workers_key, rank.address if apart else None)

        def channel() -> ProposerChannel:
            if isinstance(options, LookupOptions):
                return LocalChannel(options.build())
            if isinstance(options, SpeculatorOptions):
                return LocalChannel(TargetDrafts(target))
            if worker and route:
                return RemoteProposer(route[0], self._node, worker.info, route[1])
            return NoWorker()

        known = self._known.get(options.label)
        if known is None or known.options.workers_key != options.workers_key:
            return _Connection(options, route, ProposerHandle(settings, channel()))
        if known.route != route:
            known.handle.connect(channel())
        known.handle.options = settings
        return _Connection(options, route, known.handle)


def _works_ahead(options: ProposerOptions, worker: WorkerEndpoint | None, ranks: list[ActorInfo]) -> bool:
    if not isinstance(options, WorkerOptions) or worker is None or worker.info.reads_states:
        return False
    if options.draft_ahead == "auto":  # On shared hardware, drafting ahead only slows the target.
        return not any(worker.member.placement.contends_with(rank.placement) for rank in ranks)
    return options.draft_ahead
