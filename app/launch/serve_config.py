"""Builds a Ray Serve config from a model and flags, or from a config file."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from app.config.fine_tunes import is_dev_mode, lora_pairs
from app.config.flags import read_yaml
from app.config.vllm_arguments import overlay, parse_server_config, translate
from engine.errors import ConfigError

if TYPE_CHECKING:
    from ray.serve.schema import ServeDeploySchema

IMPORT_PATH = "app.main:build"
PROXY_CALLBACK = "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"
# Outrider's watchdog ends a stalled proxy, so Serve's health check need only notice a dead one.
PROXY_CHECKS = {
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "600",
    "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "2",
}
# With these options in its config file, `serve run` installs Outrider's proxy middleware too.
CONTROLLER_OPTIONS = {
    "runtime_env": {"env_vars": {PROXY_CALLBACK: "app.http.proxy:middleware"} | PROXY_CHECKS}
}


def outrider_applications(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [each for each in config["applications"] if each.get("import_path") == IMPORT_PATH]


def is_config_file(model: str) -> bool:
    from engine.loader.gguf.discovery import is_gguf_file

    return model.endswith((".yaml", ".yml")) or (Path(model).is_file() and not is_gguf_file(model))


def serve_config(
    model: str,
    args: dict[str, Any],
    host: str | None,
    port: int | None,
    name: str | None = None,
    route_prefix: str | None = None,
) -> dict[str, Any]:
    if is_config_file(model):
        config = _read(model)
    else:
        path = Path(os.path.expanduser(model))
        # Workers on another node, or with another working folder, need an absolute path. A symlink to a file
        # is not resolved, since the other parts of a split GGUF file are found by the link's name.
        whole = path.resolve() if path.is_dir() else path.absolute()
        named = {"model": str(whole), "served_model_name": model} if path.exists() else {"model": model}
        config = {"applications": [{"name": "outrider", "import_path": IMPORT_PATH, "args": named}]}
    naming = _without_none(name=name, route_prefix=route_prefix)
    if naming and len(outrider_applications(config)) != 1:
        raise ConfigError("--name and --route-prefix need a file with exactly one Outrider application.")
    for application in outrider_applications(config):
        stated = overlay(application.get("args") or {}, args)
        if is_dev_mode():  # The cluster that builds the application may have another environment.
            stated = overlay({"admin_routes": True}, stated)
        parse_server_config(stated)
        application |= naming | {"args": _with_absolute_paths(translate(stated))}
        _check_naming(application.get("name", "default"), application.get("route_prefix", "/"))
    in_file = config.get("http_options") or {}
    config["http_options"] = (
        {"host": "127.0.0.1", "port": 8000} | in_file | _without_none(host=host, port=port)
    )
    return config


def checked_schema(config: dict[str, Any]) -> "ServeDeploySchema":
    from ray.serve.schema import ServeDeploySchema

    try:
        return ServeDeploySchema.model_validate(config)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise ConfigError("Invalid Serve config: " + "; ".join(problems)) from None
    except Exception as error:  # some of Serve's validators take a value's type for granted
        raise ConfigError(f"Invalid Serve config: {error}") from None


def _check_naming(name: object, prefix: object) -> None:
    """Serve would find these faults only after it has built the application, or not at all."""
    if not re.fullmatch(r"[^#]+", str(name)):
        raise ConfigError("The application's name (--name) must not be empty, or have a #.")
    if prefix is not None and not re.fullmatch(r"/|(/[^/{}?#\s]+)+", str(prefix)):
        raise ConfigError(
            "route_prefix (--route-prefix) must be / or a path such as /llm, with no / at its end."
        )


def _without_none(**options: Any) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}


def _with_absolute_paths(args: dict[str, Any]) -> dict[str, Any]:
    """Makes paths absolute for workers in other folders. A tokenizer that is no folder is a hub name."""
    if proposers := args.get("speculative_config"):
        args = args | {"speculative_config": _with_absolute_proposer_paths(proposers)}
    if modules := args.get("lora_modules"):
        pairs = [pair.split("=", 1) for pair in lora_pairs(modules)]
        whole = [f"{name}={os.path.abspath(path) if os.path.isdir(path) else path}" for name, path in pairs]
        args = args | {"lora_modules": whole}
    paths = {key: Path(args[key]) for key in ("download_dir", "tokenizer") if args.get(key)}
    return args | {
        key: str(path.absolute())
        for key, path in paths.items()
        if path.is_dir() or (key == "download_dir" and not str(path).startswith("~"))
    }


def _with_absolute_proposer_paths(proposers: Any) -> Any:
    if isinstance(proposers, list):
        return list(map(_with_absolute_proposer_paths, proposers))
    if not isinstance(proposers, dict):
        return proposers
    paths = {key: proposers[key] for key in ("model", "weights") if os.path.exists(proposers.get(key) or "")}
    whole: dict[str, Any] = {key: os.path.abspath(path) for key, path in paths.items()}
    if learn := proposers.get("learn"):
        whole["learn"] = learn | {"folder": os.path.abspath(os.path.expanduser(learn["folder"]))}
    return proposers | whole


def _read(path: str) -> dict[str, Any]:
    config = read_yaml(path)
    applications = config.get("applications") if isinstance(config, dict) else None
    if not (applications and _is_list_of_mappings(applications)):
        raise ConfigError(
            f"{path} is not a Serve config: it has no list of applications. "
            "A file of vLLM's flags follows --config."
        )
    _mapping(config, "http_options", path)
    for application in applications:
        _mapping(application, "args", path)
        if not _is_list_of_mappings(application.get("deployments") or []):
            raise ConfigError(f"In {path}, deployments must be a list of mappings, each with a name.")
        _mapping(_mapping(application, "runtime_env", path), "env_vars", path)
    return dict(config)


def _is_list_of_mappings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)


def _mapping(parent: dict[str, Any], key: str, path: str) -> dict[str, Any]:
    value = parent.get(key) or {}
    if not isinstance(value, dict):
        raise ConfigError(f"In {path}, {key} must be a mapping of keys to values.")
    return value
