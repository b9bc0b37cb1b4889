"""Starts or joins a Ray cluster, deploys a Serve config on it, and waits in the foreground for Ctrl-C."""

import logging
import re
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from typing import Any

import ray
from ray import serve
from ray.serve.schema import ServeDeploySchema

from app.launch.interrupts import deferred_interrupts, on_interrupt
from app.launch.progress import StartupProgress, say, shortage, worth_showing
from app.plan.cluster_fit import probed, store_plan
from app.plan.plan import DeploymentPlan
from deployments import internals, placement, serve_internals
from engine.errors import ConfigError
from proposers.options import Hardware

_POLL_SECONDS = 0.25
_WATCH_SECONDS = 2.0


def launch(
    schema: ServeDeploySchema,
    address: str,
    planning: Sequence[Future[DeploymentPlan]],
    folders: Sequence[str],
    job: Callable[[str], None] | None = None,
) -> None:
    """`folders` are where the workers look for modules first. The server ends when `job` does."""
    run = _Launcher(schema, shared=address != "local")
    try:
        _connect(address, folders)
        url = run.start(planning)
        if job:
            run.is_quiet = True  # The workers' lines would break the job's progress bar.
            job(url)
        else:
            run.watch()
    except KeyboardInterrupt:
        say("Finishing the requests under way. Another Ctrl-C stops at once." if run.ready else "Stopping.")
    except (ray.exceptions.RayError, TimeoutError) as error:
        raise ConfigError(f"Ray failed: {_cause(str(error))}") from None
    finally:
        with suppress(KeyboardInterrupt, ray.exceptions.RayError, TimeoutError):
            run.stop()
        on_interrupt(signal.SIG_IGN)  # An interrupted shutdown would leave Ray's processes behind.
        ray.shutdown()


def _connect(address: str, folders: Sequence[str]) -> None:
    say("Starting Ray." if address == "local" else f"Joining the Ray cluster at {address}.")
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    job: Any = None if address.startswith("ray://") else internals.job_importing_from(folders)
    # Ctrl-C would also reach the processes that Ray is forking.
    interrupts = deferred_interrupts() if address == "local" else nullcontext()
    try:
        with interrupts, internals.without_dashboard_and_autoscaler():
            ray.init(
                address,
                namespace="serve",
                include_dashboard=False if address == "local" else None,
                logging_level=logging.ERROR,
                job_config=job,
            )
    except Exception as error:  # Ray raises many kinds, and some are a bare Exception
        failure = (
            "Ray did not start" if address == "local" else f"The Ray cluster at {address} cannot be reached"
        )
        raise ConfigError(f"{failure}: {error}") from None
    on_interrupt(signal.default_int_handler)  # `ray.init` has just installed its own handler.


class _Launcher:
    """Deploys the applications and removes them again, leaving the rest of a shared cluster alone."""

    def __init__(self, schema: ServeDeploySchema, shared: bool) -> None:
        self._schema, self._shared = schema, shared
        self._names = [application.name for application in schema.applications]
        self._started_serve = self._added = self._stopping = self.ready = self.is_quiet = False

    def start(self, planning: Sequence[Future[DeploymentPlan]]) -> str:
        """Returns the URL of the first application."""
        schema = self._schema
        for plan in filter(Future.done, planning):
            plan.result()  # A refused config need not wait for Serve.
        if not (schema.logging_config and "log_level" in schema.logging_config.model_fields_set):
            internals.filter_console(self._should_show)
        if serve_internals.serve_is_running():
            say("Serve is running already, and keeps its own host, port and logging.")
        else:
            say("Starting Serve.")
            self._started_serve = True
            serve_internals.start_serve(schema)
        for plan in planning:
            store_plan(chosen := probed(plan.result()))
            chosen.announce()
        self._added = True  # Set before the call, since an interrupt may come before it returns.
        if clash := serve_internals.add_applications(schema):
            self._added = False
            raise ConfigError(self._refusal(*clash))
        self._wait_until_running()
        url, self.ready = serve_internals.wait_for_routes(), True
        prefixes = [each.route_prefix for each in schema.applications if each.route_prefix]
        places = [url + prefix.rstrip("/") for prefix in prefixes]
        say(f"Outrider is ready at {' and '.join(places) or 'no HTTP route'}")
        return places[0] if places else url

    def watch(self) -> None:
        while True:
            time.sleep(_WATCH_SECONDS if self._shared else 3600)
            if self._shared:
                self._check_present()

    def stop(self) -> None:
        self._stopping = True
        if not (self._shared or self.ready):
            return  # The cluster ends with this process, and no request is in flight.
        if self._added:  # Drain the applications first, since stopping Serve cuts the HTTP connections.
            serve_internals.delete_applications(
                serve_internals.still_deployed(self._schema) if self._shared else self._names
            )
        if self._started_serve and not (self._shared and serve.status().applications):
            serve_internals.stop_serve()

    def _should_show(self, source: str, line: str) -> bool:
        """Hides the Router's log during shutdown, when it would report the other deployments as lost."""
        is_hidden = self.is_quiet or (self._stopping and source.endswith(":Router"))
        return worth_showing(self._names, source, line) and not is_hidden

    def _refusal(self, other: str, prefix: str | None) -> str:
        if other in self._names:
            return (
                f"The cluster already has an application named {other!r}. Choose another --name, "
                f"or remove that one with serve.delete({other!r})."
            )
        return (
            f"The cluster's application {other!r} already has the route prefix {prefix}. "
            "Choose another, as in --route-prefix /llm."
        )

    def _check_present(self) -> None:
        if gone := set(self._names) - set(serve_internals.still_deployed(self._schema)):
            raise ConfigError(f"Another client of the cluster has deleted or replaced {min(gone)!r}.")

    def _wait_until_running(self) -> None:
        drafting = {each.name for each in self._schema.applications if each.args.get("speculative_config")}
        progress = {name: StartupProgress(f"{name}: " * (len(self._names) > 1)) for name in self._names}
        while True:
            statuses = {name: serve_internals.application_status(name) for name in self._names}
            lacking = _missing_resources()
            self._check_present()
            for name, status in statuses.items():
                application, deployments = status.app_status, status.deployment_statuses
                if application.status == "DEPLOY_FAILED":
                    failed = [each.message for each in deployments if each.status == "DEPLOY_FAILED"]
                    raise ConfigError(_cause("\n".join([application.message, *failed])))
                ready = {each.name: each.status == "HEALTHY" for each in deployments}
                if name not in drafting:
                    ready.pop("Draft", None)
                progress[name].update(ready, lacking)
            if all(status.app_status.status == "RUNNING" for status in statuses.values()):
                return
            time.sleep(_POLL_SECONDS)


def _missing_resources() -> str:
    # Outrider's workers are told from others on the cluster by the amount of CPU that they request.
    our_cpus = placement.bundle(Hardware.parse({"device": "cpu"}))["CPU"]
    waiting = [request for request in internals.unmet_requests() if request.get("CPU") == our_cpus]
    return shortage(waiting, ray.available_resources(), ray.cluster_resources()) if waiting else ""


def _cause(message: str) -> str:
    """Extracts the original error from Serve's traceback."""
    if ours := re.findall(r"ConfigError: (.*)", message):
        return str(ours[-1])
    errors = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", message, re.MULTILINE)
    return f"{errors[-1] if errors else message}\nMore is in {internals.log_folder()}."
