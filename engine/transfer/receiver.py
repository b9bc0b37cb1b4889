"""One rank's end of a weight transfer. It receives a trainer's broadcasts into host memory."""

import math
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from engine.errors import ConfigError
from engine.loader.staged import StagedTensor
from engine.transfer.messages import PATIENCE_SECONDS, TensorSpec, TransferGroup
from engine.transfer.nccl import NcclGroup, unique_id_in
from engine.transfer.packing import chunks


class GlooGroup:
    """The transport for CPUs. The trainer makes its `ProcessGroupGloo` from its store in the same way."""

    def __init__(self, store: "dist.Store", rank: int, size: int, seconds: float) -> None:
        self._group: Any = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=seconds))

    def broadcast(self, buffer: torch.Tensor, source: int) -> None:
        self._group.broadcast(buffer, source).wait()

    def close(self) -> None:
        del self._group


class WeightReceiver:
    """Its calls wait for the trainer, so they run in a thread of their own. They raise only ConfigError."""

    def __init__(self, group: TransferGroup, index: int, device: torch.device) -> None:
        """Joins the group. `index` counts this rank among all of the server's."""
        if group.backend == "nccl" and device.type != "cuda":
            raise ConfigError('NCCL needs GPUs. On CPUs, set weight_transfer_config to {"backend": "gloo"}.')
        self._chunk_bytes, rank, size = group.chunk_bytes, group.rank_offset + index, group.world_size
        self._device = device if group.backend == "nccl" else torch.device("cpu")
        self._group: GlooGroup | NcclGroup | None
        try:
            if group.unique_id:
                self._group = NcclGroup(group.unique_id, rank, size, device, PATIENCE_SECONDS)
                return
            assert group.master
            store = dist.TCPStore(*group.master, size, timeout=timedelta(seconds=PATIENCE_SECONDS))
            if group.backend == "nccl":
                self._group = NcclGroup(unique_id_in(store), rank, size, device, PATIENCE_SECONDS)
            else:
                self._group = GlooGroup(store, rank, size, PATIENCE_SECONDS)
        except (RuntimeError, OSError, ValueError) as error:
            raise ConfigError(f"The trainer's group could not be joined: {_first_line(error)}") from None

    def receive(self, specs: Sequence[TensorSpec], source: int, keeps: bool) -> Iterator[StagedTensor]:
        """Takes part in the broadcasts of these tensors. If it `keeps` them, it yields each when whole."""
        if not self._group:
            raise ConfigError("The trainer's group is broken. Call /init_weight_transfer_engine again.")
        sizes = [math.prod(each.shape) * getattr(torch, each.dtype).itemsize for each in specs]
        try:
            for pieces in chunks(sizes, self._chunk_bytes):
                buffer = torch.empty(
                    pieces[-1].offset + pieces[-1].size, dtype=torch.uint8, device=self._device
                )
                self._group.broadcast(buffer, source)
                for index, start, offset, size in pieces if keeps else ():
                    if not start:
                        whole = torch.empty(sizes[index], dtype=torch.uint8)
                    whole[start : start + size] = buffer[offset : offset + size]
                    if start + size == sizes[index]:
                        spec = specs[index]
                        yield StagedTensor(spec.name, spec.dtype, tuple(spec.shape), whole.numpy())
        except RuntimeError as error:
            self.close()
            raise ConfigError(f"The transfer from the trainer broke off: {_first_line(error)}") from None

    def close(self) -> None:
        group, self._group = self._group, None
        if group:
            group.close()


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]
