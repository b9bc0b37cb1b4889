"""Carries out the admin routes on every replica, one change at a time."""

import asyncio
import contextlib
import pickle
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from typing import Any

import ray
from msgspec import structs

from deployments import internals
from deployments.placement import unwrap_config_error
from deployments.resolved import ResolvedConfig
from deployments.target.staging import WEIGHTS_LOST, Staged, StagedAdapter, StagedWeights, staged_by
from engine.errors import ConfigError, RequestError
from engine.logs import logger
from engine.serving_state import LoraAdapter, PauseMode, ServingState, SleepTag, WeightsVersion, short_digest


class ServerControl:
    """Owns the `ServingState` and what is staged, and sends both to each router, which changes its ranks.

    A change is checked on every rank before the state takes it in, so a refused one leaves all as it was.
    """

    def __init__(self, resolved: ResolvedConfig, ranks: Callable[[], list[Any]]) -> None:
        """`ranks` returns the actors of all the ranks that have started."""
        self._resolved, self._ranks, self._routers = resolved, ranks, set[Any]()
        self._store = internals.ClusterStore(f"{resolved.instance}/control")
        files = resolved.spec.weights
        self.state = ServingState(weights=WeightsVersion(files.fingerprint if files else ""))
        self.staged = Staged()
        if stored := self._store.get("state"):  # An earlier Target deployment has died, and its ranks too.
            state, self.staged = pickle.loads(stored)
            self.state = structs.replace(state, sequence=state.sequence + 1, transition="")

    async def enrol(self, router: Any) -> None:
        """Brings a new router and its ranks up to date. No ingress may know its address before that."""
        if router not in self._routers:
            self._routers.add(router)
            await self._send(router)

    async def forget_weights(self) -> None:
        """Lets ranks start on the original weights, which serve nobody, so that an update can be sent."""
        logger.error(WEIGHTS_LOST)
        await self._publish(replace(self.staged, weights=None), outage=WEIGHTS_LOST)

    async def pause(self, mode: PauseMode, clear_cache: bool) -> None:
        if mode == "wait":
            await self._drain()
        epochs = self._next_epochs() if clear_cache else {}
        await self._publish(pause_mode=mode, transition="", **epochs)

    async def resume(self) -> None:
        await self._publish(pause_mode=None)

    async def reset_prefix_cache(self, running_too: bool) -> None:
        await self._publish(**self._next_epochs(running_too))

    async def sleep(self, level: int, mode: PauseMode) -> None:
        if self.state.sleep_mode:
            return
        if mode == "wait":
            await self._drain()
        asleep = frozenset(("weights", "kv_cache") if level else ("scheduling",))
        await self._publish(sleep_mode=mode, asleep=asleep, transition="")
        if level:  # Every router has now halted.
            await self._publish(sleep_level=level, **self._next_epochs())

    async def wake_up(self, tags: Sequence[SleepTag]) -> None:
        """The ranks take their memory back only with the last tag, so an update in between is loaded once."""
        level = self.state.sleep_level
        if tags and (asleep := self.state.asleep.difference(tags)):
            return await self._publish(asleep=asleep)
        try:
            await self._publish(sleep_level=0)
        except ConfigError as error:
            await self._publish(sleep_level=level)
            raise ConfigError(f"The server stays asleep. {error}") from None
        await self._publish(sleep_mode=None, asleep=frozenset())

    async def set_weight_version(self, version: str) -> None:
        await self._publish(weight_version=version)

    async def update_from_disk(self, path: str, version: str | None) -> None:
        call = self.ranks()[0].produce.remote("read_weights", path)
        tensors, (files, quantization) = await unwrap_config_error(staged_by(call))
        await self.update(StagedWeights(uuid.uuid4().hex, path, tensors, files, quantization), version)

    async def update(self, weights: StagedWeights, version: str | None) -> None:
        """Returns when no replica will serve another token with the old weights."""
        try:
            differences = await self.on_ranks("prepare_weights", weights)
        except (ConfigError, ray.exceptions.RayError):
            with contextlib.suppress(ray.exceptions.RayError):
                await self.on_ranks("discard_prepared")
            raise
        await self._drain()
        async with self.frozen():
            state, named = self.state, self._version_of(weights, differences)
            await self._publish(
                replace(self.staged, weights=weights),
                weights=named,
                weight_version=version or state.weight_version,
                cache_epoch=state.cache_epoch + (named != state.weights),
                outage=None,
            )
        logger.info("The weights are now those of %r.", weights.name)

    async def load_adapter(self, name: str, path: str, may_replace: bool = False) -> None:
        if self.state.adapter(name) and not may_replace:
            raise RequestError(
                f"The adapter {name!r} has already been loaded. Set load_inplace to replace it."
            )
        call = self.ranks()[0].produce.remote("read_adapter", path)
        objects, adapter_id = await unwrap_config_error(staged_by(call))
        await self.on_ranks("add_adapter", staged := StagedAdapter(adapter_id, path, objects))
        others = [each for each in self.state.adapters if each.name != name]
        await self._list_adapters([*others, LoraAdapter(name, path, adapter_id)], staged)

    async def unload_adapter(self, name: str) -> None:
        """Requests that have begun finish with it."""
        if not self.state.adapter(name):
            raise RequestError(f"The adapter {name!r} is not loaded.", 404, "lora_name")
        await self._list_adapters([each for each in self.state.adapters if each.name != name])

    @contextlib.asynccontextmanager
    async def frozen(self) -> AsyncIterator[None]:
        """No round runs within this context."""
        try:
            await self._publish(transition="frozen")
            yield
        finally:
            await self._publish(transition="")

    def ranks(self) -> list[Any]:
        if not (ranks := self._ranks()):
            raise RequestError("No target is ready.", 503)
        return ranks

    async def on_ranks(self, method: str, *arguments: Any) -> list[Any]:
        calls = [unwrap_config_error(rank.admin.remote(method, *arguments)) for rank in self.ranks()]
        return raise_first(await asyncio.gather(*calls, return_exceptions=True))

    def _version_of(self, weights: StagedWeights, differences: Sequence[bool | None]) -> WeightsVersion:
        """Files give the fingerprint that a server started on them would have."""
        old, files = self.state.weights, weights.files and weights.files.weights
        fingerprint = files.fingerprint if files else weights.key
        if not (self.state.outage or any(differences)) and (
            None not in differences or fingerprint == old.fingerprint
        ):
            return old
        if fingerprint == old.fingerprint and any(differences):  # Large files are identified only by samples.
            fingerprint = short_digest(fingerprint, weights.key)
        return WeightsVersion(fingerprint, old.lineage if self.state.keeps_requests else weights.key)

    async def _list_adapters(self, adapters: Sequence[LoraAdapter], *new: StagedAdapter) -> None:
        known = {**self.staged.adapters, **{each.id: each for each in new}}
        staged = replace(self.staged, adapters={each.id: known[each.id] for each in adapters})
        await self._publish(staged, adapters=tuple(adapters))

    def _next_epochs(self, running_too: bool = True) -> dict[str, Any]:
        return {"cache_epoch": self.state.cache_epoch + 1, "kv_epoch": self.state.kv_epoch + running_too}

    async def _drain(self) -> None:
        """Holds new requests, and waits for the others. Those that a pause has kept are not waited for."""
        drained: set[Any] = set()
        # A router that starts meanwhile may be given the requests of one that has died.
        while not self.state.is_frozen and not (drained and self._routers <= drained):
            drained = {*self._routers, None}
            await self._publish(transition="draining")

    async def _publish(self, staged: Staged | None = None, **changes: Any) -> None:
        """Returns when every router has complied."""
        self.state = structs.replace(self.state, sequence=self.state.sequence + 1, **changes)
        self.staged = staged or self.staged
        self._store["state"] = pickle.dumps((self.state, self.staged.without_objects()))
        raise_first(await asyncio.gather(*map(self._send, list(self._routers)), return_exceptions=True))

    async def _send(self, router: Any) -> None:
        try:
            await unwrap_config_error(router.apply.remote(self.state, self.staged))
        except ray.exceptions.RayActorError:
            ray.kill(router)  # One that is only out of reach must not serve on. Its successor is enrolled.
            self._routers.discard(router)


def raise_first(outcomes: Sequence[Any]) -> list[Any]:
    """Takes the outcomes of calls that have all ended, and raises the first that is an error."""
    if error := next((each for each in outcomes if isinstance(each, BaseException)), None):
        raise error
    return list(outcomes)
