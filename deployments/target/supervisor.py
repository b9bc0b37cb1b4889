"""The Target deployment, which owns the placement groups and actors of the tensor-parallel ranks.

Since it knows every router, it also gives the ingresses the routers' addresses, and carries out their admin
routes.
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
from deployments.gpu_sharing import rank_reservation
from deployments.metrics.client import MetricsClient
from deployments.placement import ActorInfo
from deployments.resolved import ResolvedConfig
from deployments.supervision import stalls
from deployments.supervision.long_poll import PolledVersion
from deployments.target.control import ServerControl
from deployments.target.rank import RankGroup, TargetRank
from deployments.target.staging import WEIGHTS_LOST, StagedWeights
from deployments.target.transfer import WeightTransfer
from engine.errors import ConfigError, RequestError, TargetLostError
from engine.logs import logger
from engine.wire.sockets import Address

_GRACE_SECONDS = 20.0  # how long a dead router's ranks are kept for its replacement
_PLACING_SECONDS = 30.0  # how long requests wait while the cluster has no room for the ranks


def place_ranks(resolved: ResolvedConfig) -> tuple[PlacementGroup, list[Any]]:
    size, resources = resolved.tensor_parallel_size, placement.bundle(rank_reservation(resolved))
    group = ray.util.placement_group([resources] * size, strategy="PACK")
    actor, options = ray.remote(TargetRank), placement.actor_options(resources)
    strategies = [PlacementGroupSchedulingStrategy(group, rank) for rank in range(size)]
    return group, [
        actor.options(**options, scheduling_strategy=s).remote(rank, size)
        for rank, s in enumerate(strategies)
    ]


async def _kill_if_stalled(rank: Any) -> None:
    """Watches a rank until it is gone. A stalled rank is killed, and its router asks for a new group."""
    try:
        while True:
            await asyncio.sleep(stalls.PING_SECONDS)
            await stalls.await_call(internals.echo(rank))
    except stalls.StalledError as error:
        logger.warning("A rank has stalled, and is replaced: %s", error)
    except ray.exceptions.RayError:
        ray.kill(rank)  # An unreachable rank may still be alive, and nothing would watch it any more.


@dataclass(slots=True)
class _Assignment:
    """A group of ranks, and the router that it serves."""

    building: "asyncio.Task[tuple[PlacementGroup, list[ActorInfo]]]"
    router: "ActorHandle[Any] | None" = None
    seen: float = 0.0
    address: Address | None = None  # where that router listens


@dataclass(frozen=True, slots=True)
class FailedStart:
    cause: str  # one line that is fit for a client to read
    refused: bool  # whether the ranks themselves said that they cannot load

    @classmethod
    def of(cls, error: BaseException) -> "FailedStart":
        while isinstance(error, ray.exceptions.RayTaskError):  # Ray wraps an error with its traceback.
            error = error.cause
        line = str(error).strip().partition("\n")[0]
        ours = isinstance(error, ConfigError | TargetLostError)
        return cls(line if ours else f"{type(error).__name__}: {line}", isinstance(error, ConfigError))


@dataclass(frozen=True, slots=True)
class RouterListing:
    version: str
    addresses: tuple[Address, ...]
    outage: str | None  # why no replica can start, if all have failed


class TargetSupervisor:
    """Starts groups of target ranks, assigns one group to each router, and replaces groups that fail."""

    def __init__(self, resolved: ResolvedConfig) -> None:
        self._resolved = resolved
        self._assignments: dict[int, _Assignment] = {}
        self._lock, self._version = asyncio.Lock(), PolledVersion()
        self._tasks: list[asyncio.Task[None]] = []
        self._failures: dict[int, str] = {}  # by replica, the cause of a failed start until it serves again
        self._watchers: set[asyncio.Task[None]] = set()
        self._control, self._changing = ServerControl(resolved, self._started_ranks), asyncio.Lock()
        self._transfer = WeightTransfer(self._control, resolved.tensor_parallel_size)

    async def reconfigure(self, _: dict[str, Any]) -> None:
        """Serve calls this once at start, and fails the deployment if it raises."""
        if not self._tasks:
            builds = [self._open().building for _ in range(self._resolved.num_replicas)]
            store = internals.ClusterStore(f"{self._resolved.instance}/target")
            if "started" not in store:  # After a restart, it must run even with no ranks, to report why.
                await asyncio.gather(*builds)
                for name, path in self._resolved.lora_modules:
                    await self._control.load_adapter(name, path)
                store["started"] = b"1"
            loops = self._reap(), MetricsClient(self._resolved).keep_beating()
            self._tasks = [asyncio.create_task(loop) for loop in loops]

    async def acquire(self, router: "ActorHandle[Any]") -> list[ActorInfo] | FailedStart:
        """Returns a router's ranks. A router that asks again has lost its ranks, and gets a new group.

        A failure is returned and not raised, since Serve logs a traceback for every exception.
        """
        async with self._lock:
            assignment = await self._find(router)
            assignment.router = router
        try:
            _, ranks = await asyncio.shield(assignment.building)
        except Exception as error:
            if not isinstance(error, ConfigError):
                logger.warning("The ranks did not start: %s", error)
            return FailedStart.of(error)
        return ranks

    async def publish(self, router: "ActorHandle[Any]", address: Address, worker: Any) -> None:
        await self._control.enrol(worker)
        for replica, assignment in self._assignments.items():
            if assignment.router == router:
                assignment.address = address
                self._failures.pop(replica, None)
        self._version.advance()

    async def report_failure(self, router: "ActorHandle[Any]", cause: str) -> None:
        """Records that this router's ranks could not be started. The router keeps retrying."""
        for replica, assignment in self._assignments.items():
            if assignment.router == router:
                self._fail(replica, cause)

    async def routers(self, known: str) -> RouterListing:
        await self._version.wait_for_change(known)
        addresses = tuple(each.address for each in self._assignments.values() if each.address)
        causes = [self._failures.get(replica) for replica in self._assignments]
        return RouterListing(self._version.name, addresses, causes[0] if causes and all(causes) else None)

    async def admin(self, operation: str, *arguments: Any) -> Any:
        """Runs a method of `ServerControl`, or of `WeightTransfer` after "transfer.". It never raises."""
        if operation in ("state", "world_size"):  # These two are answered even during a long change.
            ranks = len(self._assignments) * self._resolved.tensor_parallel_size
            return self._control.state if operation == "state" else ranks
        # A change is carried through even if its client leaves.
        return await asyncio.shield(asyncio.create_task(self._change(operation, arguments)))

    async def _change(self, operation: str, arguments: tuple[Any, ...]) -> RequestError | None:
        owner = self._transfer if operation.startswith("transfer.") else self._control
        try:
            async with self._changing:
                await getattr(owner, operation.removeprefix("transfer."))(*arguments)
        except RequestError as error:
            return RequestError(*error.args)  # The traceback would keep a refused update in memory.
        except ConfigError as error:
            return RequestError(str(error))
        except ray.exceptions.RayError as error:
            logger.warning("A change of the server failed: %s", error)
            return RequestError(f"A rank failed, so nothing was changed: {FailedStart.of(error).cause}", 503)
        return None

    def _started_ranks(self) -> list[Any]:
        builds = [assignment.building for _, assignment in sorted(self._assignments.items())]
        return [
            rank.handle
            for each in builds
            if each.done() and not each.exception()
            for rank in each.result()[1]
        ]

    async def __del__(self) -> None:
        """Serve stops all deployments at once, and the ranks must outlast the routers' requests."""
        for assignment in list(self._assignments.values()):
            while assignment.router and await internals.ping(assignment.router, 1) is not False:
                await asyncio.sleep(0.2)

    def _fail(self, replica: int, cause: str) -> None:
        self._failures[replica] = cause
        self._version.advance()

    async def _find(self, router: "ActorHandle[Any]") -> _Assignment:
        for replica, assignment in list(self._assignments.items()):
            if assignment.router == router:
                if not assignment.building.done():
                    return assignment
                self._close(replica)
                return self._open(replica)
        for assignment in self._assignments.values():
            if assignment.router is None or await internals.ping(assignment.router, 2) is False:
                return assignment
        return self._open()

    def _open(self, replica: int | None = None) -> _Assignment:
        replica = next(i for i in count() if i not in self._assignments) if replica is None else replica
        building = asyncio.create_task(self._build(replica))
        self._assignments[replica] = _Assignment(building, seen=time.monotonic())
        return self._assignments[replica]

    def _close(self, replica: int) -> None:
        building = self._assignments.pop(replica).building
        self._version.advance()
        if not building.cancel() and not building.exception():
            ray.util.remove_placement_group(building.result()[0])  # This kills the group's actors.

    async def _reap(self) -> None:
        while True:
            await asyncio.sleep(_GRACE_SECONDS / 4)
            async with self._lock:
                for replica, assignment in list(self._assignments.items()):
                    if assignment.router and await internals.ping(assignment.router, 1) is not False:
                        assignment.seen = time.monotonic()
                    elif (
                        time.monotonic() - assignment.seen > _GRACE_SECONDS
                        and len(self._assignments) > self._resolved.num_replicas
                    ):
                        self._close(replica)
                        self._failures.pop(replica, None)

    async def _build(self, replica: int) -> tuple[PlacementGroup, list[ActorInfo]]:
        (group, ranks), update = place_ranks(self._resolved), self._control.staged.weights
        try:
            await self._await_placement(replica, group, ranks)
            loading = stalls.await_long_call(
                ranks, self._load(replica, ranks, update), stalls.LOADING_SECONDS
            )
            members = await placement.unwrap_config_error(loading)
        except BaseException as error:
            ray.util.remove_placement_group(group)
            if str(error) == WEIGHTS_LOST and self._control.staged.weights is update:
                await self._control.forget_weights()
            raise
        for rank in ranks:
            watcher = asyncio.create_task(_kill_if_stalled(rank))
            self._watchers.add(watcher)
            watcher.add_done_callback(self._watchers.discard)
        return group, members

    async def _await_placement(self, replica: int, group: PlacementGroup, ranks: list[Any]) -> None:
        started = asyncio.gather(*map(internals.echo, ranks))
        try:
            done, _ = await asyncio.wait([started], timeout=_PLACING_SECONDS)
            if not done and ray.util.placement_group_table(group)["state"] != "CREATED":
                self._fail(replica, "The cluster has no room for its ranks.")
            await started
        finally:
            started.cancel()

    async def _load(self, replica: int, ranks: list[Any], update: StagedWeights | None) -> list[ActorInfo]:
        resolved, hardware = self._resolved, self._resolved.hardware
        places = await asyncio.gather(*(rank.locate.remote(hardware.cpu_cores) for rank in ranks))
        addresses, limits = zip(
            *await asyncio.gather(*(rank.open.remote(places) for rank in ranks)), strict=True
        )
        rendezvous = (places[0].address, await ranks[0].listen.remote()) if len(ranks) > 1 else None
        neighbours = Counter(place.node for place in places)
        groups_per_node = math.ceil(resolved.num_replicas / sum(node["Alive"] for node in ray.nodes()))
        threads = [p.num_threads(hardware, neighbours[p.node] * groups_per_node) for p in places]
        group = RankGroup(addresses, rendezvous, min(limits))  # All ranks must schedule with equal limits.
        await asyncio.gather(
            *(r.load.remote(resolved, n, group, update) for r, n in zip(ranks, threads, strict=True))
        )
        return [
            ActorInfo("target", ranks[i], place, resolved.spec.name, replica, i, addresses[i])
            for i, place in enumerate(places)
        ]
