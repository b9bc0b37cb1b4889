"""Keeps one rank's weights as the admin routes want them: updated, asleep or awake."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from engine.device.sleep import ReleasedMemory
from engine.errors import ConfigError
from engine.host import heap
from engine.native.loading import ModelLoader, WeightSource
from engine.native.target import NativeTarget
from engine.native.weight_update import WeightUpdater


@dataclass(frozen=True, slots=True)
class _Prepared:
    key: str
    values: Iterable[torch.Tensor]
    source: WeightSource


class LiveWeights:
    """Its methods run on the models' thread. Only `prepare` may run between the rounds of requests."""

    def __init__(
        self, target: NativeTarget, new_loader: Callable[[], ModelLoader], key: str, source: WeightSource
    ) -> None:
        """`key` names the weights that the target has loaded from `source`."""
        self._target, self._new_loader = target, new_loader
        self._updater = WeightUpdater(target.decoder.weights)
        self.key, self._source = key, source
        self._prepared: _Prepared | None = None
        self._level = 0  # of the sleep
        self._released: ReleasedMemory | None = None
        self._on_host: Iterable[torch.Tensor] = ()  # what to copy into the weights on waking
        self._has_values = True  # whether the weights' memory keeps their values during the sleep

    def prepare(self, key: str, source: WeightSource) -> bool | None:
        """Checks and lays out an update. Returns whether it changes anything, or None if that is unknown."""
        self.discard_prepared()
        values, differs = self._values(source, is_awake=not self._level)
        self._prepared = _Prepared(key, values, source)
        return None if self._level else differs

    def discard_prepared(self) -> None:
        self._prepared = None

    def update(self, key: str, source: WeightSource) -> None:
        """Switches to these weights, at once or on waking. No request may be in a pass."""
        if key == self.key:
            return
        if not (self._prepared and self._prepared.key == key):
            self.prepare(key, source)
        prepared, self._prepared = self._prepared, None
        assert prepared
        if self._level:
            self._on_host = prepared.values
        else:
            self._updater.commit(prepared.values)
        self.key, self._source = key, source
        del prepared
        heap.trim()

    def set_sleep_level(self, level: int) -> None:
        """Level 0 wakes the rank. If that fails, it raises ConfigError and the rank stays asleep."""
        if level == self._level:
            return
        if not level:
            self._wake()
        elif not self._level:
            self._sleep(level)
        self._level = level

    @torch.inference_mode()
    def _sleep(self, level: int) -> None:
        weights, decoder = self._updater.tensors, self._target.decoder
        self._target.forget_graphs()
        self._has_values = level == 1 and decoder.device.type == "cpu"  # The weights are on the host already.
        if level == 1 and not self._has_values:
            self._on_host = [tensor.cpu() for tensor in weights]
        self._released = ReleasedMemory(
            [*decoder.cache.large_tensors, *([] if self._has_values else _dense(weights))]
        )

    @torch.inference_mode()
    def _wake(self) -> None:
        assert self._released
        if not (self._on_host or self._has_values):
            self._on_host = self._values(self._source, is_awake=False)[0]
        try:
            self._released.restore()
        except torch.OutOfMemoryError:
            raise ConfigError("Another process holds the GPU memory that the target had.") from None
        if self._on_host:
            self._updater.commit(self._on_host)
        if self._target.decoder.device.type != "cpu":  # Attention reads past a text's end, and masks that.
            for tensor in self._target.decoder.cache.large_tensors:
                tensor.zero_()
        self._released, self._on_host = None, ()
        heap.trim()

    def _values(self, source: WeightSource, is_awake: bool) -> tuple[Iterable[torch.Tensor], bool]:
        try:
            with source(self._new_loader()) as loader:
                # To lay the weights out a second time is quicker than to find memory for a third copy.
                rereads = is_awake and loader.is_in_memory
                kept, differs = self._updater.prepare(loader, compares=is_awake, keeps=not rereads)
            return self._updater.values(loader) if rereads else kept, differs
        except torch.OutOfMemoryError:
            raise ConfigError(
                "The GPU has no room to lay out one more layer. Lower gpu_memory_utilization."
            ) from None


def _dense(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """On the host, the bytes of a strided tensor may lie between those of another."""
    return [tensor for tensor in tensors if tensor.is_cuda or tensor.is_contiguous()]
