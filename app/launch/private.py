"""The server process behind `outrider.LLM`. It reads its settings from stdin, and ends when stdin closes."""

import json
import os
import signal
import sys
import threading

from app.launch.serve_config import serve_config
from app.launch.start import start
from engine.errors import ConfigError

# The batch is the server's only client, so the queue needs no bound and the access log has no reader.
PRIVATE_SETTINGS = {"max_waiting_requests": 1 << 20, "access_log": False}


def _stop_when_closed(channel: int) -> None:
    os.read(channel, 1)
    # The parent may have closed stdout too, and a failed write must not abort the shutdown.
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    args, port = json.loads(sys.stdin.readline())
    threading.Thread(target=_stop_when_closed, args=(sys.stdin.fileno(),), daemon=True).start()
    try:
        start(serve_config(args.pop("model"), PRIVATE_SETTINGS | args, "127.0.0.1", port), "local")
    except (ConfigError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(1)


if __name__ == "__main__":
    main()
