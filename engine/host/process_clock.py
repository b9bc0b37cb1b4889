"""Measures a process's own time: wall time, less its waits for a CPU core or for paging.

Stall deadlines use this clock, so that an overloaded machine is not mistaken for a hung process.
"""

import contextlib
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

TICK_SECONDS = 1.0  # how often a watcher calls `lap`
# A longer lap means that the watcher itself was held up, perhaps with the whole machine.
_LONGEST_LAP_SECONDS = 2 * TICK_SECONDS
_COMPUTING_SHARE = 0.5  # of its own time on a core; Ray's housekeeping in an idle process stays below this


@dataclass(frozen=True, slots=True)
class ThreadUsage:
    """What Linux has counted for one thread since it began."""

    state: str  # "R" on a core or in the queue for one, and "D" while it waits for a disk
    running_seconds: float
    queued_seconds: float  # A wait is added only when it ends.
    pages_read: int


@dataclass(frozen=True, slots=True)
class Lap:
    seconds: float  # own time: the process ran, slept or was stopped, but waited for no core or page
    computing: bool = False


class ProcessClock:
    """Counts the own time of a process on this machine. Without /proc it counts wall time."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._read_at, self._threads = time.monotonic(), read_threads(pid)

    def lap(self) -> Lap:
        """Returns the process's own time since the last call."""
        then, before = self._read_at, self._threads
        self._read_at, self._threads = time.monotonic(), read_threads(self._pid)
        return lap_between(before, self._threads, self._read_at - then)


def lap_between(before: Mapping[str, ThreadUsage], after: Mapping[str, ThreadUsage], seconds: float) -> Lap:
    """Subtracts the longest wait of any thread, since the other threads may have been blocked on it."""
    waited = ran = 0.0
    for thread in before.keys() & after.keys():
        old, new = before[thread], after[thread]
        running = new.running_seconds - old.running_seconds
        paging = new.state == "D" and new.pages_read > old.pages_read
        # This also covers a wait that has not ended, and a container that has used up its quota of CPU.
        wanted_to_run = paging or old.state == new.state == "R"
        waited = max(waited, seconds - running if wanted_to_run else new.queued_seconds - old.queued_seconds)
        ran = max(ran, running)
    own = max(0.0, seconds - waited)
    return Lap(min(own, _LONGEST_LAP_SECONDS), ran > _COMPUTING_SHARE * own)


def read_threads(pid: int) -> dict[str, ThreadUsage]:
    threads = {}
    with contextlib.suppress(OSError):  # The process has ended, or this is not Linux.
        for folder in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError, IndexError):  # The thread has ended.
                threads[folder.name] = _read_thread(folder)
    return threads


def _read_thread(folder: Path) -> ThreadUsage:
    fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()  # the fields after the thread's name
    running, queued = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"), 0.0
    with contextlib.suppress(FileNotFoundError):  # Some kernels and sandboxes do not keep this file.
        queued = int((folder / "schedstat").read_bytes().split()[1]) / 1e9
    return ThreadUsage(fields[0].decode(), running, queued, int(fields[9]))
