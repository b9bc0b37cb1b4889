"""`outrider serve`: from flags or a config file to a Serve config."""

import json
import os
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click
import yaml

from app.config import ServerConfig
from engine.errors import ConfigError

_IMPORT_PATH = "app.main:build"
# For a cluster that is started here and serves nothing else. The user's own values win.
_OWN_CLUSTER = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then binds loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    # On a busy machine, Ray's defaults starve the workers and kill a proxy that needs 5 s to start.
    "RAY_worker_niceness": "0",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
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
}


def _config_flags(command: Callable[..., None]) -> Callable[..., None]:
    for name, field in reversed(ServerConfig.model_fields.items()):
        flag = "--" + name.replace("_", "-")
        if field.annotation is bool:
            command = click.option(f"{flag}/--no-{flag[2:]}", default=None, help=field.description)(command)
        elif name != "model":
            short = ["-q"] * (name == "quantization")
            command = click.option(flag, *short, metavar="VALUE", help=field.description)(command)
    return command


@click.command()
@click.argument("model")
@click.option("--host", help="The address to listen on.  [default: 127.0.0.1]")
@click.option("--port", type=click.IntRange(1, 65535), help="[default: 8000]")
@click.option(
    "--address", envvar="RAY_ADDRESS", default="local", help="A Ray cluster to run on.  [default: a new one]"
)
@click.option("--dry-run", is_flag=True, help="Print what would run as JSON, and start nothing.")
@_config_flags
def serve(model: str, host: str | None, port: int | None, address: str, dry_run: bool, **flags: Any) -> None:
    """Serve MODEL: a hub name, a folder, a GGUF file or a Serve config file. Lists and mappings are JSON."""
    if address == "local" and not dry_run:
        os.environ.update(_OWN_CLUSTER | dict(os.environ))
    try:
        args = {name: _parse(name, value) for name, value in flags.items() if value is not None}
        config = serve_config(model, args, host, port)
        if dry_run:
            _print_plans(model, config)
        else:
            _start(config, address)
    except ConfigError as error:
        raise click.ClickException(str(error)) from None


def _print_plans(model: str, config: dict[str, Any]) -> None:
    from app.plan import make_plan

    if _is_file(model):
        from app.cli.launch import checked_schema

        checked_schema(config)
    with redirect_stdout(sys.stderr):  # vLLM logs there, and a model's own code may print
        plans = [make_plan(ServerConfig.parse(each["args"])).json() for each in _ours(config)]
    if not plans:
        raise ConfigError(f"{model} has no application with import_path: {_IMPORT_PATH}.")
    click.echo(json.dumps(plans if len(plans) > 1 else plans[0], indent=2))


def _start(config: dict[str, Any], address: str) -> None:
    from app.plan import plan_to_start

    # Another cluster, or a runtime_env, may have files and packages that are not here.
    here = [each for each in _ours(config) if address == "local" and not each.get("runtime_env")]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A process of its own takes transformers' memory with it, and works while this one imports Ray.
    with ProcessPoolExecutor(1) as planner:
        planning = [planner.submit(plan_to_start, ServerConfig.parse(each["args"])) for each in here]
        from app.cli.launch import checked_schema, launch  # Ray reads those variables when it is imported

        schema = checked_schema(config)
        plans = [each.result() for each in planning]
    launch(schema, address, plans)


def _ours(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [each for each in config["applications"] if each.get("import_path") == _IMPORT_PATH]


def _is_file(model: str) -> bool:
    from engine.model.gguf_files.naming import is_gguf_file

    return model.endswith((".yaml", ".yml")) or (Path(model).is_file() and not is_gguf_file(model))


def serve_config(model: str, args: dict[str, Any], host: str | None, port: int | None) -> dict[str, Any]:
    if _is_file(model):
        config = _read(Path(model))
    else:
        path = Path(model).expanduser()
        # Workers on another node, or with another working folder, need the whole path.
        # A file is not followed if it is a link, since its own name leads to its other parts.
        whole = path.resolve() if path.is_dir() else path.absolute()
        named = {"model": str(whole), "served_model_name": model} if path.exists() else {"model": model}
        config = {"applications": [{"name": "outrider", "import_path": _IMPORT_PATH, "args": named}]}
    for application in _ours(config):
        application["args"] = (application.get("args") or {}) | args
        ServerConfig.parse(application["args"])
    given = {key: value for key, value in (("host", host), ("port", port)) if value is not None}
    config["http_options"] = {"host": "127.0.0.1", "port": 8000} | (config.get("http_options") or {}) | given
    return config


def _parse(name: str, value: Any) -> Any:
    if not isinstance(value, str) or name in ("served_model_name", "chat_template", "accelerator_type"):
        return value
    try:
        return yaml.safe_load(value)
    except yaml.YAMLError as error:
        raise ConfigError(f"--{name.replace('_', '-')} is not valid JSON: {error}") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"The config file {path} cannot be read: {error}") from None
    applications = config.get("applications") if isinstance(config, dict) else None
    if not (
        isinstance(applications, list) and applications and all(isinstance(a, dict) for a in applications)
    ):
        raise ConfigError(f"{path} is not a Serve config: it has no list of applications.")
    return dict(config)
