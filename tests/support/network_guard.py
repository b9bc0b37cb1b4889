"""Has every Python process of a command record and refuse whatever it addresses beyond loopback.

The file is copied as `sitecustomize`. An audit hook runs before the system call, so nothing leaves.
"""

import ipaddress
import os
import shutil
import socket
import sys

# Where each audit event has its host, or its pair of host and port.
_ADDRESS_AT = {
    "socket.getaddrinfo": 0,
    "socket.gethostbyname": 0,
    "socket.connect": 1,
    "socket.sendto": 1,
    "socket.sendmsg": 1,
}


def foreign_host(event, args):
    """The host that an audit event names, if that is not this machine."""
    if event not in _ADDRESS_AT:
        return None
    host = args[_ADDRESS_AT[event]]
    if _ADDRESS_AT[event]:
        host = host[0] if isinstance(host, tuple) else None  # Anything else is a Unix socket's path.
    host = host.decode() if isinstance(host, bytes) else host
    if host in (None, "", "localhost", socket.gethostname()):
        return None
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host
    return None if address.is_loopback or address.is_unspecified else host


def install(process):
    folder = process.home / "guard"
    folder.mkdir()
    shutil.copy(__file__, folder / "sitecustomize.py")
    process.environment["PYTHONPATH"] += f"{os.pathsep}{folder}"


def read(process):
    """The ids of the processes that were guarded, and what they attempted."""
    lines = (process.home / "guard" / "record").read_text().splitlines()
    return {int(line) for line in lines if line.isdigit()}, [line for line in lines if not line.isdigit()]


def _record(line):
    with open(os.path.join(os.path.dirname(__file__), "record"), "a") as record:
        record.write(f"{line}\n")


def _refuse_foreign(event, args):
    if host := foreign_host(event, args):
        _record(f"{sys.argv[:1]} {event} {host}")
        raise ConnectionRefusedError(f"{host} is not this machine")


if __name__ == "sitecustomize":
    sys.addaudithook(_refuse_foreign)
    _record(os.getpid())
    os.register_at_fork(after_in_child=lambda: _record(os.getpid()))
