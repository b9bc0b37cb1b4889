"""Compares an application's entry in a Serve config with the one that is running."""

import os
from typing import Any

from app.config.vllm_arguments import parse_server_config, translate

Entry = dict[str, Any]
_PATHS = ("model", "tokenizer", "download_dir")


def proposers_of(entry: Entry) -> Any:
    """As in Serve, an override of the Draft deployment replaces the proposers in `args`."""
    for override in entry.get("deployments") or []:
        if override.get("name") == "Draft" and isinstance(own := override.get("user_config"), dict):
            return own.get("speculative_config")
    return entry["args"].get("speculative_config")


def differing_keys(wanted: Entry, running: Entry) -> list[str]:
    """Returns the keys that differ, apart from the proposers. Two spellings of one setting are equal."""
    ours, theirs = _settings(wanted), _settings(running)
    if "route_prefix" not in wanted:  # The running prefix may have come from --route-prefix.
        del theirs["route_prefix"], ours["route_prefix"]
    return [key for key in ours if ours[key] != theirs[key]]


def _settings(entry: Entry) -> dict[str, Any]:
    args = translate(entry.get("args") or {}) | {"speculative_config": None}
    settings = parse_server_config(args).model_dump()
    settings["served_model_name"] = settings["served_model_name"] or settings["model"]
    # `outrider serve` makes paths absolute, and `serve run` leaves them as they are.
    settings |= {key: os.path.abspath(settings[key]) for key in _PATHS if settings[key]}
    overrides = {each["name"]: dict(each) for each in entry.get("deployments") or []}
    overrides.get("Draft", {}).pop("user_config", None)
    return settings | {
        "route_prefix": entry.get("route_prefix", "/"),
        "runtime_env": entry.get("runtime_env") or {},
        "deployments": {name: each for name, each in overrides.items() if len(each) > 1},
    }
