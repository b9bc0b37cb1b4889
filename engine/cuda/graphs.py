"""Captures work on a GPU as CUDA graphs that share their memory."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from typing import TypeVar

import torch

Result = TypeVar("Result")

# A capture stalls every request for about 100 ms, and saves only the host's time in later calls.
_LATE_CALLS_BEFORE_CAPTURE = 100
_is_recording = ContextVar("is_recording", default=False)


def is_recording() -> bool:
    """Whether the caller's work is for a new graph, in which it cannot replay other graphs."""
    return _is_recording.get()


@contextmanager
def recording() -> Iterator[None]:
    token = _is_recording.set(True)
    try:
        yield
    finally:
        _is_recording.reset(token)


class GraphPool:
    """Graphs of one pool must not run at the same time. The largest should be captured first."""

    def __init__(self) -> None:
        # cuBLAS has a workspace for each stream, which torch may free with any graph captured there. So no
        # other pool shares this stream, in case torch stands in for a kernel.
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    @recording()
    def capture(self, work: Callable[[], Result]) -> tuple["torch.cuda.CUDAGraph", Result]:
        """Runs `work` once, and captures it. Returns the graph, and the result that each replay rewrites."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            work()  # Kernels cannot be compiled during a capture.
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with (
            _gc_paused(),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            result = work()
        return graph, result

    def replayable(self, work: Callable[[], object]) -> Callable[[], None]:
        """Returns a function that does `work`, and as a graph once the GPU has often had to wait for it."""
        late_calls, graph, last_ended = 0, None, torch.cuda.Event()

        def run() -> None:
            nonlocal late_calls, graph
            if graph:
                graph.replay()
            elif late_calls >= _LATE_CALLS_BEFORE_CAPTURE:
                graph, _ = self.capture(work)
            else:
                work()
                late_calls += last_ended.query()  # The GPU finished the last call before this one was queued.
                last_ended.record()

        return run


def replay_seconds(work: Callable[[], object], replays: int = 5) -> float:
    """The least time that the GPU takes for `work`, without the host's time to launch it."""
    graph, _ = GraphPool().capture(work)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for mark in marks:  # Each timed replay is queued while the one before it runs.
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return min(float(first.elapsed_time(second)) for first, second in pairwise(marks)) / 1e3


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Pauses garbage collection, since freeing a dead decoder's graphs would break a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
