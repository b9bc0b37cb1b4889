"""The Target deployment: builds groups of ranks, lends one to each router, and replaces them.

Since it knows every router, it also tells the ingresses where they listen.
"""

import asyncio
import math
import time
from collections import Counter
from dataclasses import dataclass
from itertools import count
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from deployments import internals, placement
from deployments.blueprint import Blueprint
from deployments.placement import Member
from deployments.polling import Version
from deployments.rank import Group, TargetRank
from engine.wire.sockets import Address

_GRACE_SECONDS = 20.0  # for which a dead router's group is kept for its successor


def place_ranks(blueprint: Blueprint) -> tuple[PlacementGroup, list[Any]]:
    size, resources = blueprint.tensor_parallel_size, placement.bundle(blueprint.hardware)
    group = ray.util.placement_group([resources] * size, strategy="PACK")
    actor, options = ray.remote(TargetRank), placement.actor_options(resources)
    strategies = [PlacementGroupSchedulingStrategy(group, rank) for rank in range(size)]
    return group, [
        actor.options(**options, scheduling_strategy=s).remote(rank, size)
        for rank, s in enumerate(strategies)
    ]


@dataclass(slots=True)
class _Loan:
    building: "asyncio.Task[tuple[PlacementGroup, list[Member]]]"
    router: "ActorHandle[Any] | None" = None
    seen: float = 0.0
    address: Address | None = None  # where that router listens


@dataclass(frozen=True, slots=True)
class Listing:
    version: str
    addresses: tuple[Address, ...]


class Target:
    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        self._loans: dict[int, _Loan] = {}
        self._lock, self._version = asyncio.Lock(), Version()
        self._reaper: asyncio.Task[None] | None = None

    async def reconfigure(self, _: dict[str, Any]) -> None:
        """Serve calls this once at start, and fails the deployment if it raises."""
        if self._reaper is None:
            await asyncio.gather(*(self._open().building for _ in range(self._blueprint.num_replicas)))
            self._reaper = asyncio.create_task(self._reap())

    async def acquire(self, router: "ActorHandle[Any]") -> list[Member]:
        """The ranks for a router. One that asks again has lost its own, which are replaced."""
        async with self._lock:
            loan = await self._find(router)
            loan.router = router
        _, ranks = await asyncio.shield(loan.building)
        return ranks

    async def publish(self, router: "ActorHandle[Any]", address: Address) -> None:
        for loan in self._loans.values():
            if loan.router == router:
                loan.address = address
        self._version.advance()

    async def routers(self, known: str) -> Listing:
        await self._version.other_than(known)
        return Listing(
            self._version.name, tuple(each.address for each in self._loans.values() if each.address)
        )

    async def __del__(self) -> None:
        """Serve stops all deployments at once, and the ranks must outlast the routers' requests."""
        for loan in list(self._loans.values()):
            while loan.router and await internals.ping(loan.router, 1) is not False:
                await asyncio.sleep(0.2)

    async def _find(self, router: "ActorHandle[Any]") -> _Loan:
        for replica, loan in list(self._loans.items()):
            if loan.router == router:
                if not loan.building.done():
                    return loan
                self._close(replica)
                return self._open(replica)
        for loan in self._loans.values():
            if loan.router is None or await internals.ping(loan.router, 2) is False:
                return loan
        return self._open()

    def _open(self, replica: int | None = None) -> _Loan:
        replica = next(i for i in count() if i not in self._loans) if replica is None else replica
        self._loans[replica] = _Loan(asyncio.create_task(self._build(replica)), seen=time.monotonic())
        return self._loans[replica]

    def _close(self, replica: int) -> None:
        building = self._loans.pop(replica).building
        self._version.advance()
        if not building.cancel() and not building.exception():
            ray.util.remove_placement_group(building.result()[0])  # which ends its actors

    async def _reap(self) -> None:
        while True:
            await asyncio.sleep(_GRACE_SECONDS / 4)
            async with self._lock:
                for replica, loan in list(self._loans.items()):
                    if loan.router and await internals.ping(loan.router, 1) is not False:
                        loan.seen = time.monotonic()
                    elif (
                        time.monotonic() - loan.seen > _GRACE_SECONDS
                        and len(self._loans) > self._blueprint.num_replicas
                    ):
                        self._close(replica)

    async def _build(self, replica: int) -> tuple[PlacementGroup, list[Member]]:
        group, ranks = place_ranks(self._blueprint)
        try:
            return group, await placement.explained(self._load(replica, ranks))
        except BaseException:
            ray.util.remove_placement_group(group)
            raise

    async def _load(self, replica: int, ranks: list[Any]) -> list[Member]:
        blueprint, hardware = self._blueprint, self._blueprint.hardware
        sites = await asyncio.gather(*(rank.locate.remote(hardware.cpu_cores) for rank in ranks))
        addresses, limits = zip(
            *await asyncio.gather(*(rank.open.remote(sites) for rank in ranks)), strict=True
        )
        meeting = (sites[0].address, await ranks[0].listen.remote()) if len(ranks) > 1 else None
        neighbours = Counter(site.node for site in sites)
        groups_per_node = math.ceil(blueprint.num_replicas / sum(node["Alive"] for node in ray.nodes()))
        threads = [
            hardware.num_threads or max(1, s.core_count // (neighbours[s.node] * groups_per_node))
            for s in sites
        ]
        group = Group(addresses, meeting, min(limits))  # every rank runs the same scheduler
        await asyncio.gather(
            *(r.load.remote(blueprint, n, group) for r, n in zip(ranks, threads, strict=True))
        )
        return [
            Member("target", ranks[i], site, blueprint.spec.name, replica, i, addresses[i])
            for i, site in enumerate(sites)
        ]
