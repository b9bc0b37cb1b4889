"""Structured output: compiles grammars with llguidance, and computes the masks of the tokens they allow.

All copies of an `LLMatcher` share one lexer, even those from `deep_copy`. The lexer only grows, and past a
limit it fails for every copy. Each request therefore compiles its own grammar, which is freed with it.
"""

import asyncio
import functools
import json
import re
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakSet, WeakValueDictionary

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from engine.errors import RequestError
from engine.grammar import gbnf
from engine.grammar.mask_time_budget import MaskTimeBudget

T = TypeVar("T")

# A JSON object needs four parser items per optional property. The limit per step still bounds the work.
_LIMITS = LLParserLimits(max_items_in_row=LLParserLimits().step_max_items, verbose_errors=False)
_RENEW_SECONDS = 0.1  # A grammar that took more CPU time to compile is never recompiled after a failure.
_ADMIT_SECONDS = 1.0  # how long a precompiled grammar is kept alive for its request to be submitted
_COMPILERS = 8
_NESTED = re.compile(r'(?m)^(\w+): %grammar (".*")$')
_OWNER = re.compile(r"\A# [0-9a-f]{32}\n")


def nested(grammar: str) -> str:
    """Wraps a client's GBNF or Lark as a rule's body. The slow conversion happens when it is compiled."""
    return f"%grammar {json.dumps(grammar)}"


def with_request_tag(grammar: str) -> str:
    """Makes a grammar's text unique, since equal texts share a compiled grammar and a time budget."""
    return f"# {uuid.uuid4().hex}\n{grammar}"


def without_request_tag(grammar: str) -> str:
    return _OWNER.sub("", grammar)


class CompiledGrammar:
    """One request's compiled grammar and time budget, which the request's choices share."""

    def __init__(
        self, compile: Callable[[], LLMatcher], ends: Collection[int], budget: MaskTimeBudget
    ) -> None:
        self.ends, self.budget, self._compile = ends, budget, compile
        began = time.thread_time()
        self.start, self._failed = compile(), False
        self._renewable = time.thread_time() - began <= _RENEW_SECONDS

    def note_failure(self, start: LLMatcher) -> None:
        """Notes that a copy of `start` has failed, which may have broken the lexer that all copies share."""
        self._failed |= start is self.start

    def renewed(self) -> LLMatcher:
        """Returns the initial matcher, recompiled first if a copy has failed and compiling is quick."""
        if self._failed and self._renewable:
            self.start, self._failed = self._compile(), False
        return self.start


class GrammarMatcher:
    """A choice's grammar state after its committed tokens. Draft tokens are tried on it and rolled back."""

    def __init__(self, compiled: CompiledGrammar) -> None:
        self._compiled, self._budget = compiled, compiled.budget
        self._start = compiled.start
        self._matcher = self._start.deep_copy()
        self._tokens: list[int] = []
        self._failure: str | None = None
        self._takes_guesses = True
        self._budget.choices.add(self)

    @property
    def error(self) -> str | None:
        """Says why the grammar cannot go on, once the committed text has exceeded a limit."""
        return "its tokens take too long to check" if self._budget.exhausted else self._failure

    def follow(self, answer: Sequence[int]) -> None:
        """Advances past the tokens of the answer that have not been consumed yet."""
        if self.error or not (new := list(answer[len(self._tokens) :])):
            return
        self._budget.advance(self)
        if self._tokens:
            with self._budget.spending():
                self._matcher.consume_tokens(new)
        else:  # A resumed answer arrives all at once, and its time was charged before.
            self._matcher.consume_tokens(new)
        self._tokens += new
        if self._matcher.is_error():
            self._after((), LLMatcher.is_accepting)

    def mask(self, path: Sequence[int] = ()) -> bytes | None:
        """Returns the bitmask of the tokens that may follow the draft tokens `path`, or None if none may."""
        return self._after(path, LLMatcher.compute_bitmask)

    def forced(self, path: Sequence[int] = ()) -> list[int] | None:
        """Returns the tokens that the grammar forces after `path` (often none), or None at a dead end."""
        return self._after(path, LLMatcher.compute_ff_tokens)

    def allows(self, path: Sequence[int]) -> bool:
        """True if `path` may be drafted: the grammar accepts it, and this round has time for its mask."""
        if self.error or not (self._takes_guesses and self._budget.affords_guess()):
            return False
        with self._budget.spending():
            return self._matcher.validate_tokens(list(path)) == len(path)

    def _after(self, path: Sequence[int], read: Callable[[LLMatcher], T]) -> T | None:
        """Calls `read` after `path`. It retries once, since a draft or another choice may break the lexer."""
        if any(token in self._compiled.ends for token in path):
            return None
        for _ in range(2):
            if self.error:
                return None
            with self._budget.spending(on_mask=read is LLMatcher.compute_bitmask):
                result = self._read(path, read)
            if not self._matcher.is_error():
                return None if self.error else result
        self._compiled.note_failure(self._start)
        if path:  # A draft token must not fail the request, so only speculation stops.
            self._takes_guesses = False
        else:
            self._failure = self._matcher.get_error().partition("\n")[0]
        return None

    def _read(self, path: Sequence[int], read: Callable[[LLMatcher], T]) -> T | None:
        if self._matcher.is_error():
            self._compiled.note_failure(self._start)
            self._start = self._compiled.renewed()
            self._matcher = self._start.deep_copy()
            self._matcher.consume_tokens(self._tokens)
        taken = self._matcher.try_consume_tokens(list(path)) if path else 0
        result = read(self._matcher) if taken == len(path) else None
        if taken:
            self._matcher.rollback(taken)
        return result


class GrammarCompiler:
    """Compiles grammars for one vocabulary in a thread pool, and caches each while a matcher uses it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, ends: Collection[int]) -> None:
        self._ends = frozenset(token for token in ends if token < vocab_size)
        self._in_use: WeakValueDictionary[str, CompiledGrammar] = WeakValueDictionary()
        self._compiling: dict[str, Future[CompiledGrammar]] = {}
        self._compilers = ThreadPoolExecutor(_COMPILERS, "grammar")
        self._costly: WeakSet[MaskTimeBudget] = WeakSet()
        self._as_lark = functools.lru_cache(16)(self._convert)  # Each cached text has a bounded size.
        self._token_id = tokenizer.token_to_id
        self._refusal: str | None = None
        try:
            size = max(vocab_size, tokenizer.get_vocab_size())
            self._vocabulary = LLTokenizer(_for_fragments(tokenizer), size, sorted(self._ends) or None)
        except ValueError as error:
            self._refusal = f"This model's tokenizer does not support structured output: {error}"

    async def prepare(self, grammar: str) -> None:
        """Compiles a grammar without blocking the event loop, so that `matcher` then returns at once."""
        compiled = await asyncio.shield(asyncio.wrap_future(self.compiled(grammar)))
        asyncio.get_running_loop().call_later(_ADMIT_SECONDS, lambda _: None, compiled)

    def matcher(self, grammar: str) -> GrammarMatcher:
        return GrammarMatcher(self.compiled(grammar).result())

    def is_compiling(self, grammar: str) -> bool:
        return grammar in self._compiling

    def compiled(self, grammar: str) -> Future[CompiledGrammar]:
        """Returns the future of a grammar's compilation, which all the choices of a request share."""
        if future := self._compiling.get(grammar):
            return future
        if compiled := self._in_use.get(grammar):
            future = Future()
            future.set_result(compiled)
        else:
            future = self._compiling[grammar] = self._compilers.submit(self._begin, grammar)
            future.add_done_callback(lambda _: self._compiling.pop(grammar, None))
        return future

    def _begin(self, grammar: str) -> CompiledGrammar:
        if self._refusal:
            raise RequestError(self._refusal)
        lark = _NESTED.sub(lambda rule: f"{rule[1]}: {self._as_lark(rule[2])}", without_request_tag(grammar))
        compiled = CompiledGrammar(
            functools.partial(self._compile, lark), self._ends, MaskTimeBudget(self._costly)
        )
        self._in_use[grammar] = compiled
        return compiled

    def _compile(self, lark: str) -> LLMatcher:
        matcher = LLMatcher(self._vocabulary, lark, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # The first mask is the slowest, and reveals an unsatisfiable grammar.
        if matcher.is_error():
            cause = " ".join(matcher.get_error().partition("<non-verbose/>")[0].split())
            cause = "it allows no answer" if cause.startswith("NoExtension") else cause
            raise RequestError(f"The schema or pattern cannot be used: {cause[:1000]}")
        return matcher

    def _convert(self, quoted: str) -> str:
        lark = json.loads(quoted)
        try:
            lark = self._from_gbnf(lark) if gbnf.is_gbnf(lark) else lark
            # Validating the grammar alone keeps its own line numbers in errors, and catches a stray brace.
            error = LLMatcher.validate_grammar(f"{lark}\n", self._vocabulary)
        except ValueError as cause:
            error = str(cause)
        body = f"%lark {{\n{lark}\n}}"
        if error := error or self._rollback_error(body):
            raise RequestError(f"The grammar cannot be used: {' '.join(error.split())[:500]}")
        return body

    def _from_gbnf(self, grammar: str) -> str:
        try:
            return gbnf.to_lark(grammar, self._token_id, self._ends)
        except (ValueError, RecursionError) as error:
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise ValueError(f"it is read as GBNF, having no Lark rule named start: {cause}") from None

    def _rollback_error(self, body: str) -> str:
        """Returns an error if the grammar uses a Lark option that forbids rolling back draft tokens."""
        matcher = LLMatcher(self._vocabulary, f"start: <[0]> <[0]> rest\nrest: {body}", log_level=0)
        matcher.consume_token(0)
        matcher.rollback(1)
        error = matcher.get_error().partition("\n")[0]
        return error if "rollback" in error else ""


def _for_fragments(tokenizer: Tokenizer) -> str:
    """Serialises the tokenizer without its start-of-text rules, since forced text is tokenised in pieces."""
    if "\\A" not in repr(tokenizer.normalizer):
        return str(tokenizer.to_str())
    described = json.loads(tokenizer.to_str())
    steps = described["normalizer"].get("normalizers", [described["normalizer"]])
    steps = [step for step in steps if not step.get("pattern", {}).get("Regex", "").startswith("\\A")]
    return json.dumps(described | {"normalizer": {"type": "Sequence", "normalizers": steps}})
