"""The Ingress deployment: the HTTP API, wired to the routers and the metrics actor."""

import asyncio
import os
from typing import Any

from fastapi import FastAPI
from ray.serve.handle import DeploymentHandle

from app.api.chat_format import ChatFormat
from app.api.prompts import Prompts
from app.api.routes import create_api
from app.api.service import Service
from app.http_config import HttpConfig
from deployments.blueprint import Blueprint
from deployments.metrics import MetricsClient
from deployments.placement import this_node
from deployments.polling import follow
from engine.wire.client import RouterClient


class Ingress:
    def __init__(
        self,
        blueprint: Blueprint,
        chat_format: ChatFormat,
        http: HttpConfig,
        target: DeploymentHandle[Any],
        router: object,
    ) -> None:
        """`target` knows where the routers listen. `router` only brings them into the application."""
        prompts, client = (
            Prompts(blueprint.tokenizer(), chat_format, blueprint.spec),
            RouterClient(this_node().id),
        )
        self._service = Service(blueprint.served_model_name, prompts, client)
        self._metrics = MetricsClient(blueprint.instance, blueprint.served_model_name)

        async def keep_listing() -> None:
            async for listing in follow(target.routers, "Target"):
                client.use(listing.addresses)

        self._listing = asyncio.create_task(keep_listing())

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_api(self._service, self._metrics, os.environ.get("OUTRIDER_API_KEY"))
