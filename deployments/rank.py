"""The actor that holds one shard of the target. The first rank also holds any colocated heads."""

import asyncio
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import psutil

from deployments.blueprint import Blueprint, Described
from deployments.placement import Site, pin
from engine.contracts import Proposer, Rank
from engine.messages import Ask, Proposal, ProposerInfo, States, Step, StepResult, TargetInfo

T = TypeVar("T")

_HEAD_MEMORY_SHARE = 0.1  # of the GPU, left by vLLM to colocated heads


class TargetRank:
    """The model has a thread to itself, so the actor answers pings in the middle of a pass."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._thread = ThreadPoolExecutor(1)
        self._listener: socket.socket | None = None
        self._heads: dict[str, Proposer] = {}

    async def locate(self, cores: list[int] | None) -> Site:
        pin(cores)
        self._site = Site.here()
        return self._site

    async def listen(self) -> int:
        """Opens the port at which the ranks meet, on this node's address alone."""
        self._listener = socket.create_server((self._site.address, 0))
        return int(self._listener.getsockname()[1])

    async def load(self, blueprint: Blueprint, threads: int, meeting: tuple[str, int] | None) -> None:
        share = 0.9 * blueprint.hardware.gpu_fraction
        self._blueprint = blueprint
        self._runtime = replace(blueprint.runtime, device=self._site.device, gpu_memory_share=share)
        self._target: Rank = await self._run(self._load, threads, meeting)

    async def reset(self) -> TargetInfo:
        return await self._run(self._target.reset)

    async def verify(self, step: Step) -> StepResult | None:
        result = await self._run(self._target.step, step)
        return result if self._rank == 0 else None

    async def states(self, positions: Mapping[str, range], taps: Sequence[int]) -> States:
        return await self._run(self._target.states, positions, taps)

    async def host(self, heads: Sequence[Described]) -> dict[str, ProposerInfo]:
        """Holds exactly these heads from now on."""
        return await self._run(self._host, heads)

    async def propose(self, asks: Sequence[Ask], head: str) -> Proposal:
        return await self._run(self._heads[head].propose, asks)

    async def release(self, ids: Sequence[str], head: str) -> None:
        if head in self._heads:
            await self._run(self._heads[head].release, ids)

    async def _run(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *args)

    def _load(self, threads: int, meeting: tuple[str, int] | None) -> Rank:
        import torch

        from engine.model.loading import load_decoder
        from engine.model.parallel import Shard
        from engine.native.target import NativeTarget
        from engine.vllm.target import VllmTarget

        torch.set_num_threads(threads)
        blueprint, runtime, shard = self._blueprint, self._runtime, Shard(self._rank, self._size)
        if meeting and (runtime.device == "cpu" or torch.cuda.is_available()):  # else loading says why not
            self._choose_interface()
            shard.join(*meeting, runtime.device, self._listener.detach() if self._listener else None)
        if self._rank == 0:
            self._host(blueprint.colocated)  # first, since the target's cache takes the memory that is left
        if blueprint.vllm is None:
            return NativeTarget(load_decoder(blueprint.spec, runtime, shard), runtime)
        os.environ.setdefault("VLLM_HOST_IP", self._site.address)
        share = runtime.gpu_memory_share * (1 - _HEAD_MEMORY_SHARE * bool(blueprint.colocated))
        return VllmTarget(
            blueprint.spec,
            replace(runtime, gpu_memory_share=share),
            shard,
            blueprint.vllm.depth,
            blueprint.vllm.arguments,
        )

    def _host(self, heads: Sequence[Described]) -> dict[str, ProposerInfo]:
        hosted = {}
        for options, spec in heads:
            head = self._heads.get(options.workers_key)
            if head is None:
                head = options.build(spec, options.runtime(self._runtime))
                head.states = lambda positions, taps: self._target.states(positions, taps)
                head.grammars = self._blueprint.grammars()
            hosted[options.workers_key] = head
        self._heads = hosted
        return {key: head.info for key, head in hosted.items()}

    def _choose_interface(self) -> None:
        # gloo would otherwise go by the host name, which need not lead to the address that Ray uses.
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.address == self._site.address for address in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
