"""Every use of a private or experimental part of Ray Core. `serve_internals.py` has those of Serve."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray._private import worker
from ray._private.node import Node
from ray._private.state import state
from ray.actor import ActorHandle
from ray.experimental import internal_kv
from ray.job_config import JobConfig

_NAMESPACE = "outrider"
# A cluster does not outlive its head node, so an actor there survives the loss of any other node.
ON_HEAD_NODE = {HEAD_NODE_RESOURCE_NAME: 0.0001}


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


@contextlib.contextmanager
def without_dashboard_and_autoscaler() -> Iterator[None]:
    """Keeps `ray.init` from starting two processes that a cluster of one node does not need.

    With `include_dashboard=False` the dashboard's process only reports usage. Even with reporting off, it
    queries the metadata addresses of three clouds to learn where it runs, and no setting stops it.
    """
    from unittest import mock

    def skip(node: Node, **_: Any) -> None:
        node._webui_url = ""

    with mock.patch.multiple(Node, start_api_server=skip, start_monitor=skip):
        yield


def unmet_requests() -> list[dict[str, float]]:
    """The resources of each actor and placement group bundle that is waiting to be scheduled."""
    from ray.autoscaler.v2.sdk import get_cluster_resource_state  # Only the launcher pays for this import.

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
