"""Tries each new grammar in a process of its own: compiling one can take for ever, or overflow the stack."""

import asyncio
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from tokenizers import Tokenizer

from engine.errors import RequestError
from engine.grammar import Grammars
from engine.model.spec import ModelSpec

COMPILE_SECONDS = 3.0  # of CPU time
_STACK_BYTES = 1 << 20  # far less than the threads have that will use the grammar
_REMEMBERED = 4096


class Trial:
    def __init__(self, tokenizer: Tokenizer, spec: ModelSpec) -> None:
        self._tokenizer, self._spec = tokenizer, spec
        self._process: subprocess.Popen[str] | None = None
        self._thread = ThreadPoolExecutor(1)
        self._passed: dict[int, None] = {}

    async def check(self, grammar: str | None) -> None:
        if grammar is None or hash(grammar) in self._passed:  # which waits behind no other
            return
        if refusal := await asyncio.wrap_future(self._thread.submit(self._refusal, grammar)):
            raise RequestError(refusal)
        self._passed[hash(grammar)] = None
        if len(self._passed) > _REMEMBERED:
            del self._passed[next(iter(self._passed))]

    def _refusal(self, grammar: str) -> str | None:
        lines = [json.dumps(grammar)]
        if self._process is None or self._process.poll() is not None:
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__], stdin=pipe, stdout=pipe, text=True, env=environment
            )
            lines.insert(
                0,
                json.dumps([self._tokenizer.to_str(), self._spec.vocab_size, list(self._spec.eos_token_ids)]),
            )
        assert self._process.stdin and self._process.stdout
        print(*lines, sep="\n", file=self._process.stdin, flush=True)
        if answer := self._process.stdout.readline():
            return str(json.loads(answer)) or None
        ending = -self._process.wait()
        if ending == signal.SIGPROF:
            return f"The schema or pattern takes more than {COMPILE_SECONDS:g} s to compile."
        if ending in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS):
            return "The schema or pattern is nested too deeply."
        raise RequestError("The process that tries grammars was lost.", 503)


def _answer(grammars: Grammars, grammar: str) -> str:
    try:
        guide = grammars.guide(grammar)
    except RequestError as error:
        return str(error)
    guide.forced()
    return f"The schema or pattern cannot be used: {guide.error}" if guide.error else ""


def _serve() -> None:
    """A line of JSON for each line, until the ingress goes."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.stack_size(_STACK_BYTES)
    tokenizer, vocab_size, ends = json.loads(sys.stdin.readline())
    grammars, thread = Grammars(Tokenizer.from_str(tokenizer), vocab_size, ends), ThreadPoolExecutor(1)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, COMPILE_SECONDS)
        print(json.dumps(thread.submit(_answer, grammars, json.loads(line)).result()), flush=True)


if __name__ == "__main__":
    _serve()
