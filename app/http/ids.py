"""Each request's id, which its response and its log line share."""

import re
import uuid

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# OpenAI's client reads the first, and Anthropic's the second.
ID_HEADERS = ("x-request-id", "request-id")
_OFFERED = b"x-request-id"
_FIT = re.compile(rb"[ -~]{1,128}")


def request_id(scope: Scope) -> str:
    """For whatever runs inside `RequestIds`."""
    return _offered(scope).decode()


def _offered(scope: Scope) -> bytes:
    return next((value for name, value in scope["headers"] if name == _OFFERED), b"")


class RequestIds:
    """Leaves the request with one id that is fit to repeat, and repeats it in the headers `reply_in`."""

    def __init__(self, app: ASGIApp, reply_in: tuple[str, ...]) -> None:
        self._app, self._names = app, [name.encode() for name in reply_in]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        offered = _offered(scope)
        chosen = offered if _FIT.fullmatch(offered) else str(uuid.uuid4()).encode()
        scope["headers"] = [*(pair for pair in scope["headers"] if pair[0] != _OFFERED), (_OFFERED, chosen)]

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *((name, chosen) for name in self._names)]
            await send(message)

        await self._app(scope, receive, send_with_id if self._names else send)


def proxy_middleware() -> list[Middleware]:
    """For Serve's proxy, which otherwise repeats whatever a client calls its request."""
    return [Middleware(RequestIds, reply_in=())]
