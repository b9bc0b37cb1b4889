"""Joins a trainer's NCCL communicator. vLLM makes that without torch's process groups, so we must too."""

import ctypes
import pickletools
import time

import torch
import torch.distributed as dist

_ID_BYTES = 128
_ID_KEY = "broadcast_from/0/0"  # under which the trainer's first rank has put its pickled id in its store
_UINT8, _FLOAT32, _SUM = 1, 7, 0  # from nccl.h
_POLL_SECONDS = 0.001


class _UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_ubyte * _ID_BYTES)]


def unique_id_in(store: "dist.Store") -> bytes:
    """Finds the id's bytes in the pickle, which is never loaded, since loading it could run code."""
    values = [value for _, value, _ in pickletools.genops(store.get(_ID_KEY))]
    if not (found := [each for each in values if isinstance(each, bytes) and len(each) == _ID_BYTES]):
        raise RuntimeError("The trainer's store has no NCCL id.")
    return found[0]


class NcclGroup:
    """A communicator with a stream of its own, on which no wait lasts longer than `seconds`."""

    def __init__(self, unique_id: bytes, rank: int, size: int, device: torch.device, seconds: float) -> None:
        self._library, self._seconds = ctypes.CDLL("libnccl.so.2"), seconds  # Torch has loaded this library.
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._communicator, self._device, self._stream = ctypes.c_void_p(), device, torch.cuda.Stream(device)
        identity = _UniqueId.from_buffer_copy(unique_id)
        with torch.cuda.device(device):
            self._call("ncclCommInitRank", ctypes.byref(self._communicator), size, identity, rank)
        # Every member of one of vLLM's communicators begins with this sum of one number.
        self._collective("ncclAllReduce", torch.empty(1, device=device), _FLOAT32, _SUM)

    def broadcast(self, buffer: torch.Tensor, source: int) -> None:
        self._collective("ncclBroadcast", buffer, _UINT8, source)

    def close(self) -> None:
        with torch.cuda.device(self._device):
            self._library.ncclCommAbort(self._communicator)

    def _collective(self, name: str, tensor: torch.Tensor, dtype: int, argument: int) -> None:
        data, stream = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_void_p(self._stream.cuda_stream)
        with torch.cuda.device(self._device):
            # The tensor's memory may have been in use by work that is still queued on the current stream.
            self._stream.wait_stream(torch.cuda.current_stream())
            self._call(
                name, data, data, ctypes.c_size_t(len(tensor)), dtype, argument, self._communicator, stream
            )
        deadline = time.monotonic() + self._seconds
        while not self._stream.query():  # NCCL itself would wait for a dead trainer for ever.
            if time.monotonic() > deadline:
                raise RuntimeError(f"Nothing has arrived for {self._seconds:.0f} s.")
            time.sleep(_POLL_SECONDS)

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"{name} failed: {self._library.ncclGetErrorString(code).decode()}")
