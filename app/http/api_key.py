"""The middleware that checks the API key, before a request's body is read."""

import base64
import contextlib
import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from app.protocol.errors import error_response, route_of
from engine.errors import RequestError

_BROWSER_PROMPT = {"WWW-Authenticate": 'Basic realm="Outrider", charset="UTF-8"'}


class RequireKey:
    """Requires a key on every route but /health. A browser's GET may send the key as a Basic password."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app, self._keys = app, [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, route = self._app, route_of(scope)
        if (
            scope["type"] == "http"
            and route != "/health"
            and not any(hmac.compare_digest(given, key) for given in _presented(scope) for key in self._keys)
        ):
            prompt = _BROWSER_PROMPT if route == "/dashboard" else None
            app = error_response(RequestError("The API key is missing or wrong.", 401), scope, prompt)
        await app(scope, receive, send)


def _presented(scope: Scope) -> tuple[bytes, bytes]:
    """The keys that a request presents. Anthropic's clients send `x-api-key`, perhaps with a bearer token."""
    return _authorization(scope), Headers(scope=scope).get("x-api-key", "").encode("latin-1")


def _authorization(scope: Scope) -> bytes:
    scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
    # Basic is accepted only for GET, since a browser also sends a saved password with other sites' forms.
    if scheme.lower() == "basic" and scope["method"] == "GET":
        with contextlib.suppress(ValueError):
            return base64.b64decode(key).partition(b":")[2]
    return key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
