"""`outrider serve`: its options and its help."""

import json
import os
import sys
from contextlib import redirect_stdout
from typing import Any

import click

from app.config.flags import SHORT, VllmStyleCommand
from app.config.server import ServerConfig
from app.config.vllm_arguments import RefusedArgumentsError, flag_of, parse_server_config, translate
from app.launch.api_keys import key_environment
from app.launch.serve_config import (
    IMPORT_PATH,
    checked_schema,
    is_config_file,
    outrider_applications,
    serve_config,
)
from app.launch.start import start
from engine.device.batch_limits import GPUS
from engine.errors import ConfigError
from engine.loader import hub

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


class _ServeCommand(VllmStyleCommand):
    """Lists the config's keys and vLLM's flags in the help too."""

    click_options = ("host", "port", "address", "name", "route_prefix", "gpu")

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        rest = super().parse_args(ctx, args)
        ctx.params["dry_run"] = bool(ctx.params.get("flags", {}).pop("dry_run", False))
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
    rows = []  # `ServerConfig`'s own fields come before the inherited ones.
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
@click.option("--name", help="Of the Serve application.  [default: outrider]")
@click.option("--route-prefix", help="The path under which it is served.  [default: /]")
@click.option("--dry-run", is_flag=True, help="Print what would run as JSON, and start nothing.")
@click.option(
    "--gpu",
    type=click.Choice(list(GPUS), case_sensitive=False),
    metavar="NAME",
    help="With --dry-run, plan for a GPU such as H100.",
)
def serve(
    host: str | None,
    port: int | None,
    address: str,
    dry_run: bool,
    gpu: str | None,
    flags: dict[str, Any],
    **naming: str | None,
) -> None:
    """Serve MODEL: a hub name, a folder, a GGUF file or a Serve config file.

    It takes vLLM's command line. Lists and mappings are JSON, or are given key by key, as in
    --speculative-config.method ngram.
    """
    model, keys = str(flags.pop("model", None) or ""), flags.pop("api_key", None)
    try:
        if not model:
            translate(flags)  # an unknown flag may have taken MODEL for its value
            raise click.UsageError("Missing argument 'MODEL'. Give it before the flags.")
        config = serve_config(model, flags, host, port, **naming)
        environment = key_environment(keys, address, outrider_applications(config))
        if dry_run:
            _print_plans(model, config, gpu)
        elif gpu:
            raise click.UsageError("--gpu is only for --dry-run. To choose GPUs, set --accelerator-type.")
        else:
            os.environ.update(environment)
            start(config, address)
    except RefusedArgumentsError as error:
        raise click.ClickException(str(error) if is_config_file(model) else error.as_flags()) from None


def _print_plans(model: str, config: dict[str, Any], gpu: str | None) -> None:
    from app.plan.gpu_fit import gpu_fit
    from app.plan.plan import make_plan

    def described(own: ServerConfig) -> dict[str, Any]:
        if not gpu:
            return make_plan(own).json()
        if own.device == "cpu":
            raise ConfigError(f"--gpu {gpu} contradicts device: cpu.")
        plan = make_plan(own)
        with hub.download_to(own.download_dir):
            return plan.json() | {"gpu": gpu_fit(gpu, plan.resolved, own.trust_remote_code)}

    if is_config_file(model):
        checked_schema(config)
    with redirect_stdout(sys.stderr):  # vLLM logs to stdout, and a model's own code may print.
        plans = [described(parse_server_config(each["args"])) for each in outrider_applications(config)]
    if not plans:
        raise ConfigError(f"{model} has no application with import_path: {IMPORT_PATH}.")
    click.echo(json.dumps(plans if len(plans) > 1 else plans[0], indent=2))
