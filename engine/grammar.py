"""Which tokens a grammar allows, through llguidance. No torch."""

import functools
import json
import re
import time
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from llguidance import LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark
from tokenizers import Tokenizer

from engine.errors import RequestError

T = TypeVar("T")

_STEP_SECONDS = 0.25  # of CPU time; a usual step takes a thousandth of that, and other streams wait for it
_NESTED = re.compile(r'(?m)^(\w+): %grammar (".*")$')


def nested(grammar: str) -> str:
    """A client's GBNF or Lark as the whole body of a rule. Converting it is slow, and left for compiling."""
    return f"%grammar {json.dumps(grammar)}"


class Guide:
    """A grammar after a request's committed tokens. Guesses are tried on top of them, and taken back."""

    def __init__(self, start: LLMatcher, ends: Collection[int]) -> None:
        self._start, self._ends = start, ends
        self._matcher = start.deep_copy()
        self._tokens: list[int] = []
        self._too_slow = False

    @property
    def error(self) -> str | None:
        """Set once the committed text has taken the grammar past its limits."""
        if self._too_slow:
            return f"one token takes more than {_STEP_SECONDS} s to check"
        return self._matcher.get_error().partition("\n")[0] if self._matcher.is_error() else None

    def follow(self, answer: Sequence[int]) -> None:
        new = list(answer[len(self._tokens) :])
        self._tokens += new
        self._matcher.consume_tokens(new)

    def mask(self, path: Sequence[int] = ()) -> bytes | None:
        """A bit for each token that may follow `path`. None if nothing can."""
        return self._after(path, LLMatcher.compute_bitmask)

    def forced(self, path: Sequence[int] = ()) -> list[int] | None:
        """The tokens that must follow `path`, which are often none. None if nothing can."""
        return self._after(path, LLMatcher.compute_ff_tokens)

    def allows(self, path: Sequence[int]) -> bool:
        return not self.error and self._matcher.validate_tokens(list(path)) == len(path)

    def _after(self, path: Sequence[int], read: Callable[[LLMatcher], T]) -> T | None:
        if self.error or any(token in self._ends for token in path):
            return None
        began = time.thread_time()
        taken = self._matcher.try_consume_tokens(list(path)) if path else 0
        result = read(self._matcher) if taken == len(path) else None
        if path and self._matcher.is_error():  # a guess must not be the end of the request
            self._matcher, result = self._start.deep_copy(), None
            self._matcher.consume_tokens(self._tokens)
        elif taken:
            self._matcher.rollback(taken)
        self._too_slow = time.thread_time() - began > _STEP_SECONDS
        return None if self.error else result


class Grammars:
    """Compiles grammars for one vocabulary. That can take a while, and is best done in a thread."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, ends: Collection[int]) -> None:
        self._ends = frozenset(token for token in ends if token < vocab_size)
        self._compiled = functools.lru_cache(64)(self._compile)
        self._vocabulary: LLTokenizer | None = None
        try:
            size = max(vocab_size, tokenizer.get_vocab_size())
            self._vocabulary = LLTokenizer(_for_fragments(tokenizer), size, sorted(self._ends) or None)
        except ValueError as error:
            self._refusal = f"This model's tokenizer does not support structured output: {error}"

    def guide(self, grammar: str) -> Guide:
        return Guide(self._compiled(grammar), self._ends)

    def _compile(self, grammar: str) -> LLMatcher:
        if self._vocabulary is None:
            raise RequestError(self._refusal)
        matcher = LLMatcher(self._vocabulary, _NESTED.sub(self._as_lark, grammar), log_level=0)
        matcher.compute_bitmask()  # the first is the slowest, and shows a grammar that allows nothing
        if matcher.is_error():
            cause = " ".join(matcher.get_error().partition("<state>")[0].split())
            cause = "it allows no answer" if cause.startswith("NoExtension") else cause
            raise RequestError(f"The schema or pattern cannot be used: {cause}")
        return matcher

    def _as_lark(self, rule: re.Match[str]) -> str:
        try:
            lark = any_to_lark(json.loads(rule[2]))
            # On its own first, so that an error has its own line numbers, and a stray brace is one.
            error = LLMatcher.validate_grammar(f"{lark}\n", self._vocabulary)
        except Exception as cause:  # the converter raises plain exceptions
            lark, error = "", f"it is read as GBNF, having no Lark rule named start: {cause}"
        body = f"%lark {{\n{lark}\n}}"
        if error := error or self._rollback_error(body):
            raise RequestError(f"The grammar cannot be used: {' '.join(error.split())[:500]}")
        return f"{rule[1]}: {body}"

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
