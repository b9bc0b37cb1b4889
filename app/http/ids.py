"""Each request's id, which its response and its log line share."""

import re
import uuid

from starlette.types import ASGIApp, Message, Receive, Scope, Send

# OpenAI's client reads the first, and Anthropic's the second.
ID_HEADERS = ("x-request-id", "request-id")
_ID_HEADER = b"x-request-id"
_VALID_ID = re.compile(rb"[ -~]{1,128}")


def request_id(scope: Scope) -> str:
    """Returns the request's id. Call it only inside the `RequestIds` middleware, which validates the id."""
    return _offered(scope).decode()


def _offered(scope: Scope) -> bytes:
    return next((value for name, value in scope["headers"] if name == _ID_HEADER), b"")


class RequestIds:
    """Replaces a missing or invalid X-Request-Id, and echoes the id in the response headers `reply_in`."""

    def __init__(self, app: ASGIApp, reply_in: tuple[str, ...]) -> None:
        self._app, self._names = app, [name.encode() for name in reply_in]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        offered = _offered(scope)
        chosen = offered if _VALID_ID.fullmatch(offered) else str(uuid.uuid4()).encode()
        scope["headers"] = [
            *(pair for pair in scope["headers"] if pair[0] != _ID_HEADER),
            (_ID_HEADER, chosen),
        ]

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *((name, chosen) for name in self._names)]
            await send(message)

        await self._app(scope, receive, send_with_id if self._names else send)
