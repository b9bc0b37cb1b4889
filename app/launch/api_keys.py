"""Passes `--api-key` to the ingress, through the environment that a new Ray cluster inherits."""

import os
from collections.abc import Sequence
from typing import Any

import click

from engine.errors import ConfigError

_VARIABLE = "OUTRIDER_API_KEY"


def key_environment(given: Any, address: str, applications: Sequence[dict[str, Any]]) -> dict[str, str]:
    """Returns the environment variables that carry the keys. No error message may quote a key."""
    if given is None:
        return _from_vllms_variable(address)
    keys = given if isinstance(given, list) else [given]
    if not (keys and all(isinstance(key, str) and key.split() == [key] for key in keys)):
        raise ConfigError("Each --api-key must be text that is not empty and has no spaces.")
    if address != "local":
        raise ConfigError(
            f"--api-key cannot reach a cluster that is already running. Set {_VARIABLE} where Ray starts."
        )
    if any(_VARIABLE in ((each.get("runtime_env") or {}).get("env_vars") or {}) for each in applications):
        raise ConfigError(f"--api-key would lose to the {_VARIABLE} in the file's runtime_env.")
    return {_VARIABLE: "\n".join(keys)}


def _from_vllms_variable(address: str) -> dict[str, str]:
    """Honours VLLM_API_KEY, so that a user who comes from vLLM does not get an open server by surprise."""
    if os.environ.get(_VARIABLE) or not (key := os.environ.get("VLLM_API_KEY")):
        return {}
    if address != "local":
        click.echo(f"VLLM_API_KEY does not reach a running cluster. Set {_VARIABLE} there.", err=True)
        return {}
    click.echo("Requests need the key in VLLM_API_KEY.", err=True)
    return {_VARIABLE: key}
