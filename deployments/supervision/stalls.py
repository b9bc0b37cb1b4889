"""Finds actors that are alive but make no progress, and kills them so that they are replaced.

A reply proves progress, but an actor that does not reply may just be busy or starved of CPU. Its process is
therefore observed on its own node. Time counts towards a stall only while the process is not waiting for a
core or for paging, and only while its heartbeat has stopped.
"""

import asyncio
import contextlib
import os
import signal
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from deployments import internals
from deployments.placement import this_node
from deployments.supervision import heartbeat
from deployments.supervision.heartbeat import Heartbeat, Observation
from engine.host.process_clock import TICK_SECONDS, Lap
from engine.logs import logger

T = TypeVar("T")

STALL_SECONDS = 8
DRAFT_STALL_SECONDS = 12  # No request waits for a stalled draft, and a replacement is slow to load.
LOADING_SECONDS = 120  # A process answers nothing while it maps a large library from a slow disk.
PING_SECONDS = 2.0
_COMPUTING_SECONDS = 60  # Kernel compilation may hold a model worker's GIL for many seconds.
_UNOBSERVED_SECONDS = 2.0  # Nearly every call returns within this time, so observation starts later.


class StalledError(Exception):
    pass


class StallDetector:
    """Decides from observations of a silent process whether it has stalled."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._spent = _UNOBSERVED_SECONDS
        self._heartbeat: int | None = None

    def is_stalled(self, seen: Observation) -> bool:
        if self._heartbeat is not None and seen.heartbeat != self._heartbeat:
            self._spent = 0.0
        elif seen.heartbeat is None and seen.lap.computing:  # Model workers have no heartbeat.
            self._spent += seen.lap.seconds * min(1.0, self._seconds / _COMPUTING_SECONDS)
        else:
            self._spent += seen.lap.seconds
        self._heartbeat = seen.heartbeat
        return self._spent >= self._seconds


def start_heartbeat(*, for_watchdog: bool = False) -> None:
    """Starts the heartbeat of this actor's running event loop.

    `for_watchdog` registers one of Serve's actors with `run_watchdog`, since no supervisor of ours calls it.
    """
    actor_id = str(ray.get_runtime_context().get_actor_id())
    Heartbeat(_heartbeat_path(actor_id)).start()
    if for_watchdog:
        with contextlib.suppress(OSError):
            (_session_folder() / "watched").mkdir(exist_ok=True)
            (_session_folder() / "watched" / actor_id).touch()


async def await_call(call: "ray.ObjectRef[T]", seconds: int = STALL_SECONDS) -> T:
    """Awaits a call. If its actor makes no progress for `seconds`, kills it and raises StalledError."""

    async def result() -> T:
        return await call

    waiting = asyncio.create_task(result())
    tasks: list[asyncio.Task[Any]] = [waiting]
    try:
        if not (await asyncio.wait(tasks, timeout=_UNOBSERVED_SECONDS))[0]:
            tasks.append(asyncio.create_task(_until_stalled(internals.actor_id_of(call), seconds)))
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if waiting.done():
            return waiting.result()
        tasks[1].result()
        await _kill(internals.actor_id_of(call))
        raise StalledError(f"it made no progress for {seconds} s")
    finally:
        for task in tasks:
            task.cancel()


async def is_responsive(actor: Any, seconds: int = STALL_SECONDS) -> bool:
    try:
        await await_call(internals.echo(actor), seconds)
    except (StalledError, ray.exceptions.RayError):
        return False
    return True


async def await_long_call(actors: Sequence[Any], call: Awaitable[T], seconds: int = STALL_SECONDS) -> T:
    """Awaits a call of any length, but raises StalledError if one of `actors` stalls meanwhile."""
    waiting = asyncio.ensure_future(call)
    try:
        while not (await asyncio.wait([waiting], timeout=PING_SECONDS))[0]:
            with contextlib.suppress(ray.exceptions.RayError):  # `call` reports an actor's death.
                await asyncio.gather(*(await_call(internals.echo(actor), seconds) for actor in actors))
        return waiting.result()
    finally:
        waiting.cancel()


async def run_watchdog() -> None:
    """Kills Serve's actors on this node when they stall. Serve's health checks only look for replies."""
    folder, watchers = _session_folder() / "watched", dict[Path, asyncio.Task[None]]()
    while True:
        watchers = {entry: task for entry, task in watchers.items() if not task.done()}
        for entry in set(folder.glob("*")) - watchers.keys():
            watchers[entry] = asyncio.create_task(_watch(entry))
        await asyncio.sleep(PING_SECONDS)


async def _watch(entry: Path) -> None:
    """Watches one actor's heartbeat until the actor exits, or stalls and is killed."""
    actor_id = entry.name
    path = _heartbeat_path(actor_id)
    while (before := heartbeat.read_heartbeat(path)) is not None:
        await asyncio.sleep(_UNOBSERVED_SECONDS)
        if heartbeat.read_heartbeat(path) != before:
            continue
        if (record := await _find(actor_id)) is None:
            break
        detector, seen = StallDetector(STALL_SECONDS), await heartbeat.observe(record.pid, path)
        while seen.heartbeat == before and not detector.is_stalled(seen):
            seen = await heartbeat.observe(record.pid, path)
        if seen.heartbeat == before and await _kill(actor_id):
            logger.warning("%s has stalled, and is replaced.", record.name)
            break
    entry.unlink(missing_ok=True)
    path.unlink(missing_ok=True)


async def _until_stalled(actor_id: str, seconds: int) -> None:
    detector = StallDetector(seconds)
    record: internals.ActorRecord | None = None
    while True:
        record = record or await _find(actor_id)
        if detector.is_stalled(await _observe(actor_id, record)):
            return


async def _find(actor_id: str) -> internals.ActorRecord | None:
    return await asyncio.to_thread(internals.actor_record, actor_id)


async def _observe(actor_id: str, record: internals.ActorRecord | None) -> Observation:
    if record and record.node == ray.get_runtime_context().get_node_id():
        return await heartbeat.observe(record.pid, _heartbeat_path(actor_id))
    if record:
        with contextlib.suppress(ray.exceptions.RayError):
            return await _run_on_node(record.node, _observe_here, record.pid, actor_id)
    await asyncio.sleep(TICK_SECONDS)  # With no process to observe, wall-clock time counts.
    return Observation(Lap(TICK_SECONDS))


async def _kill(actor_id: str) -> bool:
    """Sends SIGKILL, since `ray.kill` would wait five seconds. False if the actor was already gone."""
    if (record := await _find(actor_id)) is None:
        return False
    with contextlib.suppress(OSError, ray.exceptions.RayError):
        if record.node == ray.get_runtime_context().get_node_id():
            _kill_here(record.pid)
        else:
            await _run_on_node(record.node, _kill_here, record.pid)
    return True


async def _run_on_node(node: str, function: Callable[..., T], *args: Any) -> T:
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    task: Any = ray.remote(function).options(num_cpus=0, max_retries=0, scheduling_strategy=there)
    result: T = await task.remote(*args)
    return result


def _observe_here(pid: int, actor_id: str) -> Observation:
    """Wraps `observe`, since a Ray task cannot be a coroutine."""
    return asyncio.run(heartbeat.observe(pid, _heartbeat_path(actor_id)))


def _kill_here(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)


def _heartbeat_path(actor_id: str) -> Path:
    return _session_folder() / "pulses" / actor_id


def _session_folder() -> Path:
    return Path(this_node().folder)
