"""Every use of a private or experimental part of Ray."""

import asyncio
from typing import Any

import ray
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray._private.state import state
from ray.actor import ActorHandle
from ray.experimental import internal_kv
from ray.serve._private.api import serve_start
from ray.serve._private.common import RUNNING_REQUESTS_KEY
from ray.serve.schema import ServeDeploySchema

_NAMESPACE = "outrider"
# A cluster does not outlive its head, so an actor there is lost with no other node.
ON_HEAD_NODE = {HEAD_NODE_RESOURCE_NAME: 0.0001}
# A replica's statistic of this name is the one that Serve's own autoscaling goes by.
ONGOING_REQUESTS: str = RUNNING_REQUESTS_KEY


def most_resources() -> dict[str, float]:
    """What the cluster has, or can grow to if it autoscales."""
    present = ray.cluster_resources()
    possible = state.get_max_resources_from_cluster_config() or {}
    return {name: max(present.get(name, 0), possible.get(name, 0)) for name in {*present, *possible}}


def store(key: str, value: bytes) -> None:
    """Keeps a value in the cluster's own store, where it outlives any actor."""
    internal_kv._internal_kv_put(key, value, namespace=_NAMESPACE)


def stored(prefix: str) -> list[bytes]:
    keys = internal_kv._internal_kv_list(prefix, namespace=_NAMESPACE)
    return [internal_kv._internal_kv_get(key, namespace=_NAMESPACE) for key in keys]


def deploy(config: ServeDeploySchema) -> None:
    """Starts Serve and submits a config, as `serve run` does."""
    client = serve_start(
        http_options=config.http_options.model_dump(),
        proxy_location=config.proxy_location,
        global_logging_config=config.logging_config,
        controller_options=config.controller_options,
    )
    client.deploy_apps(config, _blocking=False)


async def ping(actor: "ActorHandle[Any]", seconds: float) -> bool | None:
    """True if the actor answers, False if it is dead, and None if it is busy or stalled."""
    try:
        await asyncio.wait_for(actor.__ray_ready__.remote(), seconds)
    except TimeoutError:
        return None
    except ray.exceptions.RayError:
        return False
    return True
