"""Gives the memory of tensors back to the system for a while, and keeps the tensors."""

import ctypes
import mmap
from collections.abc import Sequence

import torch


class ReleasedMemory:
    """Frees the tensors' memory. They must not be used until `restore`, which leaves their values undefined.

    On the host they keep their addresses. On a GPU they get new ones, so graphs must be captured again.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        on_gpu = [tensor.untyped_storage() for tensor in tensors if tensor.is_cuda]
        self._sizes = [(storage, storage.nbytes()) for storage in on_gpu]
        for tensor in tensors:
            if tensor.is_cpu and not tensor.is_mkldnn:
                _discard_pages(tensor)
        self._free()

    def restore(self) -> None:
        """Takes all of the memory again, or raises torch's OutOfMemoryError and takes none."""
        try:
            for storage, size in self._sizes:
                if not storage.nbytes():  # Tensors may share a storage.
                    storage.resize_(size)
        except torch.OutOfMemoryError:
            self._free()
            raise

    def _free(self) -> None:
        for storage, _ in self._sizes:
            storage.resize_(0)
        if self._sizes:
            torch.cuda.empty_cache()


def _discard_pages(tensor: torch.Tensor) -> None:
    """Only pages that lie wholly within the tensor are freed. They come back as zeros when next touched."""
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
