"""ZeroMQ sockets that stay open, and carry one role's messages in order.

Within a node they are files in a folder that only this user can enter. Between nodes they are TCP,
encrypted with CurveZMQ, and a peer must hold the listener's key. A connection that breaks is never
mended behind its owner's back: messages may be missing, so both ends start afresh.

A connection breaks only when a process or a machine is gone. The kernels find that out between
themselves, so a process that is short of CPU is never taken for dead.
"""

import asyncio
import functools
import os
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import zmq
from zmq.auth.thread import ThreadAuthenticator

from engine.errors import ConfigError
from engine.logs import logger
from engine.messages import Message
from engine.wire.codec import UNREADABLE, Reader, encode

T = TypeVar("T")
Peer = bytes

PORTS = range(29600, 29856)  # k8s/base/network-policy.yaml opens these
FRAME_BYTES = 16 << 20  # a longer message is sent as several frames
SILENCE_SECONDS = 8.0  # after which a machine that acknowledges no packet counts as gone

_PROBE, _DISMISSAL = b"", b"\xc1"  # neither is msgpack
_TURN_BYTES = 1 << 18  # that a listener reads before its event loop may do other work
_CURVE_BYTES = 64  # more than encryption adds to a frame
# Plain numbers, since pyzmq's enums take microseconds to combine.
_NOW, _MORE, _READABLE = int(zmq.DONTWAIT), int(zmq.SNDMORE), int(zmq.POLLIN)
_ENDINGS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED


@dataclass(frozen=True, slots=True)
class Node:
    id: str
    host: str
    folder: str  # for its local sockets


@dataclass(frozen=True, slots=True)
class Address:
    node: str
    local: str
    remote: str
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
        self._due = False  # whether the loop is about to drain it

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
        """The descriptor signals once for each change, and any call on the socket may use that up."""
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
    """Takes messages from any number of peers, and answers each by name."""

    def __init__(self, node: Node, reader: Callable[[bytes], T]) -> None:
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
        self._reader = reader
        self._dismissed: set[Peer] = set()

    def receive(self, seconds: float = 0) -> tuple[Peer, T] | None:
        """The next message, if one comes in time. A peer that sends anything else is dismissed."""
        while self._readable() or (seconds and self._socket.poll(max(1, int(1000 * seconds)))):
            peer, data, seconds = self._socket.recv(_NOW), self._read(), 0
            self.bytes_read += len(data)
            if peer in self._dismissed:
                continue
            try:
                return peer, self._reader(data)
            except UNREADABLE as error:
                logger.warning("A peer sent a message that cannot be read, and was dismissed: %r", error)
                self.dismiss(peer)
        return None

    def listen(self, handle: Callable[[Peer, T], None]) -> None:
        """Hands each message over on the running event loop."""

        def drain() -> None:
            enough = self.bytes_read + _TURN_BYTES
            try:
                while self.bytes_read < enough and (received := self.receive()):
                    handle(*received)
            finally:
                self._recheck()

        self._watch(drain)

    def send(self, peer: Peer, message: Message) -> bool:
        """False if the peer is gone."""
        return peer not in self._dismissed and self._send(peer, encode(message))

    def dismiss(self, peer: Peer) -> None:
        """Closes the peer's connection, and ignores whatever it has yet to say."""
        self._send(peer, _DISMISSAL)
        self._dismissed.add(peer)

    def departed(self, peers: Iterable[Peer]) -> list[Peer]:
        """Those that have gone, or been dismissed. ZeroMQ says so only when a peer is sent something."""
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
    """One peer's end. Once it has closed, for whatever reason, it stays closed."""

    def __init__(self, address: Address, node: str, reader: Reader[T]) -> None:
        super().__init__(zmq.DEALER)
        socket, self._reader = self._socket, reader
        socket.reconnect_ivl = -1
        self._monitor = socket.get_monitor_socket(_ENDINGS, f"inproc://monitor-{os.urandom(8).hex()}")
        self._on_close: Callable[[], None] = lambda: None
        if address.node != node:
            socket.curve_secretkey = address.key
            socket.curve_publickey = socket.curve_serverkey = zmq.curve_public(address.key)
            socket.ipv6 = "[" in address.remote
        socket.connect(address.local if address.node == node else address.remote)

    def send(self, message: Message) -> None:
        """What is sent on a broken connection is lost, which its owner learns when it closes."""
        if not self.closed:
            try:
                self._write(encode(message))
            except zmq.Again:
                self._recheck()

    def receive(self, seconds: float = 0) -> T | None:
        """The next message, if one comes in time and the connection holds."""
        while self._readable() or (seconds and self._wait(seconds)):
            data = self._read()
            if data == _DISMISSAL:
                self._break()
            elif data != _PROBE:
                try:
                    return self._reader(data)
                except UNREADABLE as error:
                    logger.warning("A message cannot be read, so its connection is closed: %r", error)
                    self._break()
        return None

    def listen(self, handle: Callable[[T], None], on_close: Callable[[], None]) -> None:
        """Hands each message over on the running event loop, and calls `on_close` if it breaks."""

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

    def _wait(self, seconds: float) -> bool:
        if self.closed:
            return False
        sockets: list[Any] = [(self._socket, _READABLE), (self._monitor, _READABLE)]
        ready = zmq.zmq_poll(sockets, int(1000 * seconds))
        if ready and not self._readable():
            self._break()
        return self._readable()

    def _break(self) -> None:
        if not self.closed:
            self.close()
            self._on_close()
