"""How an actor shows that its event loop advances, when it is too busy to answer a call.

The sign is the time stamp of a file on its node, so it waits in none of the queues that calls wait in.
"""

import asyncio
import contextlib
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from engine.own_time import TICK_SECONDS, Lap, OwnClock


class Pulse:
    """Touches a file for as long as the running event loop turns, or moves from task to task."""

    def __init__(self, path: Path) -> None:
        self._path, self._loop = path, asyncio.get_running_loop()
        self._turned, self._task = True, 0
        with contextlib.suppress(OSError):  # On a full disk, the actor serves without a pulse.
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
        """Runs on another thread. One turn of a loop with thousands of ready tasks can take many seconds."""
        task, last_task = id(asyncio.current_task(self._loop)), self._task
        self._task = task
        if self._turned or task != last_task:
            with contextlib.suppress(OSError):
                os.utime(self._path)
        if self._turned:
            self._turned = False
            self._loop.call_soon_threadsafe(self._note_turn)

    def _note_turn(self) -> None:
        self._turned = True


@dataclass(frozen=True, slots=True)
class Observation:
    lap: Lap
    pulse: int | None = None  # the file's time stamp, if the actor keeps one


def read_pulse(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None


async def observe(pid: int, path: Path) -> Observation:
    """Watches a process of this machine for one tick."""
    clock = OwnClock(pid)
    await asyncio.sleep(TICK_SECONDS)
    return Observation(clock.lap(), read_pulse(path))
