"""The HTTP routes."""

import asyncio
import time
from collections.abc import Awaitable
from typing import Any, Protocol

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.types import Receive, Scope, Send

from app.api.errors import handle_errors
from app.api.guards import JsonRoute, RequireKey
from app.api.reply import Reply
from app.api.requests import ChatBody, CompletionBody
from app.api.service import Service
from app.dashboard.page import load_page
from app.doctor.server import diagnose_server
from engine.errors import RequestError

_METRICS_SECONDS = 20.0


class Statistics(Protocol):
    async def call(self, method: str) -> Any: ...


class _EventStream(StreamingResponse):
    """Ends the generations however the response ends, even before its first event."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(
            reply.events(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._reply.close()


async def _respond(starting: Awaitable[Reply], stream: bool) -> Response:
    reply = await starting
    return _EventStream(reply) if stream else JSONResponse(await reply.whole())


async def _unless_left(request: Request, responding: Awaitable[Response]) -> Response:
    """Gives up the work if the client disconnects before there is a response."""

    async def departure() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    response, leaving = asyncio.ensure_future(responding), asyncio.ensure_future(departure())
    try:
        await asyncio.wait([response, leaving], return_when=asyncio.FIRST_COMPLETED)
        return response.result() if response.done() else Response(status_code=499)
    finally:
        response.cancel()
        leaving.cancel()


def create_api(service: Service, statistics: Statistics, api_key: str | None) -> FastAPI:
    api = FastAPI(title="Outrider", docs_url=None, redoc_url=None)
    api.router.route_class = JsonRoute
    handle_errors(api)
    if api_key:
        api.add_middleware(RequireKey, key=api_key)
    started, page = int(time.time()), load_page()

    async def read(method: str) -> Any:
        try:
            return await asyncio.wait_for(statistics.call(method), _METRICS_SECONDS)
        except TimeoutError:
            raise RequestError("The metrics actor is not answering.", 503) from None

    @api.post("/v1/completions")
    async def completions(body: CompletionBody, request: Request) -> Response:
        return await _unless_left(request, _respond(service.complete(body), body.stream))

    @api.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody, request: Request) -> Response:
        return await _unless_left(request, _respond(service.chat(body), body.stream))

    @api.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {
            "object": "list",
            "data": [{"id": service.model, "object": "model", "created": started, "owned_by": "outrider"}],
        }

    @api.get("/health")
    async def health() -> dict[str, str]:
        if not await service.generator.ready():
            raise RequestError("No target is ready.", 503)
        return {"status": "ok"}

    @api.get("/stats")
    async def stats() -> Response:
        return JSONResponse(await read("stats"))

    @api.get("/doctor")
    async def doctor() -> Response:
        return JSONResponse(diagnose_server(await read("stats")).to_json())

    @api.get("/dashboard")
    async def dashboard() -> Response:
        return HTMLResponse(page.html, headers=page.headers)

    @api.get("/metrics")
    async def metrics() -> Response:
        return Response(await read("prometheus"), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return api
