"""The Ingress deployment, which runs the HTTP API and connects it to the routers and the metrics actor."""

import asyncio
import contextlib
import os
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from app.api.service import ApiService
from app.chat.chat_format import ChatFormat
from app.chat.prompt_tokenizer import PromptTokenizer
from app.config.server import ServerConfig
from app.http.admin_routes import Admin
from app.http.backpressure import ClientFlow
from app.http.gc_tuning import favour_event_loop
from app.http.middleware import with_middleware
from app.http.routes import create_api
from deployments import serve_internals
from deployments.metrics.client import IngressMetrics, MetricsClient
from deployments.placement import this_node
from deployments.resolved import ResolvedConfig
from deployments.supervision.long_poll import follow
from engine.errors import RequestError
from engine.host import heap
from engine.wire.router_client import STOPPING, RouterClient

DRAIN_SECONDS = 30.0
_STOP_POLL_SECONDS = 1.0
_LAST_REPORT_SECONDS = 2.0


class Ingress:
    """One replica of the API server. It tokenises requests, sends them to a router, and streams replies."""

    def __init__(
        self,
        resolved: ResolvedConfig,
        chat_format: ChatFormat,
        config: ServerConfig,
        target: DeploymentHandle[Any],
        router: object,
    ) -> None:
        """`target` lists the routers' addresses. `router` is passed only to make Serve deploy the routers."""
        position, metrics = serve.get_replica_context().rank.rank, MetricsClient(resolved)
        self._metrics, self._config, self._target = IngressMetrics(metrics, position), config, target
        # Each replica gets its own seed, or two replicas would give their requests the same seeds.
        seed = None if config.seed is None else config.seed + position
        prompts = PromptTokenizer(resolved.tokenizer(), chat_format, resolved.spec)
        client = RouterClient(this_node().id)
        with heap.importing():
            chat_format.probe()  # The first chat request would otherwise wait for the probes.
        self._service = ApiService(resolved.served_model_name, prompts, client, config, seed)
        self._admin = Admin(config, self._call_admin, resolved.dtype, is_native=resolved.vllm is None)

        async def keep_listing() -> None:
            async for listing in follow(target.routers, "Target"):
                client.use(listing.addresses, listing.outage)

        self._flow = ClientFlow()
        loops = keep_listing(), self._drain(client), self._metrics.keep_reporting(), metrics.keep_beating()
        self._tasks = [asyncio.create_task(loop) for loop in loops]

    def __serve_build_asgi_app__(self) -> ASGIApp:
        keys = split_keys(os.environ.get("OUTRIDER_API_KEY", ""))
        api = create_api(self._service, self._metrics, keys, self._admin)
        api.add_middleware(self._flow.middleware)
        favour_event_loop()
        return with_middleware(api, self._config, self._metrics.counts, behind_serve=True)

    async def _call_admin(self, operation: str, *arguments: Any) -> Any:
        try:
            outcome = await self._target.admin.remote(operation, *arguments)
        except ray.exceptions.RayActorError:
            raise RequestError("The Target deployment has died, and is being replaced.", 503) from None
        if isinstance(outcome, RequestError):
            raise outcome
        return outcome

    async def _drain(self, client: RouterClient) -> None:
        """At shutdown, fails the requests that outlast the drain in their API's format, before Serve does."""
        while not serve_internals.replica_is_stopping():
            await asyncio.sleep(_STOP_POLL_SECONDS)
        client.begin_stopping()
        await asyncio.sleep(DRAIN_SECONDS)
        client.stop()
        self._flow.refuse_unanswered(RequestError(STOPPING, 503))

    async def __del__(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._metrics.report(), _LAST_REPORT_SECONDS)


def split_keys(text: str) -> list[str]:
    """Reads one API key per line. Blank text counts as a key, so that a mistake does not open the server."""
    return [key for line in text.split("\n") if (key := line.strip())] or ([text] if text else [])
