"""The main loop of a target rank or a draft worker: one thread that reads messages and runs the models."""

import gc
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

from engine.host.pauses import pausing
from engine.host.process_clock import TICK_SECONDS, ProcessClock
from engine.logs import logger
from engine.wire.proposer_server import ProposerServer
from engine.wire.protocol import Failure, ReadStates, ToProposer, ToWorker, decode_to_worker
from engine.wire.rank_server import RankServer
from engine.wire.sockets import Listener, Peer, WireNode

T = TypeVar("T")

_CHORES_SECONDS = 0.25
_PAUSE_WAIT_SECONDS = 0.005  # long enough for a router to answer one plan's end with the next plan
_UNWATCHED_SECONDS = 5.0  # Nearly every call has returned by then, so its clock is not read.


class WorkerLoop:
    """Serves a target rank or a draft worker's proposer. Between messages it runs rounds or drafts ahead."""

    def __init__(
        self, node: WireNode, on_failure: Callable[[], None] = lambda: None, has_rank: bool = True
    ) -> None:
        self._has_rank = has_rank
        self._listener, self._on_failure = Listener(node, decode_to_worker), on_failure
        self.address = self._listener.address
        self.proposer_server = ProposerServer(self._listener, node.id)
        self.rank_server = RankServer(self._listener, node.id)
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._chores_at, self._open, self._turns = 0.0, True, 0
        self._thread = threading.Thread(target=self._run, name="models", daemon=True)
        self._thread.start()

    def call(self, function: Callable[[], T]) -> "Future[T]":
        """Runs a function, such as one that loads a model, on the models' thread between two messages."""
        done: Future[T] = Future()
        self._calls.put((function, done))
        return done

    def call_while_serving(self, function: Callable[[], T]) -> "Future[T]":
        """As `call`, but messages are read and rounds are run whenever the function reaches a pause point."""

        def paused() -> T:
            with pausing(lambda: self._serve(_PAUSE_WAIT_SECONDS)):
                return function()

        return self.call(paused)

    def watch(self, seconds: float) -> None:
        """Starts a watchdog that calls `on_failure` if a call takes `seconds` of the process's own time."""

        def watch() -> None:
            while self._open:
                turns = self._turns
                self._thread.join(min(seconds, _UNWATCHED_SECONDS))
                if self._turns != turns:
                    continue
                clock, spent = ProcessClock(os.getpid()), _UNWATCHED_SECONDS
                while self._open and self._turns == turns and spent < seconds:
                    self._thread.join(TICK_SECONDS)
                    spent += clock.lap().seconds
                if self._open and self._turns == turns:
                    logger.error("A model has not returned for %g s", seconds)
                    self._on_failure()

        threading.Thread(target=watch, name="watchdog", daemon=True).start()

    def close(self) -> None:
        self._open = False
        self._thread.join()

    def _run(self) -> None:
        while self._open:
            self._serve(_CHORES_SECONDS)
            if time.monotonic() > self._chores_at:
                with self._reporting(None, None):
                    self._do_chores()
        self.rank_server.runner.connect({})
        self._listener.close()

    def _serve(self, seconds: float) -> bool:
        """Handles one message or does one piece of work. Returns False if there was none within `seconds`."""
        self._turns += 1
        rank, busy = self.rank_server, self.rank_server.runner.busy or self.proposer_server.busy
        received = rank.deferred.popleft() if rank.deferred else None
        peer, message = received or self._listener.receive(0 if busy else seconds) or (None, None)
        with self._reporting(peer or (rank.router if rank.runner.busy else None), message):
            if peer and message:
                self._handle(peer, message)
            elif rank.runner.busy:
                rank.turn()
            elif self.proposer_server.busy:
                self.proposer_server.work_ahead()
        return bool(busy or peer)

    @contextmanager
    def _reporting(self, peer: Peer | None, message: ToWorker | None) -> Iterator[None]:
        """Tells the peer for which the work was done of any error."""
        try:
            yield
        except Exception as error:
            logger.exception("A model failed")
            if peer:
                if peer == self.rank_server.router:
                    self.rank_server.runner.reset()
                self._listener.send(peer, Failure(f"{type(error).__name__}: {error}"))
                self._listener.dismiss(peer)
            if not isinstance(message, ReadStates):  # A failed read leaves the model's state intact.
                self._on_failure()

    def _handle(self, peer: Peer, message: ToWorker) -> None:
        if isinstance(message, ToProposer):
            self.proposer_server.handle(peer, message)
        elif self._has_rank:
            self.rank_server.handle(peer, message)
        else:
            self._listener.dismiss(peer)

    def _do_chores(self) -> None:
        self._chores_at = time.monotonic() + _CHORES_SECONDS
        self.proposer_server.sweep()
        self.rank_server.report_availability()
        while not self._calls.empty():
            function, done = self._calls.get()
            try:
                done.set_result(function())
            except Exception as error:
                done.set_exception(error)
            # A full collection would otherwise walk all of torch's objects in the middle of a round.
            gc.collect()
            gc.freeze()
