"""The subprocess of `GrammarSandbox`. It loads the vocabulary once, and forks to test each grammar."""

import json
import os
import random
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, NoReturn

from tokenizers import Tokenizer

from engine.errors import RequestError
from engine.grammar.matcher import GrammarCompiler, GrammarMatcher

_STACK_BYTES = 1 << 20  # far less than the stacks of the threads that will use the grammar
_WALKED_TOKENS, _WALK_SECONDS = 12, 0.25


class SandboxResult(NamedTuple):
    signal: int  # the signal that killed the child, or 0
    refusal: str = ""
    seconds: float = 0.0  # of CPU time


def _refusal(grammars: GrammarCompiler, grammar: str) -> str:
    try:
        matcher = grammars.matcher(grammar)
    except RequestError as error:
        return str(error)
    matcher.forced()
    if matcher.error:
        return f"The schema or pattern cannot be used: {matcher.error}"
    _walk(matcher)
    # Only the parser's item limit counts here, since random text strains the lexer more than a model's.
    if "items" in (matcher.error or ""):
        return f"The schema or grammar has too many alternatives at one place: {matcher.error}"
    return ""


def _walk(matcher: GrammarMatcher) -> None:
    """Samples a few random tokens under the grammar, to reach limits that only masks run into."""
    answer, draws, deadline = list[int](), random.Random(0), time.thread_time() + _WALK_SECONDS
    while len(answer) < _WALKED_TOKENS and time.thread_time() < deadline:
        if not (allowed := int.from_bytes(matcher.mask() or b"", "little")):
            return
        skipped = draws.randrange(allowed.bit_length())
        allowed >>= skipped
        answer.append(skipped + (allowed & -allowed).bit_length() - 1)
        matcher.follow(answer)


def _as_child(grammars: GrammarCompiler, grammar: str, seconds: float, pipe: int) -> NoReturn:
    try:
        os.close(sys.stdout.fileno())  # Otherwise the ingress would not notice this child's parent die.
        os.close(sys.stdin.fileno())
        signal.setitimer(signal.ITIMER_PROF, seconds)
        refusal = ThreadPoolExecutor(1).submit(_refusal, grammars, grammar).result()
    except BaseException as error:  # llguidance's panics do not derive from Exception.
        refusal = f"The schema or pattern cannot be used: {error}"
    try:
        os.write(pipe, refusal[:2000].encode(errors="replace"))
    finally:
        os._exit(0)


def _try(grammars: GrammarCompiler, grammar: str, seconds: float) -> SandboxResult:
    reading, writing = os.pipe()
    if not (child := os.fork()):
        _as_child(grammars, grammar, seconds, writing)
    os.close(writing)
    with open(reading, encoding="utf-8", errors="replace") as pipe:
        refusal = pipe.read()
    _, status, usage = os.wait4(child, 0)
    return SandboxResult(-os.waitstatus_to_exitcode(status), refusal, usage.ru_utime + usage.ru_stime)


def _serve() -> None:
    """Answers each line of JSON on stdin with a line on stdout. It starts no thread, so that it can fork."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    tokenizer, vocab_size, ends = json.loads(sys.stdin.readline())
    grammars = GrammarCompiler(Tokenizer.from_str(tokenizer), vocab_size, ends)
    for line in sys.stdin:
        print(json.dumps(_try(grammars, *json.loads(line))), flush=True)


if __name__ == "__main__":
    _serve()
