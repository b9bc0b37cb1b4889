"""The first rank's channel to a proposer in a draft worker."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from engine.errors import DraftLostError
from engine.logs import logger
from engine.messages import Ask, Proposal
from engine.tree import Tree
from engine.wire.protocol import (
    Attach,
    Attached,
    Expect,
    Failure,
    FromWorker,
    PackedAsks,
    Propose,
    Proposed,
    Release,
    Route,
    decode_from_worker,
)
from engine.wire.sockets import Connection, Listener

_RETRY_SECONDS = 1.0
_CHECK_SECONDS = 0.2  # between two looks at an idle connection; a call finds a break at once


class RemoteProposer:
    """The `ProposerChannel` to a draft worker. After a missed deadline it is unavailable until it replies.

    A broken connection is reopened. The worker then holds none of the requests, and reports them as lost.
    """

    def __init__(self, route: Route, listener: Listener[Any], read_listener: Callable[[], None]) -> None:
        """During a call, a head asks the rank's `listener` for hidden states. `read_listener` answers."""
        self.route, self.info = route, route.info
        self._listener, self._read_listener = listener, read_listener
        self._available, self._check_at = True, 0.0
        self._connect()

    def poll(self) -> bool:
        now = time.monotonic()
        if now >= self._check_at:
            self._check_at = now + _CHECK_SECONDS
            if self._connection.closed:
                self._connect()
            else:
                self._connection.check()
                self._read(0)
        elif not (self._available or self._connection.closed):
            self._read(0)
        return self._available

    def send(self, asks: Sequence[Ask]) -> None:
        self._connection.send(Propose(PackedAsks.of(asks)))

    def receive(self, seconds: float) -> Proposal:
        deadline = time.monotonic() + seconds
        while (proposal := self._read(max(0.0, deadline - time.monotonic()))) is None:
            if self._connection.closed or time.monotonic() >= deadline:
                self._available = False
                raise DraftLostError
            self._read_listener()
        return proposal

    def expect(self, asks: Sequence[Ask], trees: Mapping[str, Tree]) -> None:
        self._connection.send(Expect(PackedAsks.of(asks), trees))

    def release(self, ids: Sequence[str]) -> None:
        self._connection.send(Release(ids))

    def close(self) -> None:
        self._connection.close()

    def _connect(self) -> None:
        own = self._listener.address
        assert self.route.worker
        self._connection: Connection[FromWorker] = Connection(self.route.worker, own.node, decode_from_worker)
        self._connection.send(Attach(self.route.key, own if self.info.reads_states else None))
        self._attaching = not self._available

    def _read(self, seconds: float) -> Proposal | None:
        while message := self._connection.receive(seconds, self._listener):
            if isinstance(message, Proposed):
                self._available = True
                return message.proposal
            if isinstance(message, Failure):
                logger.warning("A draft failed; decoding goes on without it: %s", message.reason)
            elif isinstance(message, Attached) and self._attaching:
                self._available, self._attaching = True, False
        if self._connection.closed:
            self._available, self._check_at = False, time.monotonic() + _RETRY_SECONDS
        return None
