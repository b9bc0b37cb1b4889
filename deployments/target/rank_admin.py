"""A rank's part in the admin routes: it reads or receives what is new, and changes its target to match."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from deployments.target.staging import Staged, StagedAdapter, StagedWeights
from engine.device.parallel import Shard
from engine.errors import ConfigError
from engine.loader.config import read_config, stated_quantization
from engine.loader.identity import identify_weights
from engine.loader.lora import read_adapter
from engine.loader.staged import read_for_staging
from engine.logs import logger
from engine.model.spec import ModelSpec, Runtime
from engine.native.describe import check_same_model
from engine.native.live_weights import LiveWeights
from engine.native.loading import ModelLoader, files_of, load_target
from engine.native.target import NativeTarget
from engine.transfer.messages import TensorSpec, TransferGroup
from engine.transfer.receiver import WeightReceiver
from engine.wire.worker_loop import WorkerLoop

T = TypeVar("T")


class RankAdmin:
    """Loads a native target, and later changes it. Files and the network are read in other threads."""

    def __init__(
        self, loop: WorkerLoop, spec: ModelSpec, runtime: Runtime, shard: Shard, update: StagedWeights | None
    ) -> None:
        """Runs on the models' thread. A rank that starts after an update loads that update."""
        key, source = (update.key, update.opened) if update else ("", files_of(spec))
        self.target = NativeTarget(load_target(spec, runtime, shard, source), runtime)
        self._weights = LiveWeights(self.target, partial(ModelLoader, spec, runtime, shard), key, source)
        self._loop, self._spec = loop, spec
        self._receiver: WeightReceiver | None = None
        self._level = 0

    async def read_weights(self, name: str) -> AsyncIterator[Any]:
        """Yields a checkpoint's tensors, and then its `files` and `quantization` for `StagedWeights`."""

        def read() -> Iterator[Any]:
            check_same_model(name, self._spec)
            yield from read_for_staging(name)
            files = replace(self._spec, name=name, weights=identify_weights(name))
            yield files, stated_quantization(read_config(name)) or {}

        async for item in _in_thread(read()):
            yield item

    async def read_adapter(self, path: str) -> AsyncIterator[Any]:
        """Yields an adapter's weights, and then its id."""
        yield (adapter := await asyncio.to_thread(read_adapter, path, self._spec.renames))
        yield adapter.id

    async def join_trainer(self, group: TransferGroup | None, index: int) -> None:
        """Leaves any earlier group. With None, it joins no other."""
        receiver, self._receiver = self._receiver, None
        if receiver:
            await asyncio.to_thread(receiver.close)
        if group:
            self._receiver = await asyncio.to_thread(WeightReceiver, group, index, self.target.decoder.device)

    async def receive_weights(
        self, specs: Sequence[TensorSpec], source: int, keeps: bool
    ) -> AsyncIterator[Any]:
        """Yields the trainer's tensors if this rank `keeps` them, and then None."""
        if not self._receiver:
            raise ConfigError("A rank has restarted. Call /init_weight_transfer_engine again.")
        async for item in _in_thread(self._receiver.receive(specs, source, keeps)):
            yield item
        yield None

    async def prepare_weights(self, update: StagedWeights) -> bool | None:
        return await self._beside_rounds(lambda: self._weights.prepare(update.key, update.opened))

    async def discard_prepared(self) -> None:
        await self._beside_rounds(self._weights.discard_prepared)

    async def add_adapter(self, adapter: StagedAdapter) -> None:
        weights = await asyncio.to_thread(adapter.fetch, self._spec)
        await self._beside_rounds(lambda: self.target.adapters.add(weights))

    async def apply(self, staged: Staged, sleep_level: int) -> None:
        """Brings the target up to date. The router must have halted before its weights or sleep change."""
        for key in staged.adapters.keys() - self.target.adapters.shards.keys():
            try:
                await self.add_adapter(staged.adapters[key])
            except ConfigError as error:  # Only that adapter's requests fail.
                logger.error("An adapter could not be loaded again: %s", error)
        update = staged.weights if staged.weights and staged.weights.key != self._weights.key else None

        def change() -> None:
            self.target.keep_adapters(staged.adapters.keys())
            if update:
                self._weights.update(update.key, update.opened)
            if sleep_level != self._level:
                self._loop.rank_server.runner.leave_device()
                self._weights.set_sleep_level(sleep_level)
                self._level = sleep_level

        if (
            update
            or sleep_level != self._level
            or self.target.adapters.shards.keys() - staged.adapters.keys()
        ):
            await asyncio.wrap_future(self._loop.call(change))

    async def _beside_rounds(self, function: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._loop.call_while_serving(function))


async def _in_thread(items: Iterator[Any]) -> AsyncIterator[Any]:
    while (item := await asyncio.to_thread(next, items, None)) is not None:
        yield item
