"""Prepares a start: sets Ray's environment, runs the checks that need no cluster, and makes the plans."""

import gc
import multiprocessing
import os
import random
import signal
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from app.config.vllm_arguments import parse_server_config
from app.launch.interrupts import deferred_interrupts
from app.launch.progress import say
from app.launch.serve_config import PROXY_CALLBACK, PROXY_CHECKS, checked_schema, outrider_applications
from engine.errors import ConfigError
from engine.host import heap

if TYPE_CHECKING:
    from ray.serve.schema import ServeDeploySchema

_ROOT = Path(__file__).resolve().parents[2]
_CONNECT_SECONDS = 10.0
_PRIVATE_PORTS = range(26000, 29600)  # These lie below the ports that Ray and the workers may take meanwhile.
# Ray's settings for a cluster that this command starts. The user's own environment overrides them.
_OWN_CLUSTER = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then binds loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    # On a busy machine, Ray's defaults starve the workers and kill a proxy that needs 5 s to start.
    "RAY_worker_niceness": "0",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    "RAY_health_check_failure_threshold": "1000",  # Nothing is gained by giving up the only node.
    # An update of the weights is staged beside the last one. The store takes memory only as it fills.
    "RAY_DEFAULT_OBJECT_STORE_MEMORY_PROPORTION": "0.45",
    "RAY_object_spilling_threshold": "0.98",
    # Each wake-up of Ray's housekeeping interrupts one thread of a CPU pass, and the rest wait for it.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "RAY_kill_idle_workers_interval_ms": "1000",
    "RAY_local_fs_monitor_interval_ms": "2000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "1",  # Ray then looks for new log files only twice a second.
    "EVENT_AGENT_REPORT_INTERVAL_SECONDS": "2",
}


def start(config: dict[str, Any], address: str, job: Callable[[str], None] | None = None) -> None:
    """Serves until Ctrl-C, or while `job` runs with the URL. Ray must not have been imported yet."""
    if address == "local":
        os.environ.update(_own_cluster_environment(config) | dict(os.environ))
        config = {"logging_config": {"enable_access_log": False}} | config
    else:
        check_reachable(address)
    # Another cluster, or a runtime_env, may have files and packages that are not here.
    here = [
        each for each in outrider_applications(config) if address == "local" and not each.get("runtime_env")
    ]
    for application in here:
        say(f"Reading the config and tokenizer of {application['args']['model']}.")
    with deferred_interrupts():  # A compiled module can swallow an interrupt while it is imported.
        from app.plan.plan import plan_to_start

    # Planning runs in a child process, which frees transformers' memory at exit and overlaps Ray's start.
    with _planner() as planner:
        planning = [planner.submit(plan_to_start, parse_server_config(each["args"])) for each in here]
        planner.shutdown(wait=False)
        with deferred_interrupts(), heap.importing():
            from app.launch.launch import launch  # Ray reads its environment when it is imported.

        schema = checked_schema(config)
        if address == "local":
            _check_free(schema.http_options.host or "127.0.0.1", schema.http_options.port)
            _drop_inherited_variables(schema)
        launch(schema, address, planning, _import_folders(config), job)


def _drop_inherited_variables(schema: "ServeDeploySchema") -> None:
    """Ray starts Python twice for a worker with a runtime_env, and every actor inherits the controller's."""
    options = schema.controller_options
    if options and (options.runtime_env or {}).get("env_vars", {}).items() <= os.environ.items():
        schema.controller_options = None


def _own_cluster_environment(config: dict[str, Any]) -> dict[str, str]:
    if _has_other_applications(config):
        chosen = {PROXY_CALLBACK: "app.http.proxy:shared_middleware"}
    else:  # Ray asks Google's metadata address about any TPU that it sees, and we use none.
        chosen = {PROXY_CALLBACK: "app.http.proxy:middleware", "TPU_VISIBLE_CHIPS": ""}
    callback = os.environ.get(PROXY_CALLBACK, chosen[PROXY_CALLBACK])
    return _OWN_CLUSTER | chosen | (PROXY_CHECKS if callback.startswith("app.http.proxy:") else {})


def _has_other_applications(config: dict[str, Any]) -> bool:
    return len(outrider_applications(config)) < len(config["applications"])


@contextmanager
def _planner() -> Iterator[ProcessPoolExecutor]:
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(1, initializer=_prepare_planner) as pool:
        try:
            yield pool
        except BrokenProcessPool:
            raise ConfigError("The process that reads the model's files was killed.") from None
        finally:
            for child in set(multiprocessing.active_children()) - others:
                child.kill()  # The pool would otherwise wait for a whole download.


def _prepare_planner() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.disable()  # The process is short-lived, and collections take a fifth of the time of its imports.


def _import_folders(config: dict[str, Any]) -> list[str]:
    """Adds the working folder only if needed, since a user's `app` or `engine.py` would shadow ours."""
    return [str(_ROOT), os.getcwd()] if _has_other_applications(config) or Path.cwd() == _ROOT else []


def free_port() -> int:
    for port in random.sample(_PRIVATE_PORTS, len(_PRIVATE_PORTS)):
        with suppress(ConfigError):
            _check_free("127.0.0.1", port)
            return port
    raise ConfigError("No port is free on 127.0.0.1.")


def _check_free(host: str, port: int) -> None:
    if not 0 < port < 65536:
        raise ConfigError(f"The port must be from 1 to 65535, not {port}.")
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, TypeError, ValueError) as error:
        raise ConfigError(f"Cannot listen on {host}:{port}: {_reason(error)}") from None


def check_reachable(address: str) -> None:
    """Fails quickly on an unreachable address, which Ray would retry for minutes."""
    if address == "auto":
        return
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        if url.scheme not in ("", "ray") or not (url.hostname and url.port):
            raise ValueError
    except ValueError:
        raise ConfigError(
            f"--address (or RAY_ADDRESS) must be auto, or the head's HOST:PORT, not {address!r}."
        ) from None
    try:
        socket.create_connection((url.hostname, url.port), _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise ConfigError(f"The Ray cluster at {address} cannot be reached: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error)
