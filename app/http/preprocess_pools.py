"""The thread pools that parse, render and tokenise requests off the event loop, with a CPU time limit."""

import asyncio
import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from engine.errors import RequestError

T = TypeVar("T")

MAX_BODY_BYTES = 8 << 20
MAX_WAITING_BYTES = 256 << 20  # in each pool
MAX_CPU_SECONDS = 10.0
# Each pool's threads, by its largest body. They are few, as each competes with the event loop for the GIL.
_THREADS = {4 << 10: 2, 32 << 10: 2, 512 << 10: 2, MAX_BODY_BYTES: 1}
_WATCH_SECONDS = 0.25


class PreprocessPools:
    """One thread pool for each range of body sizes, so that a small request never waits behind large ones."""

    def __init__(self) -> None:
        self._pools = {size: ThreadPoolExecutor(count, "preprocess") for size, count in _THREADS.items()}
        self._waiting = dict.fromkeys(_THREADS, 0)

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """Runs `work` for a body of `size` bytes. Started work keeps its time limit if this is cancelled."""
        pool = min(largest for largest in _THREADS if size <= largest)
        if self._waiting[pool] + size > MAX_WAITING_BYTES:
            raise RequestError("The server is busy: too many large requests are waiting to be read.", 429)
        self._waiting[pool] += size
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._pools[pool], _TimedJob(work, loop).run)
        finally:
            self._waiting[pool] -= size


class _CpuTimeExceeded(BaseException):
    """Interrupts a job. It is no `Exception`, so the handlers of a template's errors do not catch it."""


class _TimedJob(Generic[T]):
    """Work that is interrupted after MAX_CPU_SECONDS, since a chat template can take quadratic time."""

    def __init__(self, work: Callable[[], T], loop: asyncio.AbstractEventLoop) -> None:
        self._work, self._loop = work, loop
        self._lock = threading.Lock()  # It keeps an interruption from reaching the thread's next job.
        self._thread: int | None = None
        self._deadline = 0.0

    def run(self) -> T:
        work = self._work
        del self._work  # The timer outlives the job, and must not keep the request's body alive.
        self._thread, self._deadline = threading.get_ident(), time.thread_time() + MAX_CPU_SECONDS
        self._loop.call_soon_threadsafe(self._watch)
        try:
            try:
                return work()
            finally:
                with self._lock:
                    self._thread = None
        except _CpuTimeExceeded:
            raise RequestError(
                f"The request takes more than {MAX_CPU_SECONDS:g} s to turn into a prompt. "
                "Send fewer messages, or smaller tools and schemas."
            ) from None

    def _watch(self) -> None:
        with self._lock:
            if self._thread is None:
                return
            if _cpu_seconds(self._thread) < self._deadline:
                self._loop.call_later(_WATCH_SECONDS, self._watch)
                return
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread), ctypes.py_object(_CpuTimeExceeded)
            )


def _cpu_seconds(thread: int) -> float:
    """A thread's CPU time. It is always 0 on macOS, where one thread cannot read another's clock."""
    clock = getattr(time, "pthread_getcpuclockid", None)
    return time.clock_gettime(clock(thread)) if clock else 0.0
