"""The Ray calls of `outrider update`. They go to the Draft deployment, and leave Serve's config unchanged."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray import serve
from ray.serve.exceptions import RayServeException

from deployments import serve_internals
from engine.errors import ConfigError

_OUR_DEPLOYMENTS = {"Draft", "Router", "Target"}


@contextmanager
def connected(address: str) -> Iterator[None]:
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    try:
        ray.init(address, namespace="serve", logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:  # Ray raises many kinds, and some are a bare Exception.
        raise ConfigError(f"The Ray cluster at {address} cannot be reached: {error}") from None
    try:
        yield
    except (ray.exceptions.RayError, RayServeException) as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise ConfigError(f"The server did not answer, so see /stats for what serves: {cause}") from None
    finally:
        ray.shutdown()


def find_application(name: str | None) -> str:
    """Returns the name of the Outrider application to update: `name`, or else the only one."""
    applications = serve.status().applications
    names = sorted(key for key, each in applications.items() if each.deployments.keys() >= _OUR_DEPLOYMENTS)
    if not names:
        raise ConfigError("The cluster has no Outrider application, or it is only just starting.")
    if (name is None and len(names) > 1) or name not in (None, *names):
        fault = f"no Outrider application named {name!r}" if name else "several Outrider applications"
        raise ConfigError(f"The cluster has {fault}. Choose one with --name: {', '.join(names)}.")
    chosen = name or names[0]
    if (status := applications[chosen].status.value) in ("DEPLOY_FAILED", "DELETING"):
        raise ConfigError(f"The application {chosen!r} is not serving. Its status is {status}.")
    return chosen


def running_entry(name: str) -> dict[str, Any]:
    if (entry := serve_internals.application_config(name)) is None:
        raise ConfigError(
            f"The application {name!r} was not deployed from a config, so there is none to compare. "
            "Give only --speculative-config."
        )
    return entry


def change_proposers(name: str, proposers: Any) -> None:
    """Returns once the new proposers serve. Raises ConfigError if the change was rolled back."""
    draft = serve.get_deployment_handle("Draft", name)
    if cause := draft.update.remote({"speculative_config": proposers}).result():
        raise ConfigError(f"The proposers were not changed: {cause}")
