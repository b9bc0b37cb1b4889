"""The life of the process behind `LLM`, with a small program in the server's place."""

import multiprocessing
import subprocess
import sys

import pytest

from outrider.process import ServerProcess

# Like the server, it says that it is ready, and ends when its input does.
STAND_IN = "import sys; input(); print('Outrider is ready at', flush=True); sys.stdin.read()"


@pytest.mark.timeout(60)
@pytest.mark.usefixtures("room_to_fork")
def test_closing_does_not_wait_for_forked_workers(monkeypatch):
    popen, started = subprocess.Popen, []

    def start(command, **options):
        started.append(popen([sys.executable, "-c", STAND_IN], **options))
        return started[0]

    monkeypatch.setattr(subprocess, "Popen", start)
    server = ServerProcess({"model": "any"})
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(abs, (-1,)) == 1
        assert started[0].poll() is None
        server.close()
        assert started[0].poll() == 0
