"""The first rank's channel to a proposer in a draft worker."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.contracts import ShapedDraft
from engine.errors import DraftLostError
from engine.logs import logger
from engine.messages import Ask, Proposal
from engine.tree import Tree
from engine.tree_shape import TreeShape
from engine.wire.protocol import (
    Advance,
    Attach,
    Attached,
    BeginResident,
    Expect,
    Failure,
    FromWorker,
    Nodes,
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

    is_colocated = False

    def __init__(self, route: Route, listener: Listener[Any], read_listener: Callable[[], None]) -> None:
        """During a call, a head asks the rank's `listener` for hidden states. `read_listener` answers."""
        self.route, self.info = route, route.info
        self._listener, self._read_listener = listener, read_listener
        self._available, self._check_at = True, 0.0
        self._reply: Proposed | Nodes | None = None  # one that `has_reply` has read
        self._connect()

    def poll(self) -> bool:
        now = time.monotonic()
        if now >= self._check_at:
            self._check_at = now + _CHECK_SECONDS
            if self._connection.closed:
                self._connect()
            else:
                self._connection.check()
                if self._connection.closed or not self._unanswered:  # A reply waits for its caller.
                    self._read(0)
        if not (self._available or self._connection.closed):
            self._read(0)
        return self._available

    def send(self, asks: Sequence[Ask]) -> None:
        self._call(Propose(PackedAsks.of(asks)))

    def receive(self, seconds: float) -> Proposal:
        reply = self._await_reply(seconds)
        assert isinstance(reply, Proposed)
        return reply.proposal

    def begin_resident(self, asks: Sequence[Ask], shape: TreeShape, guesses: int) -> None:
        self._requests, self._is_drafting = len(asks), True
        self._call(BeginResident(PackedAsks.of(asks), shape, guesses))

    def advance(self, verdicts: NDArray[np.int32], drafts_now: bool) -> None:
        self._is_drafting = drafts_now
        send = self._call if drafts_now else self._connection.send
        send(Advance(verdicts.tobytes(), drafts_now))

    def draft_ahead(self, verdicts: NDArray[np.int32] | None, verifying: NDArray[np.int32]) -> None:
        self._is_drafting = True
        self._call(Advance(b"" if verdicts is None else verdicts.tobytes(), True, verifying.tobytes()))

    def has_reply(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not (self._reply or self._connection.closed):
            self._reply = self._read(max(0.0, deadline - time.monotonic()))
            if time.monotonic() >= deadline:
                break
            self._read_listener()
        return self._reply is not None

    def receive_nodes(self, seconds: float) -> ShapedDraft | None:
        if not self._is_drafting:
            self._call(Advance(b"", drafts=True))
        reply = self._await_reply(seconds)
        assert isinstance(reply, Nodes)
        if not reply.tokens:
            return None
        return np.frombuffer(reply.tokens, np.int32).reshape(self._requests, -1), reply.passes

    def end_resident(self) -> None:
        """The worker closes the batch at the next call. A draft that is under way will be skipped."""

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
        self._attaching, self._unanswered = not self._available, 0
        self._reply = None

    def _call(self, message: Propose | BeginResident | Advance) -> None:
        self._unanswered, self._reply = self._unanswered + 1, None
        self._connection.send(message)

    def _await_reply(self, seconds: float) -> Proposed | Nodes:
        deadline, reply, self._reply = time.monotonic() + seconds, self._reply, None
        while (reply := reply or self._read(max(0.0, deadline - time.monotonic()))) is None:
            if self._connection.closed or time.monotonic() >= deadline:
                self._available = False
                raise DraftLostError
            self._read_listener()
        return reply

    def _read(self, seconds: float) -> Proposed | Nodes | None:
        """Returns the reply to the latest call, and skips those to earlier calls."""
        while message := self._connection.receive(seconds, self._listener):
            if isinstance(message, Proposed | Nodes):
                self._unanswered -= 1
                if not self._unanswered:
                    self._available = True
                    return message
            elif isinstance(message, Failure):
                logger.warning("A draft failed; decoding goes on without it: %s", message.reason)
            elif isinstance(message, Attached) and self._attaching:
                self._available, self._attaching = True, False
        if self._connection.closed:
            self._available, self._check_at = False, time.monotonic() + _RETRY_SECONDS
        return None
