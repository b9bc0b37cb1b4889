"""The middleware that writes the access log and counts HTTP requests for the metrics."""

import asyncio
import time
from collections.abc import Sequence
from http import HTTPMethod
from urllib.parse import quote

from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.config.http import HttpConfig
from app.http.ids import request_id
from app.protocol.errors import route_of
from engine.logs import logger
from engine.stats.http import HttpCounts, HttpSeries

_CLIENT_LEFT = 499
_UNCOUNTED = ("/health", "/metrics")  # as in vLLM, so that probes do not dilute an error rate
_LONGEST_FIELD = 200


class AccessLog:
    def __init__(
        self, app: ASGIApp, routes: Sequence[BaseRoute], config: HttpConfig, counts: HttpCounts
    ) -> None:
        self._app, self._config, self._counts = app, config, counts
        self._routes = [route for route in routes if isinstance(route, Route)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, status, finished = time.perf_counter(), 0, False

        async def watched(message: Message) -> None:
            nonlocal status, finished
            if message["type"] == "http.response.start":
                status = message["status"]
            elif not message.get("more_body"):
                finished = True
            await send(message)

        try:
            await self._app(scope, receive, watched)
        except asyncio.CancelledError:  # Serve cancels the task when the client disconnects.
            status = status or _CLIENT_LEFT
            raise
        finally:
            self._record(scope, status or 500, time.perf_counter() - began, bool(status) and not finished)

    def _record(self, scope: Scope, status: int, seconds: float, cut_short: bool) -> None:
        path, method = route_of(scope), scope["method"]
        if path not in _UNCOUNTED:
            # The route is matched here, since a CORS preflight or a 401 never reaches FastAPI's router.
            handler = next((each.path_format for each in self._routes if each.path_regex.match(path)), "none")
            known = method if method in HTTPMethod.__members__ else "other"
            self._counts.observe(HttpSeries(handler, known, status), seconds)
        if self._config.access_log and path not in self._config.disable_access_log_for_endpoints:
            client = "{}:{}".format(*scope["client"]) if scope.get("client") else "-"
            logger.info(
                '%s "%s %s" %d %.3fs id=%s%s',
                *map(_escaped, (client, method, scope["path"])),
                status,
                seconds,
                _escaped(request_id(scope)),
                " unfinished" if cut_short and status != _CLIENT_LEFT else "",
            )


def _escaped(text: str) -> str:
    quoted = quote(text[:_LONGEST_FIELD], safe="/:@=+,;", errors="replace")
    return quoted.replace("__ray", "%5F_ray")  # Ray's console drops a line with its progress bar marker.
