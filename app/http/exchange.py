"""Wraps the ASGI `receive` and `send` of one request, so that a middleware can end it at any moment."""

import asyncio
from collections import deque

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.http.buffer_budget import BufferBudget, ClientBuffer, Eviction
from app.http.preprocess_pools import MAX_BODY_BYTES
from app.protocol.errors import error_response
from engine.errors import RequestError

MAX_UPLOADING_BYTES = 128 << 20  # The total for all request bodies that are still arriving.
UPLOAD_PATIENCE_SECONDS = 60

# Serve's proxy buffers whatever the ingress sends, however slow the client is. Outrider's middleware in the
# proxy therefore acknowledges the bytes that it has passed on, and the ingress stays at most one window
# ahead. Each side announces support with this key, in the ASGI scope and in the response's start message. The
# key is also the type of the acknowledgements, which Serve carries like messages from the client.
FLOW_CONTROL = "outrider.flow_control"
WINDOW_BYTES = 128 << 10
CHUNK_BYTES = 32 << 10  # The most bytes in one message, and the fewest in one acknowledgement.


def upload_budget() -> BufferBudget:
    return BufferBudget(MAX_UPLOADING_BYTES, UPLOAD_PATIENCE_SECONDS)


class Exchange:
    """One request and its response. With `uploads`, it also limits the body's size and upload time.

    `end` reports a disconnect to the application, which then frees all that the request holds. The error is
    sent in the application's place, unless the response has begun.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send, uploads: BufferBudget | None) -> None:
        self._scope, self._receive, self._send, self._uploads = scope, receive, send, uploads
        self._upload, self._body_bytes = ClientBuffer(self._evict_upload), 0
        self._inserted: deque[Message] = deque()
        self._waits: set[asyncio.Timeout] = set()
        self.started = False  # whether the response has begun
        self._error: RequestError | None = None

    async def run(self, app: ASGIApp) -> None:
        try:
            await app(self._scope, self.receive, self.send)
        finally:
            self._end_upload()
            del self._upload  # Its callback forms a reference cycle, which would keep Serve's queue alive.
        if self._error and not self.started:
            await error_response(self._error, self._scope)(self._scope, self._receive, self._send)

    def end(self, error: RequestError) -> None:
        self._error = self._error or error
        self._end_upload()
        self._wake()

    async def receive(self) -> Message:
        self._begin_upload()
        while not self._error:
            if self._inserted:
                return self._inserted.popleft()
            if message := await self._next_message():
                return message
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if not self._error:
            self.started = True
            await self._send(message)

    def _insert(self, message: Message) -> None:
        """Has the application receive a message that did not come from the client."""
        self._inserted.append(message)
        self._wake()

    async def _next_message(self) -> Message | None:
        """Returns None if `_wake` interrupted the wait, or if the message has ended the exchange."""
        wait = asyncio.timeout(None)
        try:
            async with wait:
                self._waits.add(wait)
                message = await self._receive()
        except TimeoutError:
            if not wait.expired():
                raise
            return None
        finally:
            self._waits.discard(wait)
        if message["type"] == "http.request":
            self._count_body(message)
        return None if self._error else message

    def _wake(self) -> None:
        while self._waits:
            self._waits.pop().reschedule(0)

    def _begin_upload(self) -> None:
        """Runs when the application first reads the body, so that a 401 takes precedence over a 413."""
        if self._uploads and not self._body_bytes:
            announced = Headers(scope=self._scope).get("content-length", "")
            if announced.isdecimal() and int(announced) > MAX_BODY_BYTES:
                self.end(too_large())
            else:
                self._uploads.hold(self._upload, 0)

    def _count_body(self, message: Message) -> None:
        size = len(message.get("body", b""))
        self._body_bytes += size
        if not self._uploads:
            return
        if self._body_bytes > MAX_BODY_BYTES:
            self.end(too_large())
        elif message.get("more_body"):
            self._upload.advance(size)
            self._uploads.hold(self._upload, self._body_bytes)
        else:
            self._end_upload()
            self._uploaded(self._body_bytes)

    def _uploaded(self, size: int) -> None:
        """A hook for subclasses, called when the whole body has arrived."""

    def _end_upload(self) -> None:
        if self._uploads:
            self._uploads.release(self._upload)
            self._uploads = None

    def _evict_upload(self, reason: Eviction) -> None:
        if reason is Eviction.TOO_SLOW:
            self.end(RequestError("The request's body stopped arriving, or came too slowly.", 408))
        else:
            self.end(RequestError("The server is busy: too many large bodies are on their way.", 429))


def too_large() -> RequestError:
    return RequestError(f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", 413)
