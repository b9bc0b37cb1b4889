"""Handles a POST: receives the body, preprocesses it in a thread, and generates until the client leaves."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import aclosing
from typing import Any, get_type_hints

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from app.api.reply import Reply
from app.api.service import ApiService
from app.api.stream_throttle import StreamThrottle
from app.http.backpressure import note_backlog
from app.http.exchange import too_large
from app.http.preprocess_pools import MAX_BODY_BYTES
from app.protocol.body_parsing import read_body

JSON = "application/json"
_EVENTS = "text/event-stream"
_CLIENT_LEFT = 499


class BodyRoute(APIRoute):
    """A route that parses its `body`, whatever the content type, and runs its endpoint in `PreprocessPools`.

    FastAPI's own route class would parse and validate on the event loop.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        kind = get_type_hints(self.endpoint).get("body")
        if kind is None:
            return super().get_route_handler()

        async def handle(request: Request) -> Response:
            def prepare() -> Any:
                return state.preprocess_pools.run(size, lambda: self.endpoint(read_body(unread.pop(), kind)))

            state = request.app.state
            try:
                unread = [await _received(request)]  # It is popped, so that the response does not keep it.
            except ClientDisconnect:
                state.trimmer.request_ended(0)
                return Response(status_code=_CLIENT_LEFT)
            size = len(unread[0])
            return _CancelOnDisconnect(prepare, lambda: state.trimmer.request_ended(size))

        return handle


async def _received(request: Request) -> bytes:
    pieces, size = [], 0
    async for piece in request.stream():
        pieces.append(piece)
        if (size := size + len(piece)) > MAX_BODY_BYTES:
            raise too_large()
    return b"".join(pieces)


class _CancelOnDisconnect(Response):
    """Prepares a response and sends it, and cancels either step if the client disconnects."""

    def __init__(self, prepare: Callable[[], Awaitable[Response]], ended: Callable[[], None]) -> None:
        super().__init__()
        self._prepare, self._ended, self._begun = prepare, ended, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def noted(message: Message) -> None:
            self._begun = True
            await send(message)

        async def respond() -> None:
            await (await self._prepare())(scope, receive, noted)

        async def disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        responding, leaving = asyncio.create_task(respond()), asyncio.create_task(disconnect())
        try:
            await asyncio.wait([responding, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            responding.cancel()
            leaving.cancel()
            self._ended()
        if responding.done():
            responding.result()
        elif not self._begun:
            await Response(status_code=_CLIENT_LEFT)(scope, receive, send)


class GeneratingResponse(Response):
    """Checks a reply's grammar, runs its generations and sends the result. No generation outlives it."""

    def __init__(self, reply: Reply, stream: bool, service: ApiService, pace: StreamThrottle) -> None:
        super().__init__()
        self._reply, self._stream, self._service, self._pace = reply, stream, service, pace

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply, engine = self._reply, self._service.engine
        note_backlog(scope, reply.held_bytes)
        await self._service.grammar_sandbox.check(reply.generations[0].sampling.grammar)
        async with reply.generating(engine):
            if self._stream:
                async with aclosing(reply.events(self._pace)) as events:
                    headers = {"Cache-Control": "no-cache"}
                    await StreamingResponse(events, headers=headers, media_type=_EVENTS).stream_response(send)
            elif isinstance(whole := await reply.whole(self._pace), str):
                await Response(whole, media_type=JSON)(scope, receive, send)
            else:
                async with aclosing(whole):
                    await StreamingResponse(whole, media_type=JSON).stream_response(send)
