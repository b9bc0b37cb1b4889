"""`outrider update`: changes the proposers of a running server."""

import os
import socket
import sys
from contextlib import redirect_stdout, suppress
from typing import Any
from urllib.parse import urlsplit

import click

from app.config.flags import VllmStyleCommand
from app.config.vllm_arguments import RefusedArgumentsError, flag_of
from app.launch.serve_config import is_config_file, outrider_applications, serve_config
from app.launch.start import check_reachable
from app.update.difference import Entry, differing_keys, proposers_of
from app.update.discovery import choose, local_servers
from engine.errors import ConfigError
from proposers.registry import parse_live_config

_PROPOSER_FLAGS = {"speculative_config", "spec_method", "spec_model", "spec_tokens"}
_HTTP_2_PREFACE, _PROBE_SECONDS = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 5.0
_ANY_MODEL = "outrider/any-model"  # A placeholder, so that proposers can be parsed without CONFIG.


@click.command(cls=VllmStyleCommand, options_metavar="[CONFIG] [OPTIONS]")
@click.option(
    "--speculative-config",
    metavar="JSON",
    expose_value=False,
    help="The new proposers: one, a list, or null for none.",
)
@click.option(
    "--address",
    envvar="RAY_ADDRESS",
    default="local",
    help="The server's Ray cluster.  [default: that of the `outrider serve` on this machine]",
)
@click.option("--name", help="Of the Serve application.  [default: CONFIG's, or the only one]")
def update(address: str, name: str | None, flags: dict[str, Any]) -> None:
    """Change a running server's proposers, and wait until they serve.

    CONFIG is the server's config file, or its MODEL, with any flags that it was started with. It may differ
    from the running one only in its proposers. --speculative-config alone needs no CONFIG.
    """
    config = str(flags.pop("model", None) or "")
    entry = _read_entry(config, flags, name)
    name = name or (entry.get("name") if config and is_config_file(config) else None)
    proposers = (
        entry["args"].get("speculative_config") if flags.keys() & _PROPOSER_FLAGS else proposers_of(entry)
    )
    labels = [options.label for options in parse_live_config({"speculative_config": proposers})]
    address = _prepare_connection(address, name)
    from app.update import cluster  # Ray reads its variables when it is imported.

    # Ray prints the cluster's warnings, which are no part of the result.
    with redirect_stdout(sys.stderr), cluster.connected(address):
        name = cluster.find_application(name)
        if config and (keys := differing_keys(entry, cluster.running_entry(name))):
            raise ConfigError(
                f"Only proposers can change while it serves, but {config} differs from the running {name!r} "
                f"in: {', '.join(keys)}. Restart the server for that, or give only --speculative-config."
            )
        click.echo(f"Changing the proposers of {name!r}.", err=True)
        try:
            cluster.change_proposers(name, proposers)
        except KeyboardInterrupt:
            raise click.ClickException("Interrupted. The server goes on with the change.") from None
    click.echo(f"{name!r} now serves with {', '.join(labels) or 'no proposer'}.")


def _read_entry(config: str, flags: dict[str, Any], name: str | None) -> Entry:
    """Builds the application's Serve config entry, as `outrider serve` would from the same arguments."""
    if not config and not flags.keys() & _PROPOSER_FLAGS:
        raise click.UsageError("Give CONFIG or --speculative-config.")
    if not config and (others := sorted(flags.keys() - _PROPOSER_FLAGS)):
        raise ConfigError(
            f"Only proposers can change while it serves, and not {', '.join(map(flag_of, others))}."
        )
    # These flags of `outrider serve` are not part of the application's entry.
    args = {key: value for key, value in flags.items() if key not in ("host", "port", "api_key")}
    prefix = args.pop("route_prefix", None)
    try:
        entries = outrider_applications(
            serve_config(config or _ANY_MODEL, args, None, None, route_prefix=prefix)
        )
    except RefusedArgumentsError as error:
        raise ConfigError(str(error) if config and is_config_file(config) else error.as_flags()) from None
    chosen = [each for each in entries if each.get("name") == name] or entries
    if len(chosen) != 1:
        raise ConfigError(f"{config} has {len(chosen)} Outrider applications. It needs one, or --name.")
    return chosen[0]


def _prepare_connection(address: str, name: str | None) -> str:
    """Returns the cluster's address, and sets the variables that Ray needs to reach it."""
    servers = local_servers()
    server = (
        choose(servers, name)
        if address == "local"
        else next((s for s in servers if s.address == address), None)
    )
    if server:
        os.environ.update(server.environment)
        address = server.address
    check_reachable(address)
    if _answers_in_http_1(address):
        raise ConfigError(
            f"{address} is an HTTP server, but --address takes the address of the Ray cluster. "
            "Leave it out for a server that `outrider serve` started on this machine, or try auto."
        )
    return address


def _answers_in_http_1(address: str) -> bool:
    """Ray speaks HTTP/2, and would keep trying the API's port or the dashboard's for many minutes."""
    url = urlsplit(address if "://" in address else f"//{address}")
    if not (url.hostname and url.port):
        return False
    with suppress(OSError), socket.create_connection((url.hostname, url.port), _PROBE_SECONDS) as connection:
        connection.sendall(_HTTP_2_PREFACE)
        return connection.recv(16).startswith(b"HTTP/1")
    return False
