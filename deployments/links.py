"""Keeps a router's links in step with the roster of proposers, and with its own target."""

import asyncio

import ray

from deployments import placement
from deployments.draft import Roster
from deployments.draft_worker import Worker, WorkerChannel
from deployments.placement import Member
from engine.errors import ConfigError
from engine.logs import logger
from engine.messages import TargetInfo
from engine.rounds.link import Link, LinkOptions, LocalChannel
from proposers.options import LookupOptions, ProposerOptions, WorkerOptions
from proposers.registry import share_ranges


class Links:
    def __init__(self) -> None:
        self.error: str | None = None  # why a colocated head did not load
        self._known: dict[str, tuple[ProposerOptions, Link]] = {}
        self._lock = asyncio.Lock()

    async def update(self, roster: Roster, ranks: list[Member], target: TargetInfo) -> list[Link]:
        """Keeps the links, and all that they have learned, of proposers that have not changed."""
        async with self._lock:
            try:
                hosted = await self._host(roster, ranks[0])
            except ray.exceptions.RayActorError:
                hosted = {}  # the next target will be asked
            except (ConfigError, ray.exceptions.RayError) as error:
                self.error = str(error)
                logger.error("The proposers were not changed: %s", error)
                return [link for _, link in self._known.values()]
            links, shares = {}, share_ranges([options for options, _ in roster.proposers])
            for (options, workers), share in zip(roster.proposers, shares, strict=True):
                worker = (
                    workers[(ranks[0].replica or 0) % len(workers)]
                    if workers
                    else hosted.get(options.workers_key)
                )
                ahead, depth = _works_ahead(options, worker, ranks), options.num_speculative_tokens
                settings = LinkOptions(
                    options.label, options.method, depth, share, ahead, not target.shared_noise
                )
                links[options.label] = (options, self._link(options, settings, worker, ranks[0]))
            self.error, self._known = None, links
            return [link for _, link in links.values()]

    async def _host(self, roster: Roster, rank: Member) -> dict[str, Worker]:
        held = any(
            isinstance(options, WorkerOptions) and options.colocated for options, _ in self._known.values()
        )
        if not (held or roster.colocated):
            return {}
        infos = await placement.explained(rank.handle.host.remote(roster.colocated))
        return {key: Worker(rank, info, key) for key, info in infos.items()}

    def _link(
        self, options: ProposerOptions, settings: LinkOptions, worker: Worker | None, rank: Member
    ) -> Link:
        known, link = self._known.get(options.label, (None, None))
        if link is None or known is None or known.workers_key != options.workers_key:
            local = isinstance(options, LookupOptions) and LocalChannel(options.build())
            return Link(settings, local or WorkerChannel(worker, rank))
        if isinstance(link.channel, WorkerChannel) and not link.channel.joins(worker, rank):
            link.connect(WorkerChannel(worker, rank))
        link.options = settings
        return link


def _works_ahead(options: ProposerOptions, worker: Worker | None, ranks: list[Member]) -> bool:
    if not isinstance(options, WorkerOptions) or worker is None or worker.info.reads_states:
        return False
    if options.draft_ahead == "auto":  # on shared hardware it would only slow the target
        return not any(worker.member.site.contends_with(rank.site) for rank in ranks)
    return options.draft_ahead
