"""Wraps the API in its outer middleware: request ids, then the access log, then CORS."""

from typing import cast

from fastapi import FastAPI
from starlette.types import ASGIApp

from app.config.http import HttpConfig
from app.http.access_log import AccessLog
from app.http.api_key import RequireKey
from app.http.cors import with_cors
from app.http.ids import ID_HEADERS, RequestIds
from engine.stats.http import HttpCounts


def with_middleware(api: FastAPI, config: HttpConfig, counts: HttpCounts, *, behind_serve: bool) -> ASGIApp:
    """Wraps the app from outside, since middleware added to a FastAPI app does not see the 500 of a crash."""
    requires_key = RequireKey in {cast(object, layer.cls) for layer in api.user_middleware}
    recorded = AccessLog(with_cors(api, config, requires_key), api.routes, config, counts)
    # Serve's proxy adds X-Request-Id to every response, even to one that has it.
    return RequestIds(recorded, reply_in=("request-id",) if behind_serve else ID_HEADERS)
