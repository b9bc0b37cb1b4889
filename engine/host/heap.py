"""Controls when memory is freed. With a C library other than glibc, the calls to it do nothing."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def limit_kept_memory() -> None:
    """Fixes two thresholds that glibc would raise until each thread kept 64 MiB that `trim` cannot free."""
    with contextlib.suppress(AttributeError, OSError):
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 1 << 20)


def trim() -> None:
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Pauses garbage collection, which takes a fifth of a large import, and exempts the imported objects."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
