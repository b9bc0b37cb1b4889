"""A heartbeat that shows an actor's event loop advancing, even when it is too busy to answer a call.

The heartbeat is the modification time of a file on the actor's node, so it never queues behind calls.
"""

import asyncio
import contextlib
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from engine.host.process_clock import TICK_SECONDS, Lap, ProcessClock


class Heartbeat:
    """Touches a file as long as the running event loop completes iterations or switches between tasks."""

    def __init__(self, path: Path) -> None:
        self._path, self._loop = path, asyncio.get_running_loop()
        self._iterated, self._task = True, 0
        with contextlib.suppress(OSError):  # On a full disk, the actor serves without a heartbeat.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()

    def start(self) -> None:
        def run() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                while True:
                    time.sleep(TICK_SECONDS)
                    self.check()

        threading.Thread(target=run, name="pulse", daemon=True).start()

    def check(self) -> None:
        """Runs on another thread. A task switch counts too, since one loop iteration can take seconds."""
        task, last_task = id(asyncio.current_task(self._loop)), self._task
        self._task = task
        if self._iterated or task != last_task:
            with contextlib.suppress(OSError):
                os.utime(self._path)
        if self._iterated:
            self._iterated = False
            self._loop.call_soon_threadsafe(self._note_iteration)

    def _note_iteration(self) -> None:
        self._iterated = True


@dataclass(frozen=True, slots=True)
class Observation:
    lap: Lap
    heartbeat: int | None = None  # the heartbeat file's modification time, if the actor has one


def read_heartbeat(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None


async def observe(pid: int, path: Path) -> Observation:
    """Watches a process of this machine for one tick."""
    clock = ProcessClock(pid)
    await asyncio.sleep(TICK_SECONDS)
    return Observation(clock.lap(), read_heartbeat(path))
