"""Runs the server behind `LLM` in a child process."""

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

from outrider.builtin_types import to_builtin

_READY = "Outrider is ready at"
_ERROR = "Error: "
_PACKAGES = ("app", "deployments", "engine", "proposers")
# These lie below the ephemeral ports, any of which Ray may take before the server listens.
_PORTS = range(26000, 32768)

# A server ends when its stdin closes, so a forked child, such as a pool's worker, must close its copy.
_stdin_pipes: weakref.WeakSet[IO[str]] = weakref.WeakSet()
os.register_at_fork(after_in_child=lambda: [pipe.close() for pipe in _stdin_pipes])


class ServerProcess:
    """A server on a loopback port with a random API key. It ends when the parent process ends."""

    def __init__(self, args: Mapping[str, Any]) -> None:
        """Returns once the server is ready. Raises ValueError, with the cause, if it does not start."""
        port = first_free_port(secrets.SystemRandom().sample(_PORTS, len(_PORTS)))
        self.url, self.key = f"http://127.0.0.1:{port}", secrets.token_urlsafe()
        settings = json.dumps([to_builtin(args), port])
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "app.launch.private"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"OUTRIDER_API_KEY": self.key, "PYTHONPATH": _python_path()},
            text=True,
            errors="replace",
            process_group=0,  # Ctrl-C then stops a batch, and leaves the model loaded.
        )
        self.close = weakref.finalize(self, _stop, process)
        assert process.stdin and process.stdout
        _stdin_pipes.add(process.stdin)
        try:
            print(settings, file=process.stdin, flush=True)
            _wait_until_ready(process)
        except BaseException:
            self.close()
            raise
        # Later log lines would break the progress bar, so they are read and dropped to keep the pipe empty.
        threading.Thread(target=deque, args=(process.stdout, 0), daemon=True).start()


def first_free_port(ports: Iterable[int]) -> int:
    for port in ports:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("None of the ports that were tried is free on 127.0.0.1.")


def _python_path() -> str:
    """PYTHONPATH without folders that would shadow the server's packages, such as an IDE's project."""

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
