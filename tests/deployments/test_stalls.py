"""Which processes count as stalled. Time is given as numbers here, and no cluster runs."""

import asyncio
import os
import signal
import sys
import threading

import pytest

from deployments.supervision.heartbeat import Heartbeat, Observation, read_heartbeat
from deployments.supervision.stalls import LOADING_SECONDS, STALL_SECONDS, StallDetector
from engine.host.process_clock import Lap, ThreadUsage, lap_between, read_threads
from engine.wire import remote_target
from tests.support.server import Process, wait_for

# For each second of the wall clock: a thread's state, its time on a core and in the queue, and pages read.
STOPPED, ASLEEP, SPINNING = ("T", 0, 0, 0), ("S", 0.001, 0.002, 0), ("R", 1, 0, 0)
STARVED, NEVER_SCHEDULED, PAGING = ("R", 0.01, 0.99, 0), ("R", 0, 0, 0), ("D", 0.001, 0, 50)
STARVED_BETWEEN_NAPS, STUCK_ON_DISK = ("S", 0.01, 0.98, 0), ("D", 0, 0, 0)


def ended_after(threads, heartbeat, seconds=STALL_SECONDS):
    """How many seconds a silent process is observed before it is ended. None if 300 are not enough."""

    def usage(now):
        return {
            str(index): ThreadUsage(state, *(rate * now for rate in rates))
            for index, (state, *rates) in enumerate(threads)
        }

    patience = StallDetector(seconds)
    for now in range(1, 300):
        if patience.is_stalled(Observation(lap_between(usage(now - 1), usage(now), 1.0), heartbeat(now))):
            return now
    return None


@pytest.mark.parametrize("thread", [STOPPED, ASLEEP, SPINNING, STUCK_ON_DISK])
def test_a_process_whose_loop_stands_still_is_ended(thread):
    assert ended_after([thread, ASLEEP], lambda now: 7) < STALL_SECONDS


@pytest.mark.parametrize("thread", [STARVED, NEVER_SCHEDULED, PAGING, STARVED_BETWEEN_NAPS])
@pytest.mark.parametrize("heartbeat", [7, None])
def test_time_spent_waiting_for_the_machine_does_not_count(thread, heartbeat):
    assert (ended_after([ASLEEP, thread], lambda now: heartbeat) or 300) > 250


@pytest.mark.parametrize("thread", [SPINNING, STOPPED])
def test_a_process_that_advances_now_and_then_is_never_ended(thread):
    assert ended_after([thread], lambda now: now // 5) is None


def test_a_worker_with_a_model_may_compute_for_a_minute_but_not_sleep():
    assert ended_after([STOPPED], lambda now: None) < STALL_SECONDS
    assert ended_after([ASLEEP], lambda now: None) < STALL_SECONDS
    assert 40 < ended_after([SPINNING, ASLEEP], lambda now: None) <= 60
    assert ended_after([ASLEEP], lambda now: None, LOADING_SECONDS) > 110


def test_a_pause_of_the_whole_machine_counts_for_little():
    threads = {"0": ThreadUsage("S", 1, 1, 1)}
    assert lap_between(threads, threads, 3600).seconds <= 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these counts")
def test_the_kernels_counts_are_read():
    with Process().start(sys.executable, "-c", "while True: pass") as busy:
        pid = busy.process.pid
        wait_for(lambda: read_threads(pid)[str(pid)].running_seconds > 0.2)
        wait_for(lambda: read_threads(pid)[str(pid)].state == "R")
        os.kill(pid, signal.SIGSTOP)
        wait_for(lambda: read_threads(pid)[str(pid)].state == "T")
    assert read_threads(pid) == {}


def test_a_pulse_follows_the_tasks_within_one_turn_and_stops_when_one_hangs(tmp_path):
    path, beats = tmp_path / "heartbeat", []

    async def task(heartbeat, checks):
        """It blocks the loop while another thread looks at it."""
        for _ in range(checks):
            os.utime(path, ns=(0, 0))
            checking = threading.Thread(target=heartbeat.check)
            checking.start()
            checking.join()
            beats.append(read_heartbeat(path) != 0)

    async def main():
        heartbeat = Heartbeat(path)
        await asyncio.gather(task(heartbeat, 1), task(heartbeat, 1), task(heartbeat, 3))
        for _ in range(2):
            await task(heartbeat, 2)
            await asyncio.sleep(0)

    asyncio.run(main())
    assert beats == [True, True, True, False, False, True, False, True, False]


@pytest.mark.parametrize(("own_seconds", "expired"), [(1.0, True), (0.01, False)])
def test_a_pass_is_given_its_time_by_the_clock_of_its_ranks(monkeypatch, own_seconds, expired):
    monkeypatch.setattr(remote_target.ProcessClock, "lap", lambda clock: Lap(own_seconds))

    async def main():
        expiries = []
        deadline = remote_target._RankDeadline([os.getpid()], 60, lambda: expiries.append(True))
        for _ in range(100):
            deadline._tick()
            deadline.cancel()
        return bool(expiries)

    assert asyncio.run(main()) == expired
