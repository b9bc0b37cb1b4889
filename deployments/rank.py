"""The actor that holds one shard of the target."""

import asyncio
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import psutil

from deployments.placement import Site, pin
from engine.messages import Step, StepResult, TargetInfo
from engine.model.spec import ModelSpec, Runtime

T = TypeVar("T")


class TargetRank:
    """The model has a thread to itself, so the actor answers pings in the middle of a pass."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._thread = ThreadPoolExecutor(1)
        self._listener: socket.socket | None = None

    async def locate(self, cores: list[int] | None) -> Site:
        pin(cores)
        self._site = Site.here()
        return self._site

    async def listen(self) -> int:
        """Opens the port at which the ranks meet, on this node's address alone."""
        self._listener = socket.create_server((self._site.address, 0))
        return int(self._listener.getsockname()[1])

    async def load(
        self, spec: ModelSpec, runtime: Runtime, threads: int, meeting: tuple[str, int] | None
    ) -> None:
        await self._run(self._load, spec, replace(runtime, device=self._site.device), threads, meeting)

    async def reset(self) -> TargetInfo:
        return await self._run(self._target.reset)

    async def verify(self, step: Step) -> StepResult | None:
        result = await self._run(self._target.step, step)
        return result if self._rank == 0 else None

    async def _run(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *args)

    def _load(self, spec: ModelSpec, runtime: Runtime, threads: int, meeting: tuple[str, int] | None) -> None:
        import torch

        from engine.model.loading import load_decoder
        from engine.model.parallel import Shard
        from engine.native.target import NativeTarget

        torch.set_num_threads(threads)
        shard = Shard(self._rank, self._size)
        if meeting and (runtime.device == "cpu" or torch.cuda.is_available()):  # else loading says why not
            self._choose_interface()
            shard.join(*meeting, runtime.device, self._listener.detach() if self._listener else None)
        self._target = NativeTarget(load_decoder(spec, runtime, shard), runtime)

    def _choose_interface(self) -> None:
        # gloo would otherwise go by the host name, which need not lead to the address that Ray uses.
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.address == self._site.address for address in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
