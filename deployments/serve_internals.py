"""Every use of a private part of Ray Serve. Model workers do not import it, which saves them a second."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import ray
from ray._private import worker
from ray.serve._private.api import serve_start
from ray.serve._private.common import RUNNING_REQUESTS_KEY
from ray.serve.context import _get_global_client
from ray.serve.schema import APIType, ServeDeploySchema

_STOP_SECONDS = 30.0
# Serve's default autoscaling policy reads the replica statistic of this name.
ONGOING_REQUESTS: str = RUNNING_REQUESTS_KEY


def replica_is_stopping() -> bool:
    """Whether Serve has begun to drain this replica. It calls `__del__` only after the last request."""
    actor = worker.global_worker.actors.get(worker.global_worker.actor_id)
    return actor is not None and bool(actor._replica_impl._shutting_down)


def serve_is_running() -> bool:
    return _get_global_client(raise_if_no_controller_running=False) is not None


def start_serve(config: ServeDeploySchema) -> Any:
    """Starts Serve and returns its client. If Serve is already running, its options stay as they are."""
    return serve_start(
        http_options=config.http_options.model_dump(),
        proxy_location=config.proxy_location,
        global_logging_config=config.logging_config,
        global_tracing_config=config.tracing_config,
        controller_options=config.controller_options,
    )


def stop_serve() -> None:
    """Like `serve.shutdown`, but without the failure and retry that Ray logs when the controller exits."""
    stopping = _client()._controller.graceful_shutdown.options(max_task_retries=0).remote()
    with contextlib.suppress(ray.exceptions.RayActorError):
        ray.get(stopping, timeout=_STOP_SECONDS)


def deploy(config: ServeDeploySchema) -> None:
    """Submits a config as `serve run` does, which deletes the applications of any earlier config."""
    start_serve(config).deploy_apps(config, _blocking=False)


def add_applications(config: ServeDeploySchema) -> tuple[str, str | None] | None:
    """Adds all of the config's applications, or returns the name and route prefix of a conflicting one.

    Serve has no call for this. Deploying a config replaces the cluster's whole config, and `serve.run` builds
    in the caller's process and overwrites an application of the same name.
    """

    def add(controller: Any) -> tuple[str, str | None] | None:
        from ray.serve._private.application_state import ApplicationState

        manager = controller.application_state_manager
        for name, other in manager._application_states.items():
            stated = other._target_state.config  # An application that is still building has no route yet.
            prefix = stated.route_prefix if stated else other.route_prefix
            if any(
                name == new.name or (prefix and prefix == new.route_prefix) for new in config.applications
            ):
                return name, prefix
        for new in config.applications:
            new.logging_config = new.logging_config or config.logging_config
            added = manager._application_states[new.name] = ApplicationState(
                new.name,
                manager._deployment_state_manager,
                manager._autoscaling_state_manager,
                manager._endpoint_state,
                manager._logging_config,
                new.external_scaler_enabled,
            )
            added.apply_app_config(new, config.target_capacity, None, time.time())
            added._target_state.api_type = APIType.IMPERATIVE  # Otherwise the next config deletes it.
        manager.save_checkpoint()
        return None

    clash: tuple[str, str | None] | None = _in_controller(add)
    return clash


def still_deployed(config: ServeDeploySchema) -> list[str]:
    """The names of the config's applications that nobody has deleted, or replaced with other code or args."""

    def find(controller: Any) -> list[str]:
        from ray.serve._private.deploy_utils import get_app_code_version as version

        states = controller.application_state_manager._application_states
        now = {name: each._target_state.config for name, each in states.items() if each._target_state.config}
        return [a.name for a in config.applications if a.name in now and version(now[a.name]) == version(a)]

    return list(_in_controller(find))


def application_status(name: str) -> Any:
    """An application's `app_status` and `deployment_statuses`.

    `serve.status` pickles a class for each deployment, so polling it would take a third of a core.
    """
    return _client().get_serve_status(name)


def _client() -> Any:
    return _get_global_client()


def _in_controller(step: Callable[[Any], Any]) -> Any:
    """Runs `step` atomically inside Serve's controller. Only a nested function is pickled by value."""
    return ray.get(_client()._controller.__ray_call__.remote(step))


def delete_applications(names: list[str]) -> None:
    """Deletes the applications in parallel. Raises TimeoutError if they still exist after a minute."""
    _client().delete_apps(names)


def wait_for_routes() -> str:
    """Returns Serve's URL, once its proxies know every application that is running."""
    client = _client()
    version = ray.get(client._controller.get_routing_config_version.remote())
    client.wait_for_proxies_serving(expected_routing_config_version=version)
    return str(client.root_url)


def application_config(name: str) -> dict[str, Any] | None:
    """The application's entry in the config that deployed it. None if Python code deployed it."""

    def find(controller: Any) -> dict[str, Any] | None:
        application = controller.application_state_manager._application_states.get(name)
        config = application and application._target_state.config
        return config.model_dump(exclude_unset=True) if config else None

    config: dict[str, Any] | None = _in_controller(find)
    return config
