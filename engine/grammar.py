"""Which tokens a grammar allows, through llguidance. No torch.

The copies of a matcher share one lexer, even those that `deep_copy` makes. That lexer only grows, and once
it passes a limit it fails for all of them. So each request compiles its own, which ends with the request.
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

from engine import gbnf
from engine.allowance import Allowance
from engine.errors import RequestError

T = TypeVar("T")

# An object needs four items for each optional property. The limit on a step's items is what bounds the work.
_LIMITS = LLParserLimits(max_items_in_row=LLParserLimits().step_max_items, verbose_errors=False)
_RENEW_SECONDS = 0.1  # of CPU time; a grammar that took longer is not compiled again within a round
_ADMIT_SECONDS = 1.0  # for which a prepared grammar waits for its request
_COMPILERS = 8
_NESTED = re.compile(r'(?m)^(\w+): %grammar (".*")$')
_OWNER = re.compile(r"\A# [0-9a-f]{32}\n")


def nested(grammar: str) -> str:
    """A client's GBNF or Lark as the whole body of a rule. Converting it is slow, and left for compiling."""
    return f"%grammar {json.dumps(grammar)}"


def owned(grammar: str) -> str:
    """Marks a grammar as one request's. Only guides of the very same text share state and an allowance."""
    return f"# {uuid.uuid4().hex}\n{grammar}"


def unowned(grammar: str) -> str:
    return _OWNER.sub("", grammar)


class Compiled:
    """One request's grammar, which its choices share."""

    def __init__(self, compile: Callable[[], LLMatcher], ends: Collection[int], allowance: Allowance) -> None:
        self.ends, self.allowance, self._compile = ends, allowance, compile
        began = time.thread_time()
        self.start, self._failed = compile(), False
        self._renewable = time.thread_time() - began <= _RENEW_SECONDS

    def distrust(self, start: LLMatcher) -> None:
        """A copy of this start has failed, and may have taken the lexer with it."""
        self._failed |= start is self.start

    def renewed(self) -> LLMatcher:
        """A start of which no copy has failed, if that can be had quickly."""
        if self._failed and self._renewable:
            self.start, self._failed = self._compile(), False
        return self.start


class Guide:
    """A grammar after a choice's committed tokens. Guesses are tried on top of them, and taken back."""

    def __init__(self, compiled: Compiled) -> None:
        self._compiled, self._allowance = compiled, compiled.allowance
        self._start = compiled.start
        self._matcher = self._start.deep_copy()
        self._tokens: list[int] = []
        self._failure: str | None = None
        self._takes_guesses = True
        self._allowance.choices.add(self)

    @property
    def error(self) -> str | None:
        """Set once the committed text has taken the grammar past its limits."""
        return "its tokens take too long to check" if self._allowance.exhausted else self._failure

    def follow(self, answer: Sequence[int]) -> None:
        if self.error or not (new := list(answer[len(self._tokens) :])):
            return
        self._allowance.advance(self)
        if self._tokens:
            with self._allowance.spending():
                self._matcher.consume_tokens(new)
        else:  # a resumed answer comes whole, and has been paid for
            self._matcher.consume_tokens(new)
        self._tokens += new
        if self._matcher.is_error():
            self._after((), LLMatcher.is_accepting)

    def mask(self, path: Sequence[int] = ()) -> bytes | None:
        """A bit for each token that may follow `path`. None if nothing can."""
        return self._after(path, LLMatcher.compute_bitmask)

    def forced(self, path: Sequence[int] = ()) -> list[int] | None:
        """The tokens that must follow `path`, which are often none. None if nothing can."""
        return self._after(path, LLMatcher.compute_ff_tokens)

    def allows(self, path: Sequence[int]) -> bool:
        """Whether `path` may be guessed: it is valid, and this round has time for its mask."""
        if self.error or not (self._takes_guesses and self._allowance.affords_guess()):
            return False
        with self._allowance.spending():
            return self._matcher.validate_tokens(list(path)) == len(path)

    def _after(self, path: Sequence[int], read: Callable[[LLMatcher], T]) -> T | None:
        """Tries twice, since a guess or another choice may be what broke the lexer."""
        if any(token in self._compiled.ends for token in path):
            return None
        for _ in range(2):
            if self.error:
                return None
            with self._allowance.spending(on_mask=read is LLMatcher.compute_bitmask):
                result = self._read(path, read)
            if not self._matcher.is_error():
                return None if self.error else result
        self._compiled.distrust(self._start)
        if path:  # a guess must not be the end of the request
            self._takes_guesses = False
        else:
            self._failure = self._matcher.get_error().partition("\n")[0]
        return None

    def _read(self, path: Sequence[int], read: Callable[[LLMatcher], T]) -> T | None:
        if self._matcher.is_error():
            self._compiled.distrust(self._start)
            self._start = self._compiled.renewed()
            self._matcher = self._start.deep_copy()
            self._matcher.consume_tokens(self._tokens)
        taken = self._matcher.try_consume_tokens(list(path)) if path else 0
        result = read(self._matcher) if taken == len(path) else None
        if taken:
            self._matcher.rollback(taken)
        return result


class Grammars:
    """Compiles grammars for one vocabulary, in threads, and keeps each for as long as it has a guide."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, ends: Collection[int]) -> None:
        self._ends = frozenset(token for token in ends if token < vocab_size)
        self._in_use: WeakValueDictionary[str, Compiled] = WeakValueDictionary()
        self._compiling: dict[str, Future[Compiled]] = {}
        self._compilers = ThreadPoolExecutor(_COMPILERS, "grammar")
        self._costly: WeakSet[Allowance] = WeakSet()
        self._as_lark = functools.lru_cache(16)(self._convert)  # texts, each of a bounded size
        self._token_id = tokenizer.token_to_id
        self._vocabulary: LLTokenizer | None = None
        try:
            size = max(vocab_size, tokenizer.get_vocab_size())
            self._vocabulary = LLTokenizer(_for_fragments(tokenizer), size, sorted(self._ends) or None)
        except ValueError as error:
            self._refusal = f"This model's tokenizer does not support structured output: {error}"

    async def prepare(self, grammar: str) -> None:
        """Waits without holding a thread, so that `guide` need not wait at all."""
        compiled = await asyncio.shield(asyncio.wrap_future(self.compiled(grammar)))
        asyncio.get_running_loop().call_later(_ADMIT_SECONDS, lambda _: None, compiled)

    def guide(self, grammar: str) -> Guide:
        return Guide(self.compiled(grammar).result())

    def is_compiling(self, grammar: str) -> bool:
        return grammar in self._compiling

    def compiled(self, grammar: str) -> Future[Compiled]:
        """All the choices of a request wait for one compilation."""
        if future := self._compiling.get(grammar):
            return future
        if compiled := self._in_use.get(grammar):
            future = Future()
            future.set_result(compiled)
        else:
            future = self._compiling[grammar] = self._compilers.submit(self._begin, grammar)
            future.add_done_callback(lambda _: self._compiling.pop(grammar, None))
        return future

    def _begin(self, grammar: str) -> Compiled:
        lark = _NESTED.sub(lambda rule: f"{rule[1]}: {self._as_lark(rule[2])}", unowned(grammar))
        compiled = Compiled(functools.partial(self._compile, lark), self._ends, Allowance(self._costly))
        self._in_use[grammar] = compiled
        return compiled

    def _compile(self, lark: str) -> LLMatcher:
        if self._vocabulary is None:
            raise RequestError(self._refusal)
        matcher = LLMatcher(self._vocabulary, lark, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # the first is the slowest, and shows a grammar that allows nothing
        if matcher.is_error():
            cause = " ".join(matcher.get_error().partition("<non-verbose/>")[0].split())
            cause = "it allows no answer" if cause.startswith("NoExtension") else cause
            raise RequestError(f"The schema or pattern cannot be used: {cause[:1000]}")
        return matcher

    def _convert(self, quoted: str) -> str:
        if self._vocabulary is None:
            raise RequestError(self._refusal)
        lark = json.loads(quoted)
        try:
            lark = self._from_gbnf(lark) if gbnf.is_gbnf(lark) else lark
            # On its own first, so that an error has its own line numbers, and a stray brace is one.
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
        """Guesses must be taken back, which some of Lark's options rule out."""
        assert self._vocabulary
        matcher = LLMatcher(self._vocabulary, f"start: <[0]> <[0]> rest\nrest: {body}", log_level=0)
        matcher.consume_token(0)
        matcher.rollback(1)
        error = matcher.get_error().partition("\n")[0]
        return error if "rollback" in error else ""


def _for_fragments(tokenizer: Tokenizer) -> str:
    """Forced text is tokenised piece by piece, so SentencePiece's rules for a text's start must not apply."""
    if "\\A" not in repr(tokenizer.normalizer):
        return str(tokenizer.to_str())
    described = json.loads(tokenizer.to_str())
    steps = described["normalizer"].get("normalizers", [described["normalizer"]])
    steps = [step for step in steps if not step.get("pattern", {}).get("Regex", "").startswith("\\A")]
    return json.dumps(described | {"normalizer": {"type": "Sequence", "normalizers": steps}})
