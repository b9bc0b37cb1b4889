"""The placement rules: which Ray resources, cores and threads a worker gets, and which workers contend."""

import math
import os
from collections.abc import Awaitable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil
import ray

from deployments import internals
from engine.errors import ConfigError
from engine.host.threads import THREAD_ENVIRONMENT
from engine.wire.sockets import Address, WireNode
from proposers.options import Hardware

# CPU workers take turns on the same cores, so each reserves only a nominal amount.
_NOMINAL_CPU = 0.01

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Placement:
    """The node, device and cores on which a worker process runs."""

    node: str
    address: str
    pid: int
    device: str
    gpus: tuple[str, ...]
    cores: frozenset[int]
    core_count: int  # how many threads can be busy at once

    @classmethod
    def here(cls) -> "Placement":
        node = ray.get_runtime_context().get_node_id()
        quota = next(n["Resources"].get("CPU", 0) for n in ray.nodes() if n["NodeID"] == node)
        cores = allowed_cores()
        count = usable_core_count(cores, quota)
        gpus = tuple(map(str, ray.get_gpu_ids()))
        device = "cuda" if gpus else "cpu"
        return cls(node, ray.util.get_node_ip_address(), os.getpid(), device, gpus, cores, count)

    def num_threads(self, hardware: Hardware, workers: int) -> int:
        """Returns the thread count of one worker, when `workers` of them share these cores."""
        return hardware.num_threads or max(1, self.core_count // workers)

    def contends_with(self, other: "Placement") -> bool:
        """True if the two processes share a GPU, or are both on CPUs and share a core."""
        if (self.node, self.device) != (other.node, other.device):
            return False
        return bool(set(self.gpus) & set(other.gpus) if self.gpus else self.cores & other.cores)


@dataclass(frozen=True, slots=True)
class ActorInfo:
    """An actor, as `/stats` lists it."""

    role: str
    handle: Any
    placement: Placement
    model: str | None = None
    replica: int | None = None
    rank: int | None = None
    address: Address | None = None  # a worker's socket address

    def json(self) -> dict[str, Any]:
        place = self.placement
        named = {"role": self.role, "replica": self.replica, "rank": self.rank, "model": self.model}
        return named | {
            "device": place.device,
            "gpus": list(place.gpus),
            "node": place.node,
            "pid": place.pid,
        }


def this_node() -> WireNode:
    """Local sockets go into the folder of Ray's session, so none is left anywhere else."""
    context = ray.get_runtime_context()
    folder = os.path.join(context.get_temp_dir(), context.get_session_name())
    return WireNode(context.get_node_id(), ray.util.get_node_ip_address(), folder)


def allowed_cores() -> frozenset[int]:
    """Returns the cores in this process's CPU affinity."""
    has_affinity = hasattr(os, "sched_getaffinity")
    return frozenset(os.sched_getaffinity(0) if has_affinity else range(os.cpu_count() or 1))


def usable_core_count(cores: Collection[int], quota: float) -> int:
    """Returns how many threads can be busy at once: one for each physical core, within the CPU quota."""
    return max(1, math.floor(min(len(cores), psutil.cpu_count(logical=False) or len(cores), quota)))


def prepare_worker(cores: Collection[int] | None) -> Placement:
    """Sets up a process that is about to import torch and run a model, and says where it runs."""
    # As a runtime_env, these variables would make Ray start Python twice for each worker.
    os.environ.update(THREAD_ENVIRONMENT)
    pin(cores)
    return Placement.here()


def pin(cores: Collection[int] | None) -> None:
    """Sets the CPU affinity of this process's current and future threads, if `cores` are given."""
    if cores:
        try:
            for thread in psutil.Process().threads():
                os.sched_setaffinity(thread.id, cores)
        except ProcessLookupError:
            pin(cores)  # A thread ended during the loop.
        except (AttributeError, OSError) as error:
            raise ConfigError(f"cpu_cores {list(cores)} cannot be used on this node: {error}") from None


def bundle(hardware: Hardware) -> dict[str, float]:
    """Returns the Ray resource bundle of one worker."""
    on_gpu = hardware.device == "cuda" or (
        hardware.device == "auto" and internals.most_resources().get("GPU", 0) > 0
    )
    resources = {"CPU": _NOMINAL_CPU, **hardware.resources}
    if on_gpu:
        resources["GPU"] = hardware.gpu_fraction
        if hardware.accelerator_type:
            resources[f"accelerator_type:{hardware.accelerator_type}"] = 0.001
    return resources


def actor_options(resources: dict[str, float]) -> dict[str, Any]:
    custom = {name: amount for name, amount in resources.items() if name not in ("CPU", "GPU")}
    return {
        "num_cpus": resources["CPU"],
        "num_gpus": resources.get("GPU", 0),
        "resources": custom,
        "enable_task_events": False,
    }


def check_fit(demands: Sequence[tuple[str, int, Hardware]]) -> None:
    """Raises ConfigError for (role, count, hardware) demands that Ray would wait on forever."""
    bundles = [(role, count, bundle(hardware)) for role, count, hardware in demands]
    most = internals.most_resources()
    for name in sorted({name for _, _, resources in bundles for name in resources}):
        needs = {role: count * resources[name] for role, count, resources in bundles if name in resources}
        if sum(needs.values()) > most.get(name, 0) + 1e-6:
            parts = ", ".join(f"{amount:g} for {role}" for role, amount in needs.items())
            hint = (
                " Set gpu_fraction to share a GPU, or device: cpu for the draft."
                if name == "GPU" and most.get(name)
                else ""
            )
            raise ConfigError(
                f"This config needs {sum(needs.values()):g} {name} ({parts}), "
                f"but the cluster has {most.get(name, 0):g} and cannot add more.{hint}"
            )


async def unwrap_config_error(call: Awaitable[T]) -> T:
    """Awaits an actor call, and raises its ConfigError without the traceback that Ray wraps around it."""
    try:
        return await call
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, ConfigError):
            raise ConfigError(str(error.cause)) from None
        raise
