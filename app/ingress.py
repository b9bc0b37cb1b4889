"""The Ingress deployment: the HTTP API, wired to the routers and the metrics actor."""

import os
from typing import Any

from fastapi import FastAPI
from ray.serve.handle import DeploymentHandle

from app.api.prompts import ChatFormat, Prompts
from app.api.routes import create_api
from app.api.service import Service
from deployments.blueprint import Blueprint
from deployments.client import RouterClient
from deployments.metrics import MetricsClient


class Ingress:
    def __init__(self, blueprint: Blueprint, chat_format: ChatFormat, router: DeploymentHandle[Any]) -> None:
        prompts = Prompts(blueprint.tokenizer(), chat_format, blueprint.spec)
        self._service = Service(blueprint.served_model_name, prompts, RouterClient(router))
        self._metrics = MetricsClient(blueprint.instance, blueprint.served_model_name)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_api(self._service, self._metrics, os.environ.get("OUTRIDER_API_KEY"))
