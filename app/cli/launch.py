"""Runs a Serve config in the foreground until it is interrupted, or fails."""

import logging
import re
import signal
import socket
import time
from collections.abc import Sequence
from typing import Any

import click
import ray
from pydantic import ValidationError
from ray import serve
from ray.serve.schema import ServeDeploySchema

from app.plan import Plan
from app.resolve import hand_over
from deployments import internals
from engine.errors import ConfigError


def checked_schema(config: dict[str, Any]) -> ServeDeploySchema:
    # Serve would print the traceback of a failed start, whose cause is reported below.
    config.setdefault("logging_config", {"log_level": "CRITICAL", "enable_access_log": False})
    try:
        return ServeDeploySchema.model_validate(config)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise ConfigError("Invalid Serve config: " + "; ".join(problems)) from None


def launch(schema: ServeDeploySchema, address: str, plans: Sequence[Plan]) -> None:
    host, port = schema.http_options.host or "127.0.0.1", schema.http_options.port
    if address == "local":
        _check_free(host, port)
    try:
        ray.init(
            address,
            namespace="serve",
            include_dashboard=False if address == "local" else None,
            logging_level=logging.WARNING,
        )
    except ConnectionError as error:
        raise ConfigError(f"The Ray cluster at {address} cannot be reached: {error}") from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has just set its own
    try:
        click.echo("Loading the models. The first start also downloads them.", err=True)
        for plan in plans:
            hand_over(plan)
        internals.deploy(schema)
        _wait_until_running()
        click.echo(f"Outrider is ready at http://{host}:{port}", err=True)
        while True:
            time.sleep(3600)
    except KeyboardInterrupt:
        click.echo("Finishing the requests under way.", err=True)
        for application in schema.applications:
            serve.delete(application.name)  # first, since shutting down cuts the HTTP connections
        serve.shutdown()
    except ConfigError:
        if address != "local":
            serve.shutdown()
        raise
    finally:
        ray.shutdown()


def _check_free(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise ConfigError(f"Cannot listen on {host}:{port}: {error.strerror}") from None


def _wait_until_running() -> None:
    while True:
        applications = serve.status().applications.values()
        for application in applications:
            if application.status == "DEPLOY_FAILED":
                failed = [d.message for d in application.deployments.values() if d.status == "DEPLOY_FAILED"]
                raise ConfigError(_cause("\n".join([application.message, *failed])))
        if applications and all(application.status == "RUNNING" for application in applications):
            return
        time.sleep(0.25)


def _cause(message: str) -> str:
    """Our own message out of Serve's traceback. An unforeseen error keeps its traceback."""
    ours = re.findall(r"ConfigError: (.*)", message)
    return str(ours[-1]) if ours else message
