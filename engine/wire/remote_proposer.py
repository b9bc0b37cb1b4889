"""The router's channel to a proposer in another process."""

import asyncio
from collections.abc import Awaitable, Mapping, Sequence

from engine.errors import DraftLostError
from engine.logs import logger
from engine.messages import Ask, Proposal, ProposerInfo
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
    decode_from_worker,
)
from engine.wire.sockets import Address, Connection

_RETRY_SECONDS = 1.0


class RemoteProposer:
    """The `ProposerChannel` to a draft worker. After a missed deadline it is unavailable until it replies.

    A broken connection is reopened. The worker then holds none of the requests, and reports them as lost.
    """

    def __init__(self, address: Address, node: str, info: ProposerInfo, attach: Attach) -> None:
        self.info, self.available = info, True
        self._address, self._node, self._attach = address, node, attach
        self._loop = asyncio.get_running_loop()
        self._call: asyncio.Future[Proposal | None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._connect()

    def propose(self, asks: Sequence[Ask], deadline: float) -> Awaitable[Proposal]:
        self._connection.send(Propose(PackedAsks.of(asks)))
        self._call = self._loop.create_future()
        self._timer = self._loop.call_later(deadline, self._give_up)
        return self._await(self._call)

    def expect(self, asks: Sequence[Ask], trees: Mapping[str, Tree]) -> None:
        self._connection.send(Expect(PackedAsks.of(asks), trees))

    def release(self, ids: Sequence[str]) -> None:
        self._connection.send(Release(ids))

    def close(self) -> None:
        self._connection.close()
        self._give_up()

    async def _await(self, call: "asyncio.Future[Proposal | None]") -> Proposal:
        if (proposal := await call) is None:
            raise DraftLostError
        return proposal

    def _connect(self) -> None:
        self._connection: Connection[FromWorker] = Connection(self._address, self._node, decode_from_worker)
        self._connection.listen(self._receive, self._reconnect)
        self._connection.send(self._attach)

    def _receive(self, message: FromWorker) -> None:
        if isinstance(message, Failure):
            logger.warning("A draft failed; decoding goes on without it: %s", message.reason)
        elif isinstance(message, Proposed):
            self.available = True
            self._answer(message.proposal)
        elif isinstance(message, Attached) and self._timer is None:
            self.available = True

    def _reconnect(self) -> None:
        self._give_up()
        self._timer = self._loop.call_later(_RETRY_SECONDS, self._retry)

    def _retry(self) -> None:
        self._timer = None
        self._connect()

    def _give_up(self) -> None:
        self.available = False
        self._answer(None)

    def _answer(self, proposal: Proposal | None) -> None:
        if self._timer:
            self._timer.cancel()
        if self._call and not self._call.done():
            self._call.set_result(proposal)
        self._call = self._timer = None
