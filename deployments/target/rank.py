"""The Ray actor for one tensor-parallel rank of the target."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import psutil

from deployments.placement import Placement, prepare_worker, this_node
from deployments.resolved import DraftEntry, ResolvedConfig
from deployments.target.staging import StagedWeights
from engine.contracts import Proposer, Rank
from engine.device.batch_limits import device_limits
from engine.host import heap
from engine.messages import ProposerInfo
from engine.model.spec import Runtime
from engine.rounds.colocated import ColocatedProposer
from engine.wire.sockets import Address
from engine.wire.worker_loop import WorkerLoop

_HEAD_MEMORY_SHARE = 0.1  # the share of vLLM's GPU memory for colocated proposers with no share of their own


@dataclass(frozen=True, slots=True)
class RankGroup:
    """What the ranks of one target must know of each other."""

    addresses: tuple[Address, ...]
    rendezvous: tuple[str, int] | None  # the host and port at which the ranks set up their collectives
    limits: tuple[int, int]  # max_num_seqs and max_num_batched_tokens


def local_gpus(places: Sequence[Placement], rank: int) -> tuple[list[str], int]:
    """The group's GPUs on this rank's node, in rank order, and the index of this rank's GPU."""
    gpus = list(
        dict.fromkeys(gpu for place in places if place.node == places[rank].node for gpu in place.gpus)
    )
    return gpus, gpus.index(places[rank].gpus[0])


def _beside_the_rest(runtime: Runtime) -> Runtime:
    """Raises a model's share of the GPU by what the other models in this process have taken."""
    import torch

    if runtime.device != "cuda" or not torch.cuda.is_available():
        return runtime
    torch.cuda.empty_cache()
    taken = torch.cuda.memory_reserved() / torch.cuda.mem_get_info()[1]
    return replace(runtime, gpu_memory_share=runtime.gpu_memory_share + taken)


class TargetRank:
    """Holds a shard of the target and, on rank 0, any colocated proposers. Plans arrive over ZeroMQ."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._listener: socket.socket | None = None

    async def locate(self, cores: list[int] | None) -> Placement:
        self._placement = prepare_worker(cores)
        return self._placement

    async def open(self, places: Sequence[Placement]) -> tuple[Address, tuple[int, int]]:
        """Starts the model thread. Returns the rank's address and its device's default batch limits."""
        # Only rank 0 can report an error to the router, so any other rank exits on an error.
        self._loop = WorkerLoop(this_node(), on_failure=lambda: os._exit(1) if self._rank else None)
        limits = await asyncio.wrap_future(self._loop.call(lambda: self._init_device(places)))
        return self._loop.address, limits

    async def listen(self) -> int:
        """Opens the ranks' rendezvous port, bound only to this node's address."""
        self._listener = socket.create_server((self._placement.address, 0))
        return int(self._listener.getsockname()[1])

    async def load(
        self, resolved: ResolvedConfig, threads: int, group: RankGroup, update: StagedWeights | None
    ) -> None:
        share = resolved.runtime.share_for(resolved.hardware.gpu_fraction)
        runtime = replace(resolved.runtime, device=self._placement.device, gpu_memory_share=share)
        self._resolved, self._runtime = resolved, resolved.with_limits(runtime, group.limits)

        def load() -> None:
            self._target = target = self._load(threads, group.rendezvous, update)
            if self._rank:
                self._loop.rank_server.follow(target)
            else:
                self._loop.rank_server.lead(target, group.addresses[1:])

        await asyncio.wrap_future(self._loop.call(load))

    async def host_drafts(self, drafts: Sequence[DraftEntry]) -> dict[str, ProposerInfo]:
        """Loads these colocated proposers, and drops any others. Requests go on meanwhile."""
        return await asyncio.wrap_future(self._loop.call_while_serving(lambda: self._host(drafts)))

    async def admin(self, method: str, *arguments: Any) -> Any:
        """Calls a method of `RankAdmin`, which only the native backend has."""
        return await getattr(self._admin, method)(*arguments)

    async def produce(self, method: str, *arguments: Any) -> AsyncIterator[Any]:
        """As `admin`, for a generator. Its items go to the object store, and belong to the caller."""
        async for item in getattr(self._admin, method)(*arguments):
            yield item

    def _init_device(self, places: Sequence[Placement]) -> tuple[int, int]:
        """Ray shows a rank only its own GPU, but a fast all-reduce writes into its neighbours' memory."""
        if self._placement.gpus:
            gpus, own = local_gpus(places, self._rank)
            os.environ |= {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "LOCAL_RANK": str(own)}
            import torch  # This import is late because CUDA reads CUDA_VISIBLE_DEVICES only once.

            if torch.cuda.is_available():
                torch.cuda.set_device(own)
        else:
            os.environ["LOCAL_RANK"] = "0"
        return device_limits(self._placement.device)

    def _load(self, threads: int, rendezvous: tuple[str, int] | None, update: StagedWeights | None) -> Rank:
        with heap.importing():
            import torch

            from deployments.target.rank_admin import RankAdmin
            from engine.device.parallel import Shard
            from engine.vllm.target import VllmTarget

        torch.set_num_threads(threads)
        resolved, runtime, shard = self._resolved, self._runtime, Shard(self._rank, self._size)
        if rendezvous or resolved.vllm is None:  # A native rank may later join a trainer's group.
            self._choose_interface()
        if rendezvous and (runtime.device == "cpu" or torch.cuda.is_available()):  # Otherwise loading fails.
            shard.join(*rendezvous, runtime.device, self._listener.detach() if self._listener else None)
        if self._rank == 0:
            self._host(resolved.colocated)  # They load first, since the target's KV cache takes the rest.
        shared = [options.gpu_fraction for options, _ in resolved.colocated if options.gpu_fraction < 1]
        if resolved.vllm is None:
            if shared:  # Their memory is on top of the target's share, and counts as this process's.
                runtime = _beside_the_rest(runtime)
            self._admin = RankAdmin(self._loop, resolved.spec, runtime, shard, update)
            return self._admin.target
        os.environ.setdefault("VLLM_HOST_IP", self._placement.address)
        share = runtime.gpu_memory_share * (1 - _HEAD_MEMORY_SHARE * (len(shared) < len(resolved.colocated)))
        return VllmTarget(
            resolved.spec,
            replace(runtime, gpu_memory_share=share),
            shard,
            resolved.vllm.depth,
            resolved.vllm.arguments,
        )

    def _host(self, drafts: Sequence[DraftEntry]) -> dict[str, ProposerInfo]:
        hosted = self._loop.rank_server.colocated
        for key in hosted.keys() - {options.workers_key for options, _ in drafts}:
            self._loop.rank_server.unload(key)  # Its successor needs its memory.
        for options, spec in drafts:
            if options.workers_key not in hosted:
                hosted[options.workers_key] = ColocatedProposer(partial(self._build, (options, spec)))
        return {key: each.info for key, each in hosted.items()}

    def _build(self, draft: DraftEntry) -> Proposer:
        options, spec = draft
        proposer = options.build(spec, _beside_the_rest(options.runtime(self._runtime)))
        proposer.grammars = self._resolved.grammars()
        proposer.states = lambda positions, aux_layers: self._target.states(positions, aux_layers)
        if self._resolved.vllm is None:
            proposer.device_states = lambda at, layers: self._admin.target.device_states(at, layers)
        return proposer

    def _choose_interface(self) -> None:
        # By default gloo resolves the host name, which may not give the address that Ray uses.
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.address == self._placement.address for address in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
