"""Bounds the memory that Serve's proxy holds for a connection, below the level of ASGI middleware.

That memory is a request's head (request line and headers) while it arrives, and output that the socket has
not accepted. Only this file extends uvicorn's HTTP protocol class, for which Serve has no option.
"""

import contextlib
import socket
import struct
from typing import Any, ClassVar

import uvicorn.config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from app.http.backpressure import MAX_UNREAD_BYTES, READER_GRACE_SECONDS
from app.http.buffer_budget import BufferBudget, ClientBuffer
from app.http.exchange import UPLOAD_PATIENCE_SECONDS, WINDOW_BYTES

MAX_HEAD_BYTES = 64 << 10
_MAX_ALL_HEADS_BYTES = 64 << 20
_MAX_PIPELINED = 16  # The most requests that may queue behind the running one on a connection.
READER_PATIENCE_SECONDS = 120
# By default the kernel buffers megabytes, which hides a slow reader's progress until a third has drained.
_KERNEL_UNSENT_BYTES = 64 << 10


def bound_connections() -> None:
    """Applies to the uvicorn servers that this process starts from now on."""
    uvicorn.config.HTTP_PROTOCOLS["auto"] = f"{__name__}:{BoundedConnection.__name__}"


class BoundedConnection(HttpToolsProtocol):
    """uvicorn's HTTP connection, which aborts a client that sends headers or reads output too slowly."""

    heads: ClassVar[BufferBudget] = BufferBudget(_MAX_ALL_HEADS_BYTES, UPLOAD_PATIENCE_SECONDS)
    unread: ClassVar[BufferBudget] = BufferBudget(
        MAX_UNREAD_BYTES, READER_PATIENCE_SECONDS, READER_GRACE_SECONDS
    )

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._socket: socket.socket = transport.get_extra_info("socket")
        self._unanswered: list[Any] = []
        self._head, self._head_bytes = ClientBuffer(lambda _: self._abort()), 0
        self._output = ClientBuffer(lambda _: self._abort(), self._measure_output)
        transport.set_write_buffer_limits(0)  # so that `pause_writing` is called for any byte that waits
        with contextlib.suppress(AttributeError, OSError):  # Not every system has this option.
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _KERNEL_UNSENT_BYTES)
        self.heads.hold(self._head, 0)

    def connection_lost(self, exc: Exception | None) -> None:
        self._release()
        if self.pipeline:  # uvicorn reports the disconnect only to the newest request, not the running one.
            for cycle in self._unanswered:
                cycle.disconnected = True
                cycle.message_event.set()
        super().connection_lost(exc)

    def handle_websocket_upgrade(self) -> None:
        self._release()  # Another protocol object takes the connection over.
        super().handle_websocket_upgrade()

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self.transport.get_protocol() is not self:
            return
        serving = self.cycle is not None and not self.cycle.response_complete
        if len(self.pipeline) > _MAX_PIPELINED or (serving and self._head_bytes > MAX_HEAD_BYTES):
            self._abort()
        elif self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response(f"The request's headers are larger than {MAX_HEAD_BYTES >> 10} KiB.")
        elif self._head_bytes or not serving:  # Any byte cancels uvicorn's own timer for idle connections.
            self.heads.hold(self._head, self._head_bytes)

    def on_headers_complete(self) -> None:
        self._end_head()
        if len(self.pipeline) > _MAX_PIPELINED:
            raise ConnectionAbortedError  # The parser stops, and uvicorn closes the connection.
        super().on_headers_complete()
        cycles = [*self._unanswered, self.cycle]
        self._unanswered = [cycle for cycle in cycles if cycle and not cycle.response_complete]

    def on_body(self, body: bytes) -> None:
        self._end_head()
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._end_head()
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._measure_output()

    def resume_writing(self) -> None:
        super().resume_writing()
        self.unread.release(self._output)

    def _end_head(self) -> None:
        self._head_bytes = 0
        self.heads.release(self._head)

    def _measure_output(self) -> None:
        size = self.transport.get_write_buffer_size() + WINDOW_BYTES  # Serve may queue one more window.
        self._output.advance(max(0, self._output.size - size))
        self.unread.hold(self._output, size)

    def _release(self) -> None:
        self.heads.release(self._head)
        self.unread.release(self._output)

    def _abort(self) -> None:
        """Resets the connection. A normal close would keep the buffers until the client has read them."""
        with contextlib.suppress(AttributeError, OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.transport.abort()
