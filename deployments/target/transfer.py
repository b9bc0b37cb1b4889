"""The server's side of vLLM's weight-transfer routes: a trainer's group, and its update."""

import asyncio
import contextlib
import uuid
from collections.abc import Sequence
from typing import Any

from deployments.placement import unwrap_config_error
from deployments.target.control import ServerControl, raise_first
from deployments.target.staging import StagedWeights, staged_by
from engine.errors import RequestError
from engine.transfer.messages import PATIENCE_SECONDS, TensorSpec, TransferGroup


class WeightTransfer:
    """Every rank joins the trainer's group, as vLLM's do. Only the first keeps what arrives, for all."""

    def __init__(self, control: ServerControl, ranks_per_replica: int) -> None:
        self._control, self._ranks_per_replica = control, ranks_per_replica
        self._members: list[Any] = []
        self._senders = 0
        self._last_specs: dict[int, Sequence[TensorSpec]] = {}  # by the trainer's rank that sent them
        self._received: list[Any] | None = None  # of the update under way, if there is one

    async def init(self, group: TransferGroup) -> None:
        ranks, self._members, self._last_specs, self._received = self._control.ranks(), [], {}, None
        if group.rank_offset + len(ranks) != group.world_size:
            raise RequestError(f"world_size must be rank_offset plus the server's {len(ranks)} ranks.")
        calls = [
            unwrap_config_error(rank.admin.remote("join_trainer", group, i)) for i, rank in enumerate(ranks)
        ]
        try:
            async with asyncio.timeout(2 * PATIENCE_SECONDS):  # NCCL's own start has no time limit.
                raise_first(await asyncio.gather(*calls, return_exceptions=True))
        except TimeoutError:
            raise RequestError("The trainer's group could not be joined in time.") from None
        self._members, self._senders = ranks, group.rank_offset

    async def shut_down(self) -> None:
        self._members, self._received = [], None
        await self._control.on_ranks("join_trainer", None, 0)

    async def start(self) -> None:
        """Forgets what an earlier update has left unfinished."""
        if not self._members:
            raise RequestError("Call /init_weight_transfer_engine first.", 409)
        self._received = []

    async def receive(self, specs: Sequence[TensorSpec], source: int) -> None:
        """Without `specs`, the tensors are those that this sender listed last."""
        if source >= self._senders > 0:
            raise RequestError(f"src must be below the group's rank_offset, {self._senders}.")
        specs = self._last_specs[source] = specs or self._last_specs.get(source, ())
        received = self._take()  # If this call fails, the update cannot be finished.
        # The collectives of two communicators on one GPU can wait for each other for ever.
        async with self._control.frozen() if self._ranks_per_replica > 1 else contextlib.nullcontext():
            calls = [
                unwrap_config_error(
                    staged_by(rank.produce.remote("receive_weights", specs, source, not index))
                )
                for index, rank in enumerate(self._members)
            ]
            (tensors, _), *_ = raise_first(await asyncio.gather(*calls, return_exceptions=True))
        self._received = [*received, *tensors]

    async def finish(self, version: str | None) -> None:
        if not (received := self._take()):
            raise RequestError("No weights have been sent since /start_weight_update.", 409)
        await self._control.update(StagedWeights(uuid.uuid4().hex, "the update", tuple(received)), version)

    def _take(self) -> list[Any]:
        received, self._received = self._received, None
        if received is None:
            raise RequestError("No update is under way, or it has failed. Call /start_weight_update.", 409)
        return received
