"""What the proxy and the ingress hold for slow clients. Sockets are real, and time is simulated."""

import asyncio
import contextlib
import http.client
import io
import json
import socket
from types import SimpleNamespace

import pytest
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from app.http import connections, exchange, proxy
from app.http.backpressure import READER_GRACE_SECONDS, ClientFlow, note_backlog
from app.http.buffer_budget import BufferBudget, ClientBuffer, Eviction
from app.http.connections import BoundedConnection
from app.http.exchange import CHUNK_BYTES, UPLOAD_PATIENCE_SECONDS, WINDOW_BYTES
from app.http.preprocess_pools import MAX_BODY_BYTES
from engine.errors import RequestError
from tests.support.wire import until

CHUNK, MIB = bytes(range(256)) * 40, 1 << 20


class Stack:
    """uvicorn, our two middlewares and an application, joined by queues that are as eager as Serve's."""

    def __init__(self, with_proxy=True):
        self.flow, self.written, self.active = ClientFlow(), 0, 0
        self.ingress_up, self._writers = asyncio.Event(), []
        self.ingress_up.set()
        self._ingress = self.flow.middleware(self._application())
        self.proxy = proxy.ProxyFlow(self._serve, bound_bodies=True) if with_proxy else None

    def _application(self):
        api = FastAPI()

        @api.post("/v1/{name}")
        async def upload(request: Request):
            with contextlib.suppress(ClientDisconnect):
                return len(await request.body())
            return Response(status_code=499)

        @api.get("/stream")
        async def stream(request: Request, chunks: int, backlog: int = 0):
            async def write():
                for _ in range(chunks):
                    self.written += len(CHUNK)
                    yield CHUNK
                    await asyncio.sleep(0)

            note_backlog(request.scope, lambda: backlog)
            return StreamingResponse(write())

        @api.get("/whole")
        async def whole():
            return Response(CHUNK * 300)

        return api

    async def _serve(self, scope, receive, send):
        incoming, outgoing = asyncio.Queue(), asyncio.Queue()

        async def read():
            while (message := await receive())["type"] != "http.disconnect":
                incoming.put_nowait(message)
            replica.cancel()

        async def call():
            await self.ingress_up.wait()
            if scope["path"] != "/v1/dying":
                await self._ingress(dict(scope), incoming.get, outgoing.put)

        self.active += 1
        replica, reading = asyncio.create_task(call()), asyncio.create_task(read())
        replica.add_done_callback(lambda _: outgoing.put_nowait(None))
        while message := await outgoing.get():
            await send(message)
        reading.cancel()
        self.active -= 1

    async def __aenter__(self):
        app = self.proxy or self._serve
        config = uvicorn.Config(app, lifespan="off", interface="asgi3", log_level="critical")
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._server = uvicorn.Server(config)
        self._serving = asyncio.create_task(self._server.serve([self._listener]))
        await until(lambda: self._server.started)
        return self

    async def __aexit__(self, *_):
        for writer in self._writers:
            writer.transport.abort()
        await until(lambda: not (self.active or self.connections))
        assert [ledger.total for ledger in self.ledgers] == [0] * len(self.ledgers)
        self._server.should_exit = True
        await self._serving

    @property
    def connections(self):
        return len(self._server.server_state.connections)

    @property
    def ledgers(self):
        own = [self.flow.uploads, self.flow.unread, BoundedConnection.heads, BoundedConnection.unread]
        return own + ([self.proxy.uploads] if self.proxy else [])

    def pass_seconds(self, seconds):
        for _ in range(seconds):
            for ledger in self.ledgers:
                ledger.tick()

    async def connect(self, data):
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 << 10)
        client.connect(self._listener.getsockname())
        reader, writer = await asyncio.open_connection(sock=client, limit=16 << 10)
        self._writers.append(writer)
        writer.write(data)
        return reader, writer

    async def get(self, path):
        return (await self.connect(f"GET {path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n".encode()))[
            0
        ]

    async def post(self, announced, sent, path="/v1/completions"):
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {announced}\r\n\r\n"
        return await self.connect(head.encode() + bytes(sent))

    async def blocked(self, count=1):
        await until(lambda: len(self.flow.unread._holds) == len(BoundedConnection.unread._holds) == count)


def body_of(received):
    response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: io.BytesIO(received)))
    response.begin()
    return response.read()


async def answer(reader):
    head = (await reader.readuntil(b"\r\n\r\n")).decode()
    length = int(head.partition("content-length: ")[2].split()[0])
    return int(head.split()[1]), json.loads(await reader.readexactly(length))


@pytest.fixture(params=["uvloop", "asyncio"])
def run(request, monkeypatch):
    monkeypatch.setattr("app.http.buffer_budget._TICK_SECONDS", 3600)
    monkeypatch.setitem(uvicorn.config.HTTP_PROTOCOLS, "auto", None)  # so that it is put back
    connections.bound_connections()
    factory = pytest.importorskip(request.param).new_event_loop

    def run(scenario, **options):
        async def main():
            async with asyncio.timeout(100), Stack(**options) as stack:
                await scenario(stack)

        with asyncio.Runner(loop_factory=factory) as runner:
            runner.run(main())

    return run


def test_a_client_that_never_reads_holds_its_stream_back_and_is_then_dropped(run):
    async def scenario(stack):
        await stack.get("/stream?chunks=100000")
        await stack.blocked()
        stack.pass_seconds(connections.READER_PATIENCE_SECONDS - 1)
        await asyncio.sleep(0.1)
        assert (stack.active, stack.written < 4 * WINDOW_BYTES) == (1, True)
        await until(lambda: stack.pass_seconds(1) or not (stack.active or stack.connections))
        assert stack.written < 4 * WINDOW_BYTES

    run(scenario)


@pytest.mark.parametrize("path", ["/stream?chunks=300", "/whole"])
def test_a_slow_reader_gets_every_byte(run, path):
    """It reads about 1 KiB a second, for most of an hour."""

    async def scenario(stack):
        reader, received = await stack.get(path), b""
        while piece := await reader.read(CHUNK_BYTES // 2):
            received += piece
            await asyncio.sleep(0.002)
            stack.pass_seconds(len(piece) >> 10)
        assert body_of(received) == CHUNK * 300

    run(scenario)


def test_stalled_readers_are_bounded_together(run):
    async def scenario(stack):
        small = await stack.get("/stream?chunks=300")
        for _ in range(4):
            await stack.get(f"/stream?chunks=100000&backlog={100 * MIB}")
        await stack.blocked(5)
        stack.pass_seconds(READER_GRACE_SECONDS - 1)
        assert stack.flow.unread.total > 400 * MIB  # They may only be pausing.
        await until(lambda: stack.pass_seconds(1) or stack.flow.unread.total < 256 * MIB)
        assert body_of(await small.read()) == CHUNK * 300

    run(scenario)


@pytest.mark.parametrize("with_proxy", [True, False])
def test_a_body_that_stops_or_drips_gets_408_and_one_that_keeps_coming_is_served(run, with_proxy):
    async def scenario(stack):
        stopped, _ = await stack.post(4 * MIB, 4 * MIB - 1, "/v1/messages")
        dripping, drip = await stack.post(4 * MIB, 4 * MIB - 1000)
        honest, trickle = await stack.post(1000, 0)
        total = 8 * MIB - 1001
        await until(lambda: stack.flow.uploads.total == total)
        for writer in (drip, trickle):
            writer.write(b"a")
        await until(lambda: stack.flow.uploads.total == total + 2)
        stack.pass_seconds(UPLOAD_PATIENCE_SECONDS - 1)
        for writer in (drip, trickle):
            writer.write(b"a")
        await until(lambda: stack.flow.uploads.total == total + 4)
        stack.pass_seconds(UPLOAD_PATIENCE_SECONDS - 1)
        trickle.write(bytes(998))
        answers = [await answer(each) for each in (stopped, dripping, honest)]
        assert [status for status, _ in answers] == [408, 408, 200]
        assert (answers[0][1]["type"], "stopped arriving" in answers[1][1]["error"]["message"]) == (
            "error",
            True,
        )

    run(scenario, with_proxy=with_proxy)


@pytest.mark.parametrize("with_proxy", [True, False])
def test_withheld_bodies_are_bounded_together_and_make_way_for_others(run, monkeypatch, with_proxy):
    monkeypatch.setattr(exchange, "MAX_UPLOADING_BYTES", 3 * MIB)

    async def scenario(stack):
        readers = []
        for count in range(1, 7):
            readers.append((await stack.post(MIB, MIB - 1))[0])
            if count > 3:
                assert (await answer(readers.pop(0)))[0] == 429
            await until(lambda count=count: stack.flow.uploads.total == min(count, 3) * (MIB - 1))
            stack.pass_seconds(1)
        assert await answer((await stack.post(MIB, MIB))[0]) == (200, MIB)

    run(scenario, with_proxy=with_proxy)


def test_the_proxy_bounds_bodies_while_no_ingress_is_up(run, monkeypatch):
    monkeypatch.setattr(proxy, "MAX_UNANSWERED_BYTES", 2 * MIB)

    async def scenario(stack):
        stack.ingress_up.clear()
        waiting = [(await stack.post(size, size))[0] for size in (MIB, MIB, 10)]
        await until(lambda: stack.proxy.unanswered.total() == 2 * MIB + 10)
        assert (await answer((await stack.post(MIB, MIB))[0]))[0] == 429
        assert (await answer((await stack.post(MAX_BODY_BYTES + 1, 0))[0]))[0] == 413
        head = b"POST /other HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n900000\r\n"
        assert (await answer((await stack.connect(head + bytes(9 * MIB)))[0]))[0] == 413
        stack.ingress_up.set()
        assert [await answer(each) for each in waiting] == [(200, MIB), (200, MIB), (200, 10)]
        assert stack.proxy.unanswered.total() == 0

    run(scenario)


def test_a_head_is_bounded_in_size_and_in_time(run):
    async def scenario(stack):
        await stack.connect(b"GET / HTTP/1.1\r\nCookie: " + b"a" * MIB)
        await stack.connect(b"GET /stream?chunks=100000 HTTP/1.1\r\n\r\n" * 100)
        await asyncio.sleep(0.05)
        await until(lambda: not stack.connections)
        await stack.connect(b"")
        _, dripping = await stack.connect(b"GET / HTTP/1.1\r\n")
        await until(lambda: (stack.connections, BoundedConnection.heads.total) == (2, 16))
        stack.pass_seconds(UPLOAD_PATIENCE_SECONDS)
        dripping.write(b"a")
        await until(lambda: (stack.connections, BoundedConnection.heads.total) == (2, 17))
        stack.pass_seconds(1)
        await until(lambda: not stack.connections)

    run(scenario)


def test_a_request_that_waits_for_its_answer_has_no_deadline(run):
    async def scenario(stack):
        stack.ingress_up.clear()
        reader, _ = await stack.post(10, 10)
        await until(lambda: stack.proxy.unanswered.total())
        stack.pass_seconds(3600)
        stack.ingress_up.set()
        assert await answer(reader) == (200, 10)

    run(scenario)


def test_a_request_whose_ingress_dies_or_stops_gets_its_apis_error(run):
    async def scenario(stack):
        status, body = await answer((await stack.post(1, 1, "/v1/dying"))[0])
        assert (status, body["error"]["type"]) == (503, "server_error")
        reader, _ = await stack.post(10, 5, "/v1/messages")
        await until(lambda: stack.flow.uploads.total)
        stack.flow.refuse_unanswered(RequestError("Stopping.", 503))
        status, body = await answer(reader)
        assert (status, body["error"]["type"]) == (503, "overloaded_error")

    run(scenario)


def test_the_hold_with_the_most_bytes_for_the_longest_silence_goes_first():
    async def main():
        ledger, evicted = BufferBudget(capacity=1000, patience=60), []
        for name, size in (("small and old", 10), ("large", 600), ("newer", 300), ("newest", 300)):
            ledger.hold(ClientBuffer(lambda reason, name=name: evicted.append((name, reason))), size)
            ledger.tick()
        assert (evicted, ledger.total) == ([("large", Eviction.NO_ROOM)], 610)

    asyncio.run(main())
