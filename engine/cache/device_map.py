"""A `BlockMap` with the copy that kernels read."""

from collections.abc import Sequence

import torch

from engine.cache.block_table import BlockMap
from engine.device.memory import to_device


class DeviceMap(BlockMap):
    def __init__(self, values: Sequence[int], device: torch.device) -> None:
        super().__init__(values)
        self.on_device = to_device(values, device, torch.int32)

    def flush(self) -> None:
        if self.changes:
            blocks, values = to_device(list(self.changes.items()), self.on_device.device, torch.int32).T
            self.on_device[blocks] = values
            self.changes.clear()
