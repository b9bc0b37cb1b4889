"""The `ngram` method, also known as prompt lookup. It is the shortest example of a proposer."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from engine.contracts import Proposer
from engine.messages import Ask, Proposal
from engine.rounds.ngrams import NgramIndex
from engine.tree import Tree
from proposers.options import LookupOptions


class NgramOptions(LookupOptions):
    method: Literal["ngram"] = "ngram"
    prompt_lookup_min: int | None = Field(None, ge=1, le=32, strict=True)
    prompt_lookup_max: int | None = Field(None, ge=1, le=32, strict=True)

    @property
    def lengths(self) -> range:
        longest = self.prompt_lookup_max or max(4, self.prompt_lookup_min or 0)
        return range(self.prompt_lookup_min or min(2, longest), longest + 1)

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if not self.lengths:
            raise ValueError("prompt_lookup_min must not exceed prompt_lookup_max")
        return self

    def build(self) -> Proposer:
        return NgramProposer(self.lengths)


class NgramProposer(Proposer):
    """Proposes the tokens that followed a request's last n-gram when it last occurred in that request."""

    def __init__(self, lengths: range) -> None:
        self._lengths = lengths
        self._texts: dict[str, NgramIndex] = {}

    def propose(self, asks: Sequence[Ask]) -> Proposal:
        return Proposal({ask.id: self._continue(self._update_index(ask), ask.budget.depth) for ask in asks})

    def release(self, ids: Sequence[str]) -> None:
        for request_id in ids:
            self._texts.pop(request_id, None)

    def _update_index(self, ask: Ask) -> NgramIndex:
        if not ask.start:
            self._texts[ask.id] = NgramIndex(self._lengths, 1, ask.sampling.cache_salt)
        self._texts[ask.id].extend(ask.tokens)
        return self._texts[ask.id]

    def _continue(self, text: NgramIndex, depth: int) -> Tree:
        for length in reversed(self._lengths):
            for start in text.places(text.tokens, length):
                # A match near the end implies a cycle, which is continued to the full depth.
                period = len(text.tokens) - start
                tokens = [text.tokens[start + i % period] for i in range(depth)]
                return Tree.chain(tokens, map(match_confidence, range(length, length + depth)))
        return Tree()


def match_confidence(length: int) -> float:
    """A prior for the chance that a match of this length continues. The controller calibrates it."""
    return length / (length + 2.5)
