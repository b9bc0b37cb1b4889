"""The Ray actor for a proposer that has a process of its own."""

import asyncio
import os
from dataclasses import replace

from deployments.placement import Placement, prepare_worker, this_node
from deployments.resolved import DraftEntry, ResolvedConfig
from engine.device.batch_limits import device_limits
from engine.host import heap
from engine.messages import ProposerInfo
from engine.model.spec import Runtime
from engine.wire.sockets import Address
from engine.wire.worker_loop import WorkerLoop

_HUNG_SECONDS = 60.0  # A slow draft may take many seconds to prefill a prompt.


class DraftWorker:
    """Holds one draft model or head. Ray starts and monitors it, and first ranks call it over ZeroMQ."""

    async def locate(self, cores: list[int] | None) -> Placement:
        self._placement = prepare_worker(cores)
        return self._placement

    async def load(
        self, draft: DraftEntry, runtime: Runtime, threads: int, resolved: ResolvedConfig
    ) -> tuple[Address, ProposerInfo]:
        options, spec = draft
        # An error may corrupt the proposer's state, so the worker exits and is replaced.
        self._loop = WorkerLoop(this_node(), on_failure=lambda: os._exit(1), has_rank=False)

        def build() -> ProposerInfo:
            with heap.importing():
                import torch

            torch.set_num_threads(threads)
            device = self._placement.device
            local = resolved.with_limits(replace(runtime, device=device), device_limits(device))
            self._proposer = options.build(spec, local)
            self._proposer.grammars = resolved.grammars()
            self._loop.proposer_server.proposers[options.workers_key] = self._proposer
            return self._proposer.info

        info = await asyncio.wrap_future(self._loop.call(build))
        self._loop.watch(_HUNG_SECONDS)
        return self._loop.address, info

    async def held_blocks(self) -> int:
        return self._proposer.held_blocks
