"""The Ray actor for online training of a drafter."""

import asyncio
import os
import threading
import time
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING

from deployments.placement import Placement, prepare_worker, this_node
from deployments.resolved import ResolvedConfig
from engine.device.batch_limits import device_limits
from engine.logs import logger
from engine.model.spec import DraftSpec
from engine.samples import LearningStatus
from engine.wire.sockets import Address
from engine.wire.trainer_connection import TrainerServer
from proposers.options import LearningOptions

if TYPE_CHECKING:
    from proposers.training.online.learner import Learner

_QUIET_SECONDS = 2.0  # Training on shared hardware resumes after the routers have been idle this long.
_WAITING_SECONDS = 0.25
# This priority covers work that cannot pause. Any lower, the thread would hold the GIL through health checks.
_NICENESS = 12


class TrainerWorker:
    """Trains a copy of one drafter in a background thread, on samples that routers send over ZeroMQ."""

    async def locate(self, cores: list[int] | None) -> Placement:
        self._placement = prepare_worker(cores)
        return self._placement

    async def start(self, options: LearningOptions, spec: DraftSpec, resolved: ResolvedConfig) -> Address:
        """Starts the training thread, and returns the address to which routers send samples."""
        created: Future[Learner] = Future()
        self._server = TrainerServer(
            this_node(),
            lambda sample: self._learner.add(sample),
            vocab_size=spec.target.vocab_size,
            width=spec.target.width if spec.aux_layers else None,
        )
        threading.Thread(target=self._run, args=(options, spec, resolved, created), daemon=True).start()
        self._learner = await asyncio.wrap_future(created)
        return self._server.address

    async def learning_status(self) -> tuple[str | None, LearningStatus]:
        """The learned version that should serve, and the progress of training."""
        return self._learner.wanted, self._learner.status()

    async def took_over(self, version: str | None) -> None:
        self._learner.took_over(version)

    async def refused(self, version: str | None, cause: str) -> None:
        self._learner.refused(version, cause)

    def _run(
        self, options: LearningOptions, spec: DraftSpec, resolved: ResolvedConfig, created: "Future[Learner]"
    ) -> None:
        try:
            learner = self._make_learner(options, spec, resolved)
        except Exception as error:
            return created.set_exception(error)
        created.set_result(learner)
        try:
            while True:
                if not learner.work():
                    time.sleep(_WAITING_SECONDS)
        except Exception:
            logger.exception("The trainer failed")
            os._exit(1)  # The trainer's state may be corrupt, and the Draft deployment replaces it.

    def _make_learner(self, options: LearningOptions, spec: DraftSpec, resolved: ResolvedConfig) -> "Learner":
        learn, device = options.learn, self._placement.device
        assert learn
        dedicated = learn.gpu_fraction == 1 if device == "cuda" else bool(learn.cpu_cores or learn.resources)
        if not dedicated:
            os.nice(_NICENESS)  # This applies to this thread and to the threads that torch starts from it.

        import torch

        from proposers.training.online.learner import Learner

        torch.set_num_threads(learn.num_threads or self._placement.core_count)
        share = resolved.runtime.share_for(learn.gpu_fraction)
        runtime = replace(options.runtime(resolved.runtime), device=device, gpu_memory_share=share)
        pause = (lambda: None) if dedicated else self._wait_until_idle
        return Learner(options, spec, resolved.with_limits(runtime, device_limits(device)), pause)

    def _wait_until_idle(self) -> None:
        while self._server.idle_seconds() < _QUIET_SECONDS:
            time.sleep(_WAITING_SECONDS)
