"""What is checked before a body is looked at: the key, the size and the JSON itself."""

import base64
import contextlib
import hmac
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from app.api.errors import error_response, route_of
from engine.errors import RequestError

MAX_BODY_BYTES = 8 << 20


class RequireKey:
    """A browser cannot send a bearer token, so it may read with the key as a password."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app, self._keys = app, [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, route = self._app, route_of(scope)
        if (
            scope["type"] == "http"
            and route != "/health"
            and not any(hmac.compare_digest(offer, key) for offer in _offers(scope) for key in self._keys)
        ):
            prompt = (
                {"WWW-Authenticate": 'Basic realm="Outrider", charset="UTF-8"'}
                if route == "/dashboard"
                else None
            )
            app = error_response(RequestError("The API key is missing or wrong.", 401), scope, prompt)
        await app(scope, receive, send)


def _offers(scope: Scope) -> tuple[bytes, bytes]:
    """Anthropic's clients send `x-api-key`, and may send a bearer token beside it."""
    return _authorization(scope), Headers(scope=scope).get("x-api-key", "").encode("latin-1")


def _authorization(scope: Scope) -> bytes:
    scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
    # Only for reading: a browser sends a password that it has kept with other sites' forms too.
    if scheme.lower() == "basic" and scope["method"] == "GET":
        with contextlib.suppress(ValueError):
            return base64.b64decode(key).partition(b":")[2]
    return key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""


class _ParsedRequest(Request):
    def __init__(self, request: Request, raw: bytes, parsed: Any) -> None:
        # Whatever the client called it: `curl -d` says that JSON is a form.
        headers = [pair for pair in request.scope["headers"] if pair[0] != b"content-type"]
        super().__init__(
            {**request.scope, "headers": [*headers, (b"content-type", b"application/json")]}, request.receive
        )
        self._raw, self._parsed = raw, parsed

    async def body(self) -> bytes:
        return self._raw

    async def json(self) -> Any:
        return self._parsed


class JsonRoute(APIRoute):
    """Its parser refuses deep nesting, NaN and lone surrogates, which Python's own lets through."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            if request.method != "POST":
                return await handler(request)
            raw = bytearray()
            async for piece in request.stream():
                raw += piece
                if len(raw) > MAX_BODY_BYTES:
                    raise RequestError(f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", 413)
            try:
                parsed = from_json(raw.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
            except ValueError as error:
                raise RequestError(f"The body is not valid JSON: {error}") from None
            if not isinstance(parsed, dict):
                raise RequestError("The body must be a JSON object.")
            return await handler(_ParsedRequest(request, bytes(raw), parsed))

        return guarded
