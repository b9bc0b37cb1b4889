"""Measures time as a process has had it, so that a deadline is not used up by waiting for the machine."""

import contextlib
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

TICK_SECONDS = 1.0  # between two laps
# A longer lap means that the watcher itself was held up, perhaps with the whole machine.
_LONGEST_LAP_SECONDS = 2 * TICK_SECONDS
_COMPUTING_SHARE = 0.5  # of its own time, which Ray's housekeeping in an idle process never reaches


@dataclass(frozen=True, slots=True)
class ThreadUsage:
    """What Linux has counted for one thread since it began."""

    state: str  # "R" on a core or in the queue for one, and "D" while it waits for a disk
    running_seconds: float
    queued_seconds: float  # A wait is added only when it ends.
    pages_read: int


@dataclass(frozen=True, slots=True)
class Lap:
    seconds: float  # in which the process ran, slept or was stopped, but did not wait for a core or a page
    computing: bool = False


class OwnClock:
    """The clock of a process on this machine. Where the system gives no counts, it is the wall clock."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._read_at, self._threads = time.monotonic(), read_threads(pid)

    def lap(self) -> Lap:
        """The time since the last call."""
        then, before = self._read_at, self._threads
        self._read_at, self._threads = time.monotonic(), read_threads(self._pid)
        return lap_between(before, self._threads, self._read_at - then)


def lap_between(before: Mapping[str, ThreadUsage], after: Mapping[str, ThreadUsage], seconds: float) -> Lap:
    """The thread that waited longest decides, since the others may all have been waiting for that one."""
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
    fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()  # those after the thread's name
    running, queued = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"), 0.0
    with contextlib.suppress(FileNotFoundError):  # Some kernels and sandboxes do not keep this file.
        queued = int((folder / "schedstat").read_bytes().split()[1]) / 1e9
    return ThreadUsage(fields[0].decode(), running, queued, int(fields[9]))
