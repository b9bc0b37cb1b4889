"""The CORS policy, which says which web pages may call the API and read its responses."""

import re

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from app.config.http import HttpConfig
from app.http.ids import ID_HEADERS
from app.protocol.errors import error_response
from engine.errors import RequestError

# These origins are pages on the user's own machine and desktop apps. No remote site can have one.
_LOCAL_ORIGINS = re.compile(
    r"[a-z]+://(([a-z0-9-]+\.)*localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]+)?"
    r"|(app|vscode-file|vscode-webview)://[a-z0-9.-]*"
)


def with_cors(app: ASGIApp, config: HttpConfig, requires_key: bool) -> ASGIApp:
    """Without an API key, a page that is not allowed is refused before its request runs.

    CORS alone would only hide the answer, since a browser sends a simple POST without asking first.
    """
    local_only = config.allowed_origins is None and not requires_key
    origins = [] if local_only else ["*"] if config.allowed_origins is None else config.allowed_origins
    shared = CORSMiddleware(
        app,
        allow_origins=origins,
        allow_origin_regex=_LOCAL_ORIGINS.pattern if local_only else None,
        allow_methods=[method.upper() for method in config.allowed_methods],
        allow_headers=config.allowed_headers,
        allow_credentials=config.allow_credentials,
        expose_headers=[*ID_HEADERS, "retry-after"],
    )

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope) if scope["type"] == "http" else Headers()
        origin = headers.get("origin")
        if origin is not None and not requires_key and not shared.is_allowed_origin(origin):
            return await error_response(_refusal(origin), scope)(scope, receive, send)
        # Any site could otherwise read responses with the password that a browser keeps for the dashboard.
        password = headers.get("authorization", "").lower().startswith("basic ")
        unshared = password and config.allow_credentials and "*" in origins
        await (app if unshared else shared)(scope, receive, send)

    return guarded


def is_local_origin(origin: str) -> bool:
    return bool(_LOCAL_ORIGINS.fullmatch(origin))


def _refusal(origin: str) -> RequestError:
    return RequestError(
        f"Pages from {origin[:200]!r} may not use this server. "
        "Add that origin to allowed_origins, or give the server an API key.",
        403,
    )
