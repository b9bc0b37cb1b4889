"""What is checked before a body is looked at: the key, the size and the JSON itself."""

import hmac
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from app.api.errors import error_response
from engine.errors import RequestError

MAX_BODY_BYTES = 8 << 20


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"].removeprefix(scope.get("root_path", "")) != "/health":
            scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
            if not (
                hmac.compare_digest(key.strip().encode("latin-1"), self._key) and scheme.lower() == "bearer"
            ):
                app = error_response(RequestError("The API key is missing or wrong.", 401))
        await app(scope, receive, send)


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
