"""`outrider serve`: from flags or a config file to a Serve config."""

import json
import os
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click

from app.cli.flags import SHORT, read_flags, read_yaml
from app.cli.keys import key_environment
from app.config import ServerConfig
from app.vllm_arguments import RefusedError, flag_of, overlay, translate
from engine.errors import ConfigError

_IMPORT_PATH = "app.main:build"
# For a cluster that is started here and serves nothing else. The user's own values win.
_OWN_CLUSTER = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then binds loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    # Serve would otherwise repeat any X-Request-Id that a client sends.
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "app.http.ids:proxy_middleware",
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


_OWN_FLAGS = {
    "--model NAME": "MODEL, as a flag.",
    "--config FILE": "A YAML file of flags, as vLLM has. The command line overrides it.",
    "--api-key KEY...": "Require one of these keys from clients.",
}
_VLLM_FLAGS = {
    "--enforce-eager": "The same as --no-cuda-graphs.",
    "-dp, --data-parallel-size N": "The same as --num-replicas.",
    "--disable-uvicorn-access-log": "The same as --no-access-log.",
    "--uvicorn-log-level LEVEL": "warning, error and critical turn the access log off.",
    "--spec-method, --spec-model, --spec-tokens": "The method, model and depth of --speculative-config.",
    "--enable-auto-tool-choice": "Accepted, since it is always on.",
    "--kv-cache-dtype, --load-format, ...": "Those of vLLM's engine go to --engine-args, and choose vLLM.",
    "Any other": "Accepted if it asks for what happens anyway, and otherwise refused with the reason.",
}


class _ServeCommand(click.Command):
    """click reads only the options that are declared below. The rest arrive as `flags`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if {"-h", "--help"} & set(args):
            return super().parse_args(ctx, ["--help"])
        try:
            flags = read_flags(args)
        except ConfigError as error:
            raise click.ClickException(str(error)) from None
        own = [f"--{key}={flags.pop(key)}" for key in ("host", "port", "address") if key in flags]
        rest = super().parse_args(ctx, own + ["--dry-run"] * bool(flags.pop("dry_run", False)))
        ctx.params["flags"] = flags
        return rest

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        declared = filter(None, (each.get_help_record(ctx) for each in self.get_params(ctx)))
        sections = {
            "Options": [*_OWN_FLAGS.items(), *declared],
            "Settings, which are also the keys of a config file's args": _config_flags(),
            "More of vLLM's flags": list(_VLLM_FLAGS.items()),
        }
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)


def _config_flags() -> list[tuple[str, str]]:
    short = {name: f"-{letters}, " for letters, name in SHORT.items()}
    rows = []  # the model's own settings first
    fields = ServerConfig.model_fields
    for name in sorted(fields, key=lambda name: name not in ServerConfig.__annotations__):
        field = fields[name]
        rest = f" / --no-{flag_of(name)[2:]}" if field.annotation is bool else " VALUE"
        if name != "model":
            rows.append((short.get(name, "") + flag_of(name) + rest, field.description or ""))
    return rows


@click.command(cls=_ServeCommand, options_metavar="MODEL [OPTIONS]")
@click.option("--host", help="The address to listen on.  [default: 127.0.0.1]")
@click.option("--port", type=click.IntRange(1, 65535), help="The port to listen on.  [default: 8000]")
@click.option(
    "--address", envvar="RAY_ADDRESS", default="local", help="A Ray cluster to run on.  [default: a new one]"
)
@click.option("--dry-run", is_flag=True, help="Print what would run as JSON, and start nothing.")
def serve(host: str | None, port: int | None, address: str, dry_run: bool, flags: dict[str, Any]) -> None:
    """Serve MODEL: a hub name, a folder, a GGUF file or a Serve config file.

    It takes vLLM's command line. Lists and mappings are JSON, or are given key by key, as in
    --speculative-config.method ngram.
    """
    model, keys = str(flags.pop("model", None) or ""), flags.pop("api_key", None)
    try:
        if not model:
            translate(flags)  # an unknown flag may have taken MODEL for its value
            raise click.UsageError("Missing argument 'MODEL'. Give it before the flags.")
        config = serve_config(model, flags, host, port)
        environment = key_environment(keys, address, _ours(config))
        if dry_run:
            _print_plans(model, config)
        else:
            os.environ.update(environment)
            start(config, address)
    except RefusedError as error:
        raise click.ClickException(str(error) if _is_file(model) else error.as_flags()) from None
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


def start(config: dict[str, Any], address: str) -> None:
    """Serves in the foreground. Ray must not have been imported yet."""
    if address == "local":
        os.environ.update(_OWN_CLUSTER | dict(os.environ))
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
        stated = overlay(application.get("args") or {}, args)
        ServerConfig.parse(stated)
        application["args"] = _with_whole_paths(translate(stated))
    given = {key: value for key, value in (("host", host), ("port", port)) if value is not None}
    config["http_options"] = {"host": "127.0.0.1", "port": 8000} | (config.get("http_options") or {}) | given
    return config


def _with_whole_paths(args: dict[str, Any]) -> dict[str, Any]:
    """Workers may have another working folder. A tokenizer that is no folder is a hub name."""
    paths = {key: Path(args[key]) for key in ("download_dir", "tokenizer") if args.get(key)}
    return args | {
        key: str(path.absolute())
        for key, path in paths.items()
        if path.is_dir() or (key == "download_dir" and not str(path).startswith("~"))
    }


def _read(path: Path) -> dict[str, Any]:
    config = read_yaml(path)
    applications = config.get("applications") if isinstance(config, dict) else None
    if not (
        isinstance(applications, list) and applications and all(isinstance(a, dict) for a in applications)
    ):
        raise ConfigError(
            f"{path} is not a Serve config: it has no list of applications. "
            "A file of vLLM's flags follows --config."
        )
    return dict(config)
