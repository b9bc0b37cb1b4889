"""Which pages of other origins may read the answers."""

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from app.http.ids import ID_HEADERS
from app.http_config import HttpConfig


def with_cors(app: ASGIApp, config: HttpConfig) -> ASGIApp:
    shared = CORSMiddleware(
        app,
        allow_origins=config.allowed_origins,
        allow_methods=[method.upper() for method in config.allowed_methods],
        allow_headers=config.allowed_headers,
        allow_credentials=config.allow_credentials,
        expose_headers=[*ID_HEADERS, "retry-after"],
    )
    if not (config.allow_credentials and "*" in config.allowed_origins):
        return shared

    async def shared_unless_password(scope: Scope, receive: Receive, send: Send) -> None:
        """Any site could otherwise read with the password that a browser has kept for the dashboard."""
        offered = Headers(scope=scope).get("authorization", "") if scope["type"] == "http" else ""
        await (app if offered.lower().startswith("basic ") else shared)(scope, receive, send)

    return shared_unless_password
