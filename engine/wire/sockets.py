"""The transport between Outrider's processes: ZeroMQ sockets that stay open and deliver messages in order.

Within a node they are IPC files in a folder that only this user can enter. Between nodes they are TCP,
encrypted with CurveZMQ, and a peer must hold the listener's key. A broken connection never reconnects by
itself, since messages may be missing. Its owner is told, and both ends start afresh.

Slowness never breaks a connection. A dead peer does, which the operating system detects, and so do a
dismissal and an unreadable message.
"""

import asyncio
import functools
import math
import os
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import zmq
from zmq.auth.thread import ThreadAuthenticator

from engine.errors import ConfigError
from engine.logs import logger
from engine.messages import WireMessage
from engine.wire.codec import UNREADABLE, encode

T = TypeVar("T")
Peer = bytes

PORTS = range(29600, 29856)  # k8s/base/network-policy.yaml opens these
FRAME_BYTES = 16 << 20  # a longer message is sent as several frames
SILENCE_SECONDS = 8.0  # A machine that acknowledges no packet for this long counts as gone.

_PROBE, _DISMISSAL = b"", b"\xc1"  # control frames; neither is valid msgpack
_TURN_BYTES = 1 << 18  # A listener yields to its event loop after reading this much.
_CURVE_BYTES = 64  # more than encryption adds to a frame
# Plain numbers, since pyzmq's enums take microseconds to combine.
_NOW, _MORE, _READABLE = int(zmq.DONTWAIT), int(zmq.SNDMORE), int(zmq.POLLIN)
_ENDINGS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED


@dataclass(frozen=True, slots=True)
class WireNode:
    id: str
    host: str
    folder: str  # where the node's IPC sockets are created


@dataclass(frozen=True, slots=True)
class Address:
    node: str
    local: str  # the IPC endpoint, for peers on the same node
    remote: str  # the TCP endpoint
    key: bytes = field(repr=False)  # a Curve secret key, made for this listener alone
    pid: int  # of the listener's process


class _SameKey:
    """Admits a peer only if it has proved that it holds the listener's own key."""

    def __init__(self, public: bytes) -> None:
        self._public = public

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self._public


@functools.cache
def _authenticator() -> ThreadAuthenticator:
    authenticator = ThreadAuthenticator(zmq.Context.instance())
    authenticator.start()
    return authenticator


class _Socket:
    def __init__(self, kind: int) -> None:
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
        self._socket = socket
        socket.linger = socket.sndhwm = socket.rcvhwm = 0  # sending never blocks, and never drops
        socket.maxmsgsize = FRAME_BYTES + _CURVE_BYTES
        socket.tcp_keepalive = socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = 1
        socket.tcp_keepalive_cnt = int(SILENCE_SECONDS)
        socket.tcp_maxrt = socket.connect_timeout = int(1000 * SILENCE_SECONDS)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._drain: Callable[[], None] = lambda: None
        self._due = False  # whether a call of `_drain` is already scheduled

    @property
    def closed(self) -> bool:
        return self._socket.closed

    def _readable(self) -> bool:
        return not self._socket.closed and bool(self._socket.get(zmq.EVENTS) & _READABLE)  # type: ignore[operator]

    def _write(self, data: bytes) -> None:
        last = len(data) - len(data) % FRAME_BYTES
        for start in range(0, last, FRAME_BYTES):
            self._socket.send(data[start : start + FRAME_BYTES], _NOW | _MORE)
        self._socket.send(data[last:], _NOW)
        self._recheck()

    def _read(self) -> bytes:
        frames = [self._socket.recv(_NOW)]
        while self._socket.get(zmq.RCVMORE):
            frames.append(self._socket.recv(_NOW))
        return frames[0] if len(frames) == 1 else b"".join(frames)

    def _watch(self, drain: Callable[[], None]) -> None:
        self._loop, self._drain = asyncio.get_running_loop(), drain
        self._loop.add_reader(self._socket.fileno(), drain)
        self._loop.call_soon(drain)

    def _recheck(self) -> None:
        """Schedules a read if messages wait, since any call may clear ZeroMQ's edge-triggered signal."""
        if self._loop and self._readable() and not self._due:
            self._due = True
            self._loop.call_soon(self._drain_again)

    def _drain_again(self) -> None:
        self._due = False
        self._drain()

    def close(self) -> None:
        if not self._socket.closed:
            if self._loop:
                self._loop.remove_reader(self._socket.fileno())
            self._socket.close()


class Listener(_Socket, Generic[T]):
    """A server socket. It receives messages from any number of peers, and replies to each by its id."""

    def __init__(self, node: WireNode, decode: Callable[[bytes], T]) -> None:
        super().__init__(zmq.ROUTER)
        socket, (public, secret) = self._socket, zmq.curve_keypair()
        socket.router_mandatory = True
        local = f"ipc://{os.path.join(tempfile.mkdtemp(prefix='w', dir=node.folder), 'wire')}"
        socket.bind(local)
        # Options hold for the endpoints that are bound after them.
        _authenticator().configure_curve_callback(public.decode(), _SameKey(public))
        socket.curve_server, socket.curve_secretkey, socket.zap_domain = True, secret, public
        socket.ipv6 = ":" in node.host
        host = f"tcp://[{node.host}]" if socket.ipv6 else f"tcp://{node.host}"
        try:
            port = socket.bind_to_random_port(host, PORTS.start, PORTS.stop, max_tries=4 * len(PORTS))
        except zmq.ZMQBindError:
            raise ConfigError(f"No port from {PORTS.start} to {PORTS[-1]} is free on {node.host}.") from None
        self.address = Address(node.id, local, f"{host}:{port}", secret, os.getpid())
        self.bytes_read = 0
        self._decode = decode
        self._dismissed: set[Peer] = set()

    def receive(self, seconds: float = 0) -> tuple[Peer, T] | None:
        """Returns the next message, or None after `seconds`. A peer whose message is invalid is dismissed."""
        while self._readable() or (seconds and self._socket.poll(max(1, int(1000 * seconds)))):
            peer, data, seconds = self._socket.recv(_NOW), self._read(), 0
            self.bytes_read += len(data)
            if peer in self._dismissed:
                continue
            try:
                return peer, self._decode(data)
            except UNREADABLE as error:
                logger.warning("A peer sent a message that cannot be read, and was dismissed: %r", error)
                self.dismiss(peer)
        return None

    def listen(self, handle: Callable[[Peer, T], None]) -> None:
        """Calls `handle` for each message, on the running event loop."""

        def drain() -> None:
            enough = self.bytes_read + _TURN_BYTES
            try:
                while self.bytes_read < enough and (received := self.receive()):
                    handle(*received)
            finally:
                self._recheck()

        self._watch(drain)

    def send(self, peer: Peer, message: WireMessage) -> bool:
        """Returns False if the peer is gone."""
        return peer not in self._dismissed and self._send(peer, encode(message))

    def dismiss(self, peer: Peer) -> None:
        """Tells a peer to close its connection, and ignores its further messages."""
        self._send(peer, _DISMISSAL)
        self._dismissed.add(peer)

    def departed(self, peers: Iterable[Peer]) -> list[Peer]:
        """Returns the peers that are gone or dismissed. ZeroMQ reveals that only on a send."""
        gone = [peer for peer in peers if peer in self._dismissed or not self._send(peer, _PROBE)]
        self._dismissed = {peer for peer in self._dismissed if self._send(peer, _PROBE)}
        return gone

    def _send(self, peer: Peer, data: bytes) -> bool:
        try:
            self._socket.send(peer, _NOW | _MORE)
        except zmq.ZMQError:
            self._recheck()
            return False
        self._write(data)
        return True


class Connection(_Socket, Generic[T]):
    """A client socket to one `Listener`. Once it has closed, for whatever reason, it stays closed."""

    def __init__(self, address: Address, node: str, decode: Callable[[bytes], T]) -> None:
        super().__init__(zmq.DEALER)
        socket, self._decode = self._socket, decode
        socket.reconnect_ivl = -1
        self._monitor = socket.get_monitor_socket(_ENDINGS, f"inproc://monitor-{os.urandom(8).hex()}")
        self._on_close: Callable[[], None] = lambda: None
        if address.node != node:
            socket.curve_secretkey = address.key
            socket.curve_publickey = socket.curve_serverkey = zmq.curve_public(address.key)
            socket.ipv6 = "[" in address.remote
        socket.connect(address.local if address.node == node else address.remote)

    def send(self, message: WireMessage) -> None:
        """Never blocks. A message on a broken connection is lost, and `on_close` reports the break."""
        if not self.closed:
            try:
                self._write(encode(message))
            except zmq.Again:
                self._recheck()

    def receive(self, seconds: float = 0, beside: Listener[Any] | None = None) -> T | None:
        """Returns the next message, or None after `seconds` or if the connection has broken.

        It also returns None as soon as the listener `beside` has a message.
        """
        while self._readable() or (seconds and self._wait(seconds, beside)):
            data = self._read()
            if data == _DISMISSAL:
                self._break()
            elif data != _PROBE:
                try:
                    return self._decode(data)
                except UNREADABLE as error:
                    logger.warning("A message cannot be read, so its connection is closed: %r", error)
                    self._break()
        return None

    def listen(self, handle: Callable[[T], None], on_close: Callable[[], None]) -> None:
        """Calls `handle` for each message on the running event loop, and `on_close` if the socket breaks."""

        def drain() -> None:
            try:
                while (message := self.receive()) is not None:
                    handle(message)
            finally:
                self._recheck()

        def check() -> None:
            if not self.closed and self._monitor.poll(0):
                drain()
                self._break()

        self._on_close = on_close
        self._watch(drain)
        assert self._loop
        self._loop.add_reader(self._monitor.fileno(), check)
        self._loop.call_soon(check)

    def close(self) -> None:
        if not self.closed:
            if self._loop:
                self._loop.remove_reader(self._monitor.fileno())
            self._socket.monitor(None, 0)
            self._monitor.close(0)
            super().close()

    def check(self) -> None:
        """Closes the connection if it has broken, without reading a message."""
        self._wait(0, None)

    def _wait(self, seconds: float, beside: Listener[Any] | None) -> bool:
        if self.closed:
            return False
        sockets: list[Any] = [self._socket, self._monitor, *([beside._socket] if beside else [])]
        ready = zmq.zmq_poll([(each, _READABLE) for each in sockets], math.ceil(1000 * seconds))
        if not self._readable() and any(each is self._monitor for each, _ in ready):
            self._break()
        return self._readable()

    def _break(self) -> None:
        if not self.closed:
            self.close()
            self._on_close()
