"""Tunes the ingress's garbage collection and GIL switching, and returns freed memory to the system."""

import asyncio
import gc
import sys

import psutil

from engine.host import heap

_SWITCH_SECONDS = 0.0005
_TIDY_SECONDS = 3.0
_TOLERATED_BYTES = 32 << 20
_TOLERATED_BODY_BYTES = 1 << 20


def favour_event_loop() -> None:
    """Tunes the interpreter for low latency. Call it after start-up, in a process that is only an ingress."""
    # The event loop releases the GIL at each system call, and a busy thread then holds it for this long.
    sys.setswitchinterval(_SWITCH_SECONDS)
    heap.limit_kept_memory()
    gc.collect()
    gc.freeze()  # A large body causes several full collections, which would walk every imported object.


class MemoryTrimmer:
    """Collects garbage and trims the heap soon after large requests, which Python and glibc would not."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._tidied = self._resident()
        self._due, self._read_bytes = False, 0

    def request_ended(self, body_bytes: int) -> None:
        self._read_bytes += body_bytes
        if not self._due:
            self._due = True
            asyncio.get_running_loop().call_later(_TIDY_SECONDS, self._check)

    def _check(self) -> None:
        self._due = False
        if (
            self._read_bytes > _TOLERATED_BODY_BYTES
            or abs(self._resident() - self._tidied) > _TOLERATED_BYTES
        ):
            self._read_bytes = 0
            asyncio.get_running_loop().run_in_executor(None, self._tidy)

    def _tidy(self) -> None:
        gc.collect()  # An error's traceback holds the request's body in a reference cycle.
        heap.trim()
        self._tidied = self._resident()

    def _resident(self) -> int:
        return int(self._process.memory_info().rss)
