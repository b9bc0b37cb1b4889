"""Test-compiles each new grammar in a subprocess, since compiling can hang or overflow the stack."""

import asyncio
import contextlib
import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
from tokenizers import Tokenizer

from app.grammar import sandbox_process
from app.grammar.sandbox_process import SandboxResult
from engine.errors import RequestError
from engine.grammar.matcher import without_request_tag
from engine.model.spec import ModelSpec

COMPILE_SECONDS = 3.0  # of CPU time, as are the next two
_QUICK_SECONDS = 0.1  # the longest that one grammar may occupy the quick process
# Grammars that compile more slowly are tested for every request, so that they queue here and not in a router.
_CACHED_SECONDS = 0.5
_STALL_SECONDS = 3.0  # A process that uses no CPU time for this long is taken as stalled, and killed.
_QUEUE_SECONDS = 15.0
_CACHE_SIZE = 4096


class GrammarSandbox:
    """Keeps dangerous grammars from the routers. One that is slow to compile moves to a second process.

    Only successes are cached, so a grammar that was refused on a busy machine is tried again.
    """

    def __init__(self, tokenizer: Tokenizer, spec: ModelSpec) -> None:
        self._quick, self._slow = _SandboxProcess(tokenizer, spec), _SandboxProcess(tokenizer, spec)
        self._passed: dict[bytes, None] = {}
        self._lock = threading.Lock()

    async def check(self, grammar: str | None) -> None:
        if grammar is None:
            return
        grammar = without_request_tag(grammar)
        digest = hashlib.sha256(grammar.encode()).digest()
        if digest in self._passed:  # A cached grammar does not wait in the queue.
            return
        for box, seconds in ((self._quick, _QUICK_SECONDS), (self._slow, COMPILE_SECONDS)):
            trying = box.thread.submit(self._try, box, grammar, digest, seconds, time.monotonic())
            if await asyncio.wrap_future(trying):
                return
        raise RequestError(f"The schema or pattern takes more than {COMPILE_SECONDS:g} s to compile.")

    def _try(
        self, box: "_SandboxProcess", grammar: str, digest: bytes, seconds: float, queued: float
    ) -> bool:
        """Returns True if the grammar passed, and False if it ran out of time. A bad grammar raises."""
        if digest in self._passed:
            return True
        if time.monotonic() - queued > _QUEUE_SECONDS:
            raise RequestError("The server is busy compiling other schemas and patterns. Try again.", 503)
        outcome = box.run(grammar, seconds)
        if outcome.signal == signal.SIGPROF:
            return False
        if outcome.signal in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS):
            raise RequestError("The schema or pattern is nested too deeply.")
        if outcome.signal:
            raise RequestError("The process that tries grammars was lost. Try again.", 503)
        if outcome.refusal:
            raise RequestError(outcome.refusal)
        if outcome.seconds <= _CACHED_SECONDS:
            with self._lock:
                self._passed[digest] = None
                if len(self._passed) > _CACHE_SIZE:
                    del self._passed[next(iter(self._passed))]
        return True


class _SandboxProcess:
    """A subprocess that tests one grammar at a time, and the thread that talks to it."""

    def __init__(self, tokenizer: Tokenizer, spec: ModelSpec) -> None:
        self.thread = ThreadPoolExecutor(1)
        self._tokenizer, self._spec = tokenizer, spec
        self._process: subprocess.Popen[str] | None = None

    def run(self, grammar: str, seconds: float) -> SandboxResult:
        lines = [json.dumps([grammar, seconds])]
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                [sys.executable, "-m", sandbox_process.__name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"},
                start_new_session=True,  # The process can then be killed together with its child.
            )
            vocabulary = [self._tokenizer.to_str(), self._spec.vocab_size, list(self._spec.eos_token_ids)]
            lines.insert(0, json.dumps(vocabulary))
        process, done = self._process, threading.Event()
        assert process.stdin and process.stdout
        threading.Thread(target=_kill_if_stalled, args=(process.pid, done), daemon=True).start()
        try:
            print(*lines, sep="\n", file=process.stdin, flush=True)
            return SandboxResult(*json.loads(process.stdout.readline()))
        except (OSError, ValueError):
            _kill(process.pid)
            with contextlib.suppress(OSError):
                process.stdin.close()
            process.stdout.close()
            process.wait()
            return SandboxResult(signal.SIGKILL)
        finally:
            done.set()


def _kill_if_stalled(pid: int, done: threading.Event) -> None:
    before = None
    while not done.wait(_STALL_SECONDS):
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            used = [each.cpu_times() for each in (process, *process.children())]
            if used == before:
                return _kill(pid)
            before = used


def _kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
