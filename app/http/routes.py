"""Builds the FastAPI application with all of the HTTP routes."""

import asyncio
import functools
import json
import time
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Protocol

from fastapi import FastAPI, Response
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from app.api.lazy_json import json_pieces
from app.api.messages.request import CountBody, MessagesBody
from app.api.responses.request import ResponsesBody
from app.api.service import ApiService
from app.api.stream_throttle import StreamThrottle
from app.api.tokenizing import DetokenizeBody, TokenizeBody, describe_tokenizer
from app.dashboard.page import load_page
from app.doctor.diagnosis import Period
from app.doctor.server import diagnose_server
from app.http.admin_routes import Admin, admin_router
from app.http.api_key import RequireKey
from app.http.body_route import JSON, BodyRoute, GeneratingResponse
from app.http.gc_tuning import MemoryTrimmer
from app.http.preprocess_pools import PreprocessPools
from app.protocol.errors import handle_errors
from app.protocol.requests import ChatBody, CompletionBody
from engine.errors import RequestError

_METRICS_SECONDS = 20.0


class MetricsSource(Protocol):
    async def call(self, method: str) -> Any: ...


def _version() -> str:
    try:
        return version("outrider")
    except PackageNotFoundError:  # Ray can run a copy of the source that was never installed.
        return "unknown"


def create_api(
    service: ApiService, statistics: MetricsSource, api_key: str | Sequence[str] | None, admin: Admin
) -> FastAPI:
    api = FastAPI(title="Outrider", docs_url=None, redoc_url=None)
    api.router.route_class = BodyRoute
    api.state.preprocess_pools, api.state.trimmer = PreprocessPools(), MemoryTrimmer()
    handle_errors(api, service.prompt_tokenizer.spec.length_reason)
    # An empty key would match a request that offers none.
    if keys := [key for key in ([api_key] if isinstance(api_key, str) else api_key or ()) if key]:
        api.add_middleware(RequireKey, keys=keys)
    started, pace = int(time.time()), StreamThrottle()
    page, page_headers = load_page()

    @functools.cache
    def tokenizer_description() -> bytes:
        return json.dumps(describe_tokenizer(service.prompt_tokenizer)).encode()

    async def read(method: str) -> Any:
        try:
            return await asyncio.wait_for(statistics.call(method), _METRICS_SECONDS)
        except TimeoutError:
            raise RequestError("The metrics actor is not answering.", 503) from None

    @api.post("/v1/completions")
    def completions(body: CompletionBody) -> Response:
        return GeneratingResponse(service.complete(body), body.stream, service, pace)

    @api.post("/v1/chat/completions")
    def chat_completions(body: ChatBody) -> Response:
        return GeneratingResponse(service.chat(body), body.stream, service, pace)

    @api.post("/v1/responses")
    def responses(body: ResponsesBody) -> Response:
        return GeneratingResponse(service.respond(body), body.stream, service, pace)

    @api.post("/v1/messages")
    def messages(body: MessagesBody) -> Response:
        return GeneratingResponse(service.message(body), body.stream, service, pace)

    @api.post("/v1/messages/count_tokens")
    def count_tokens(body: CountBody) -> Response:
        return JSONResponse(service.count_tokens(body))

    @api.post("/tokenize")
    def tokenize(body: TokenizeBody) -> Response:
        return Response("".join(json_pieces(service.tokenize(body))), media_type=JSON)

    @api.post("/detokenize")
    def detokenize(body: DetokenizeBody) -> Response:
        return Response("".join(json_pieces(service.detokenize(body))), media_type=JSON)

    @api.get("/tokenizer")
    def tokenizer() -> Response:
        return Response(tokenizer_description(), media_type=JSON)

    @api.get("/v1/models")
    async def models() -> dict[str, Any]:
        names = [*service.names, *[adapter.name for adapter in service.engine.state.adapters]]
        return {"object": "list", "data": [await model(name) for name in names]}

    @api.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        service.check_model(name)
        name = name or service.model
        adapter = service.engine.state.adapter(name)
        card = {"id": name, "object": "model", "created": started, "owned_by": "outrider"}
        return card | {"parent": service.model if adapter else None, "max_model_len": service.max_model_len}

    @api.get("/version")
    async def running_version() -> dict[str, str]:
        return {"version": _version()}

    @api.get("/health")
    async def health() -> dict[str, str]:
        if not await service.engine.ready():
            raise RequestError("No target is ready.", 503)
        return {"status": "ok"}

    @api.get("/stats")
    async def stats() -> Response:
        return JSONResponse(await read("stats"))

    @api.get("/doctor")
    async def doctor(period: Period | None = None) -> Response:
        diagnosis = await asyncio.to_thread(diagnose_server, await read("stats"), None, period)
        return JSONResponse(diagnosis.to_json())

    @api.get("/dashboard")
    async def dashboard() -> Response:
        return HTMLResponse(page, headers=page_headers)

    @api.get("/metrics")
    async def metrics() -> Response:
        return Response(await read("prometheus"), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    api.include_router(admin_router(admin, requires_key=bool(keys)))
    return api
