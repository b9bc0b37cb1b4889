"""Every use of a private or experimental part of Ray."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray._private import worker
from ray._private.node import Node
from ray._private.state import state
from ray.actor import ActorHandle
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.experimental import internal_kv
from ray.job_config import JobConfig
from ray.serve._private.api import serve_start
from ray.serve._private.common import RUNNING_REQUESTS_KEY
from ray.serve.context import _get_global_client
from ray.serve.schema import APIType, ServeDeploySchema

_NAMESPACE = "outrider"
_STOP_SECONDS = 30.0
# A cluster does not outlive its head node, so an actor there survives the loss of any other node.
ON_HEAD_NODE = {HEAD_NODE_RESOURCE_NAME: 0.0001}
# Serve's default autoscaling policy reads the replica statistic of this name.
ONGOING_REQUESTS: str = RUNNING_REQUESTS_KEY


def most_resources() -> dict[str, float]:
    """What the cluster has, or can grow to if it autoscales."""
    present = ray.cluster_resources()
    possible = state.get_max_resources_from_cluster_config() or {}
    return {name: max(present.get(name, 0), possible.get(name, 0)) for name in {*present, *possible}}


class ClusterStore(MutableMapping[str, bytes]):
    """A mapping in Ray's internal key-value store, whose values outlive any actor."""

    def __init__(self, folder: str) -> None:
        self._prefix = f"{folder}/"

    def __getitem__(self, key: str) -> bytes:
        value: bytes | None = internal_kv._internal_kv_get(self._prefix + key, namespace=_NAMESPACE)
        if value is None:
            raise KeyError(key)
        return value

    def __setitem__(self, key: str, value: bytes) -> None:
        internal_kv._internal_kv_put(self._prefix + key, value, namespace=_NAMESPACE)

    def __delitem__(self, key: str) -> None:
        internal_kv._internal_kv_del(self._prefix + key, namespace=_NAMESPACE)

    def __iter__(self) -> Iterator[str]:
        keys = internal_kv._internal_kv_list(self._prefix, namespace=_NAMESPACE)
        return (key.decode().removeprefix(self._prefix) for key in keys)

    def __len__(self) -> int:
        return sum(1 for _ in self)


@dataclass(frozen=True, slots=True)
class ActorRecord:
    name: str
    node: str
    pid: int


def actor_record(actor_id: str) -> ActorRecord | None:
    """Looks up an actor's process in Ray's actor table, without calling it. None if it has no process."""
    row = state.actor_table(actor_id)
    if not row or row["State"] == "DEAD" or not row["Pid"]:
        return None
    return ActorRecord(row["Name"], row["Address"]["NodeID"], row["Pid"])


def actor_id_of(call: "ray.ObjectRef[Any]") -> str:
    """The id of the actor that a call was sent to."""
    return str(call.task_id().actor_id().hex())


def replica_is_stopping() -> bool:
    """Whether Serve has begun to drain this replica. It calls `__del__` only after the last request."""
    actor = worker.global_worker.actors.get(worker.global_worker.actor_id)
    return actor is not None and bool(actor._replica_impl._shutting_down)


@contextlib.contextmanager
def without_dashboard_process() -> Iterator[None]:
    """Keeps `ray.init` from starting the dashboard process, as it does even with `include_dashboard=False`.

    That process then only reports usage. Even with reporting off, it queries the metadata addresses of three
    clouds to learn where it runs, and no setting stops it.
    """
    original = Node.start_api_server

    def skip(node: Node, **_: Any) -> None:
        node._webui_url = ""

    Node.start_api_server = skip  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        Node.start_api_server = original  # type: ignore[method-assign]


def unmet_requests() -> list[dict[str, float]]:
    """The resources of each actor and placement group bundle that is waiting to be scheduled."""
    if not worker.global_worker.node:  # A ray:// client cannot query the cluster's state.
        return []
    now = get_cluster_resource_state(worker.global_worker.gcs_client)  # type: ignore[attr-defined]
    alone = [each.request for each in now.pending_resource_requests for _ in range(each.count)]
    grouped = [request for group in now.pending_gang_resource_requests for request in group.requests]
    return [dict(request.resources_bundle) for request in alone + grouped]


def job_importing_from(folders: Sequence[str]) -> JobConfig:
    """A job config whose workers look for modules in `folders` first, instead of the working directory."""

    class FixedPathJobConfig(JobConfig):
        def _get_proto_job_config(self) -> Any:
            self._py_driver_sys_path = list(reversed(folders))  # Ray prepends each folder in turn.
            return super()._get_proto_job_config()

    return FixedPathJobConfig()


def filter_console(shown: Callable[[str, str], bool]) -> None:
    """Prints only the workers' lines for which `shown(name of the actor or task, line)` holds."""

    def show(batch: dict[str, Any]) -> None:
        source = batch.get("actor_name") or batch.get("task_name") or ""
        if lines := [line for line in batch["lines"] if shown(source, line)]:
            worker.print_to_stdstream(batch | {"lines": lines}, ignore_prefix=False)

    worker.global_worker_stdstream_dispatcher.remove_handler("ray_print_logs")
    worker.global_worker_stdstream_dispatcher.add_handler("ray_print_logs", show)


def log_folder() -> str:
    node = worker.global_worker.node  # A ray:// client has no node.
    return str(node.get_logs_dir_path()) if node else "the cluster's logs"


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


def echo(actor: "ActorHandle[Any]") -> "ray.ObjectRef[Any]":
    """Sends an empty call, which any actor answers once it has started."""
    call: ray.ObjectRef[Any] = actor.__ray_ready__.remote()
    return call


async def ping(actor: "ActorHandle[Any]", seconds: float) -> bool | None:
    """True if the actor answers, False if it is dead, and None if it is busy or stalled."""
    try:
        await asyncio.wait_for(echo(actor), seconds)
    except TimeoutError:
        return None
    except ray.exceptions.RayError:
        return False
    return True


def application_config(name: str) -> dict[str, Any] | None:
    """The application's entry in the config that deployed it. None if Python code deployed it."""

    def find(controller: Any) -> dict[str, Any] | None:
        application = controller.application_state_manager._application_states.get(name)
        config = application and application._target_state.config
        return config.model_dump(exclude_unset=True) if config else None

    config: dict[str, Any] | None = _in_controller(find)
    return config
