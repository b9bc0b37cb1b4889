"""The middleware that runs in Serve's proxy, if the cluster starts with `app.http.proxy:middleware`."""

from collections import Counter

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.http.buffer_budget import BufferBudget
from app.http.connections import bound_connections
from app.http.exchange import CHUNK_BYTES, FLOW_CONTROL, Exchange, upload_budget
from app.http.ids import RequestIds
from app.protocol.errors import error_response
from deployments.supervision import stalls
from engine.errors import RequestError

_NO_ROUTE = b"/-/routes for available routes."  # The end of the proxy's own 404 response.
_ABSENT = "No model is served here now. The server is starting or stopping, or has another route prefix."
_INGRESS_LOST = "The process that was serving this request has ended. Send the request again."
# Request bodies stay in the proxy while no ingress is up. Small and large bodies each have this budget, so
# that a queue of large bodies cannot cause a small one to be refused.
MAX_UNANSWERED_BYTES = 512 << 20
_SMALL_BODY_BYTES = 64 << 10
_IGNORE_DISCONNECT = b"x-request-disconnect-disabled"  # With this header, Serve would keep an ended request.


class UnavailableWithoutRoute:
    """Turns the proxy's 404 into a 503, which clients retry. Serve drops a route before draining it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not _is_api(scope):
            return await self._app(scope, receive, send)
        held: list[Message] = []

        async def send_or_replace(message: Message) -> None:
            if message.get("status") == 404:
                held.append(message)
            elif held and message.get("body", b"").endswith(_NO_ROUTE):
                await error_response(RequestError(_ABSENT, 503), scope)(scope, receive, send)
            else:
                if held:
                    await send(held.pop())
                await send(message)

        await self._app(scope, receive, send_or_replace)


class ProxyFlow:
    """Acknowledges response bytes to the ingress as the client reads them, and bounds request bodies."""

    def __init__(self, app: ASGIApp, bound_bodies: bool) -> None:
        self._app = app
        self.uploads = upload_budget() if bound_bodies else None
        self.unanswered = Counter[bool]()  # bytes, by whether the bodies are small

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        scope[FLOW_CONTROL] = True
        if self.uploads:
            scope["headers"] = [pair for pair in scope["headers"] if pair[0] != _IGNORE_DISCONNECT]
        await _ProxiedExchange(scope, receive, send, self.uploads, self.unanswered).run(self._app)


class _ProxiedExchange(Exchange):
    """One request in the proxy. Its body counts in `unanswered` until the response begins."""

    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        uploads: BufferBudget | None,
        unanswered: Counter[bool],
    ) -> None:
        super().__init__(scope, receive, send, uploads)
        self._unanswered, self._charged = unanswered, 0
        self._reporting, self._unreported = False, 0

    async def run(self, app: ASGIApp) -> None:
        async def answered_in_any_case(scope: Scope, receive: Receive, send: Send) -> None:
            await app(scope, receive, send)
            if not self.started and _is_api(scope):  # uvicorn would send a 500 in plain text.
                self.end(RequestError(_INGRESS_LOST, 503))

        try:
            await super().run(answered_in_any_case)
        finally:
            self._discharge()

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._reporting = message.pop(FLOW_CONTROL, False)  # Only Outrider's ingress sets this key.
            self._discharge()
        await super().send(message)
        self._unreported += len(message.get("body", b""))
        if self._reporting and self._unreported >= CHUNK_BYTES:
            self._insert({"type": FLOW_CONTROL, "bytes": self._unreported})
            self._unreported = 0

    def _uploaded(self, size: int) -> None:
        small = size <= _SMALL_BODY_BYTES
        if self._unanswered[small] + size > MAX_UNANSWERED_BYTES:
            self.end(RequestError("The server is busy: too many requests are waiting for an answer.", 429))
        else:
            self._unanswered[small] += size
            self._charged = size

    def _discharge(self) -> None:
        self._unanswered[self._charged <= _SMALL_BODY_BYTES] -= self._charged
        self._charged = 0


def _is_api(scope: Scope) -> bool:
    return bool(scope["path"].endswith(("/health", "/tokenize", "/detokenize")) or "/v1/" in scope["path"])


def middleware() -> list[Middleware]:
    """For a cluster that serves only Outrider."""
    return _install(bound_bodies=True)


def shared_middleware() -> list[Middleware]:
    """For a cluster with other applications, whose bodies may be larger. The ingress still bounds its own."""
    return _install(bound_bodies=False)


def _install(bound_bodies: bool) -> list[Middleware]:
    stalls.start_heartbeat(for_watchdog=True)
    bound_connections()
    ids = Middleware(RequestIds, reply_in=())  # The proxy would otherwise echo an invalid X-Request-Id.
    return [Middleware(ProxyFlow, bound_bodies), ids, Middleware(UnavailableWithoutRoute)]
