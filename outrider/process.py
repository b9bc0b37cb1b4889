"""A private server, in a process of its own that ends with this one."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

from outrider.plain import plain

_READY = "Outrider is ready at"
_ERROR = "Error: "
_PACKAGES = ("app", "deployments", "engine", "proposers")
# Below those that the system hands out, any of which Ray may take before the server listens.
_PORTS = range(26000, 32768)

# A server ends when its input closes, so a forked child, such as a pool's worker, must not keep that open.
_lifelines: weakref.WeakSet[IO[str]] = weakref.WeakSet()
os.register_at_fork(after_in_child=lambda: [pipe.close() for pipe in _lifelines])


class ServerProcess:
    def __init__(self, args: Mapping[str, Any]) -> None:
        """Returns once it is ready. Raises ValueError, with the cause, if it does not start."""
        port = first_free_port(secrets.SystemRandom().sample(_PORTS, len(_PORTS)))
        self.url, self.key = f"http://127.0.0.1:{port}", secrets.token_urlsafe()
        order = json.dumps([plain(args), port])
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "app.cli.private"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"OUTRIDER_API_KEY": self.key, "PYTHONPATH": _python_path()},
            text=True,
            errors="replace",
            process_group=0,  # Ctrl-C then stops a batch, and leaves the model loaded
        )
        self.close = weakref.finalize(self, _stop, process)
        assert process.stdin and process.stdout
        _lifelines.add(process.stdin)
        try:
            print(order, file=process.stdin, flush=True)
            _wait_until_ready(process)
        except BaseException:
            self.close()
            raise
        # What it goes on to log would break the progress bar, but must be read.
        threading.Thread(target=deque, args=(process.stdout, 0), daemon=True).start()


def first_free_port(ports: Iterable[int]) -> int:
    for port in ports:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("None of the ports that were tried is free on 127.0.0.1.")


def _python_path() -> str:
    """Without the folders that would hide the server's packages: an IDE puts the user's project there."""

    def hides(folder: str) -> bool:
        return Path(folder).resolve() != Path(__file__).resolve().parents[1] and any(
            os.path.exists(os.path.join(folder, name + end))
            for name in _PACKAGES
            for end in (".py", "/__init__.py")
        )

    return os.pathsep.join(
        each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if not hides(each)
    )


def _wait_until_ready(process: "subprocess.Popen[str]") -> None:
    assert process.stdout
    for line in process.stdout:
        if _READY in line:
            return
        if line.startswith(_ERROR):
            raise ValueError((line.removeprefix(_ERROR) + process.stdout.read()).strip())
        sys.stderr.write(line)
    raise ValueError(f"The server ended with status {process.wait()} before it was ready.")


def _stop(process: "subprocess.Popen[str]") -> None:
    assert process.stdin
    process.stdin.close()
    process.wait()
