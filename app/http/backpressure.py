"""Backpressure in the ingress: bounds what slow clients hold, and sends only as the proxy acknowledges."""

import asyncio
from collections.abc import Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.http.buffer_budget import BufferBudget, ClientBuffer
from app.http.exchange import CHUNK_BYTES, FLOW_CONTROL, WINDOW_BYTES, Exchange, upload_budget
from engine.errors import RequestError
from engine.logs import logger

MAX_UNREAD_BYTES = 256 << 20  # The total for all responses whose clients have stopped reading.
# The proxy sees the client's socket and times out first. This timeout matters only if the proxy has died.
_READER_PATIENCE_SECONDS = 600
READER_GRACE_SECONDS = 5

_BACKLOG = "outrider.backlog"


def note_backlog(scope: Scope, size: Callable[[], int]) -> None:
    """Registers a callback for the bytes that a response has queued, so that they count as unread output."""
    scope.get(_BACKLOG, []).append(size)


class ClientFlow:
    """The ingress's middleware that runs each request as an `Exchange`, and tracks those in flight."""

    def __init__(self) -> None:
        self.uploads = upload_budget()
        self.unread = BufferBudget(MAX_UNREAD_BYTES, _READER_PATIENCE_SECONDS, READER_GRACE_SECONDS)
        self._exchanges: set[Exchange] = set()
        self._warned = False

    def middleware(self, app: ASGIApp) -> ASGIApp:
        async def bounded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return await app(scope, receive, send)
            exchange = self._open(scope, receive, send)
            self._exchanges.add(exchange)
            try:
                await exchange.run(app)
            finally:
                self._exchanges.remove(exchange)

        return bounded

    def refuse_unanswered(self, error: RequestError) -> None:
        """Sends `error` to every request whose response has not begun."""
        for exchange in self._exchanges:
            if not exchange.started:
                exchange.end(error)

    def _open(self, scope: Scope, receive: Receive, send: Send) -> Exchange:
        if scope.get(FLOW_CONTROL):
            return _WindowedExchange(scope, receive, send, self.uploads, self.unread)
        if not self._warned:
            self._warned = True
            logger.warning(
                "Serve's proxy runs without Outrider's middleware, so it keeps all the output of a client "
                'that does not read. See "Serve\'s proxy" in docs/operating.md.'
            )
        return Exchange(scope, receive, send, self.uploads)


class _WindowedExchange(Exchange):
    """Pauses the response while the proxy has yet to acknowledge a whole window of it."""

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, uploads: BufferBudget, unread: BufferBudget
    ) -> None:
        super().__init__(scope, receive, send, uploads)
        self._unread, self._in_flight = unread, 0
        self._backlogs: list[Callable[[], int]] = []
        scope[_BACKLOG] = self._backlogs
        # The application and a paused response both call `receive`, and each may get the other's message.
        self._reading = asyncio.Lock()

    async def receive(self) -> Message:
        self._begin_upload()
        await self._read_until(lambda: bool(self._inserted))
        return await super().receive()

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            return await super().send({**message, FLOW_CONTROL: True})
        body = message.get("body", b"")
        for start in range(0, len(body) or 1, CHUNK_BYTES):
            if self._in_flight >= WINDOW_BYTES:
                await self._wait_for_room(len(body))
            piece = body[start : start + CHUNK_BYTES]
            self._in_flight += len(piece)
            more = message.get("more_body", False) or start + CHUNK_BYTES < len(body)
            await super().send({**message, "body": piece, "more_body": more})

    async def _wait_for_room(self, sending: int) -> None:
        def measure() -> None:
            self._unread.hold(hold, sending + sum(size() for size in self._backlogs))

        hold = ClientBuffer(lambda _: self.end(RequestError("The client has stopped reading.", 408)), measure)
        measure()
        try:
            await self._read_until(lambda: self._in_flight < WINDOW_BYTES)
        finally:
            self._unread.release(hold)

    async def _read_until(self, condition: Callable[[], bool]) -> None:
        while not (self._error or condition()):
            async with self._reading:
                if self._error or condition() or not (message := await self._next_message()):
                    continue
                if message["type"] == FLOW_CONTROL:
                    self._in_flight -= message["bytes"]
                elif message["type"] == "http.disconnect":
                    self.end(RequestError("The client has left.", 499))
                else:
                    self._inserted.append(message)
