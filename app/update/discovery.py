"""Finds the servers that this user has started on this machine with `outrider serve`.

Their clusters have no dashboard, and Ray's own search finds only the cluster that started last. This file
reads the process table instead, so a killed server leaves no stale record.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import dropwhile, pairwise
from pathlib import Path

import psutil

from app.config.flags import read_flags
from engine.errors import ConfigError

# A client must agree with its cluster on the token, and on whether Ray binds loopback.
_CLUSTER_VARIABLES = (
    "RAY_AUTH_MODE",
    "RAY_AUTH_TOKEN",
    "RAY_AUTH_TOKEN_PATH",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER",
)


@dataclass(frozen=True, slots=True)
class LocalServer:
    address: str  # The address of the server's Ray cluster.
    description: str
    names: frozenset[str]  # The names of its applications, as far as its process titles show them.
    environment: dict[str, str] = field(repr=False)


def local_servers() -> list[LocalServer]:
    """Lists the servers with this user's id and home folder, where Ray keeps its authentication token."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, ConfigError):
            if process.uids().real == os.getuid() and (server := _server_of(process)):
                found.append(server)
    return found


def choose(servers: Sequence[LocalServer], name: str | None) -> LocalServer:
    """Picks the only cluster, or the only cluster that has an application called `name`."""
    if not servers:
        raise ConfigError(
            "No server that you started with `outrider serve` runs on this machine. "
            "Reach any other with --address, which takes auto or the HOST:PORT of its Ray cluster."
        )
    named = [server for server in servers if name in server.names] or servers
    if len({server.address for server in named}) > 1:
        choices = "".join(f"\n  --address {each.address}  ({each.description})" for each in named)
        raise ConfigError(f"Several servers are running. Choose one:{choices}")
    return named[0]


def _server_of(process: psutil.Process) -> LocalServer | None:
    # Options of Python itself, such as -u, come before the script's name.
    words = list(dropwhile(lambda word: word.startswith("-"), process.cmdline()[1:]))
    if len(words) < 3 or (Path(words[0]).name, words[1]) != ("outrider", "serve"):
        return None
    if process.environ().get("HOME") != os.environ.get("HOME"):
        return None
    flags = _flags(words[2:])
    names, address, source = {flags["name"]} if "name" in flags else set(), None, process
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            line = " ".join(child.cmdline())
            names.update(re.findall(r"^ray::ServeReplica:(.+):Draft\b", line))
            if child.name() == "raylet" and (own := re.search(r"--gcs-address=(\S+)", line)):
                address, source = own[1], child
    environment = source.environ()
    address = address or flags.get("address") or environment.get("RAY_ADDRESS")
    if not address or address == "local":  # The server has not started its cluster yet.
        return None
    facts = [f"process {process.pid}", *(f"{key} {flags[key]}" for key in ("model", "port") if key in flags)]
    kept = {key: environment[key] for key in _CLUSTER_VARIABLES if key in environment}
    return LocalServer(
        address, ", ".join([*facts, *(f"name {n}" for n in sorted(names))]), frozenset(names), kept
    )


def _flags(words: list[str]) -> dict[str, str]:
    """Parses a server's flags, except --config, whose path is relative to another working folder."""
    own = [word for before, word in pairwise(["", *words]) if "--config" not in (before, word.split("=")[0])]
    return {key: str(value) for key, value in read_flags(own).items()}
