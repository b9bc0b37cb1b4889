"""The `suffix` method: suffix decoding over a request's own tokens and, optionally, earlier responses."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Literal

from pydantic import Field

from engine.contracts import Proposer
from engine.messages import Ask, Budget, Proposal
from engine.rounds.ngrams import NgramIndex
from engine.tree import ROOT, Tree
from proposers.ngram import match_confidence
from proposers.options import LookupOptions

# These three bound the work per token, however long or repetitive the text is.
_KEY_LENGTHS = (8, 3, 1)
_MATCHES_PER_KEY = 4
_LONGEST_MATCH = 32
_BOUNDARY = -1  # separates the responses in a corpus
HISTORY_TOKENS = 256  # how many tokens of earlier responses a round indexes, plus a few for each request


class SuffixOptions(LookupOptions):
    method: Literal["suffix"] = "suffix"
    # Off by default: earlier responses belong to other users, and timing would reveal a match with them.
    max_cached_tokens: int = Field(0, ge=0, strict=True)

    def build(self) -> Proposer:
        return SuffixProposer(self.max_cached_tokens)


class Corpus(NgramIndex):
    def __init__(self, salt: str = "") -> None:
        super().__init__(_KEY_LENGTHS, _MATCHES_PER_KEY, salt)

    def matches(self, text: list[int]) -> Iterator[tuple[int, int]]:
        """Yields (index, length) wherever the `length` tokens before `index` equal the end of `text`."""
        for place in {place for length in _KEY_LENGTHS for place in self.places(text, length)}:
            length, limit = 0, min(place, len(text), _LONGEST_MATCH)
            while length < limit and self.tokens[place - 1 - length] == text[-1 - length]:
                length += 1
            if length:
                yield place, length


Match = tuple[list[int], int]  # the tokens that followed, and the length of the match


class SuffixProposer(Proposer):
    """Proposes a tree of the tokens that followed the longest earlier matches of a request's suffix."""

    def __init__(self, max_cached_tokens: int = 0) -> None:
        self._texts: dict[str, tuple[Corpus, int]] = {}  # each request's tokens and its prompt length
        self._half = max_cached_tokens // 2
        self.history = [Corpus(), Corpus()]  # When the newer corpus is full, the older is dropped whole.
        self._dropped: list[Corpus] = []  # dropped corpora, which are freed a little in each round

    def propose(self, asks: Sequence[Ask]) -> Proposal:
        trees = {}
        if self._half:
            self._index_history(HISTORY_TOKENS + 4 * len(asks))
        for ask in asks:
            if not ask.start:
                self._texts[ask.id] = (Corpus(ask.sampling.cache_salt), ask.prompt_length)
            text, _ = self._texts[ask.id]
            text.extend(ask.tokens)
            trees[ask.id] = _grow(list(self._matches(text, ask.budget.depth)), ask.budget)
        return Proposal(trees)

    def release(self, ids: Sequence[str]) -> None:
        for text, prompt_length in (self._texts.pop(i) for i in ids if i in self._texts):
            if self._half > 1 and len(text.tokens) > prompt_length:
                response = [*text.tokens[prompt_length:][: self._half - 1], _BOUNDARY]
                if len(self.history[1].tokens) + len(response) > self._half:
                    self._dropped += [self.history[0]] if self.history[0].indexed else []
                    self.history = [self.history[1], Corpus()]
                self.history[1].tokens += response

    def _index_history(self, tokens: int) -> None:
        """Indexes up to `tokens` tokens of history, and frees dropped entries faster than it adds any."""
        if self._dropped and not self._dropped[-1].forget(2 * len(_KEY_LENGTHS) * tokens):
            self._dropped.pop()
        for corpus in reversed(self.history):
            tokens -= corpus.catch_up(tokens)

    def _matches(self, text: Corpus, depth: int) -> Iterator[Match]:
        for place, length in text.matches(text.tokens):
            after = text.tokens[place : place + depth]
            yield (after * depth)[:depth], length  # A match that reaches the end of the text repeats.
        for corpus in self.history if self._half else ():
            for place, length in corpus.matches(text.tokens):
                after = [*corpus.tokens[place : place + depth], _BOUNDARY]
                yield after[: after.index(_BOUNDARY)], length


def _grow(matches: list[Match], budget: Budget) -> Tree:
    """Builds a tree best first. Matches vote for each next token, and longer matches have more weight."""
    tokens: list[int] = []
    parents: list[int] = []
    confidences: list[float] = []
    heap: list[tuple[float, int, int, int, float, int, list[Match]]] = []
    order = count()

    def push_children(parent: int, chance: float, depth: int, voters: list[Match]) -> None:
        by_token: defaultdict[int, list[Match]] = defaultdict(list)
        for match in voters:
            if depth < len(match[0]):
                by_token[match[0][depth]].append(match)
        votes = {token: sum(length**2 for _, length in group) for token, group in by_token.items()}
        for token in sorted(votes, key=votes.__getitem__, reverse=True)[: 3 if budget.branching else 1]:
            longest = max(length for _, length in by_token[token])
            confidence = match_confidence(longest + depth) * votes[token] / sum(votes.values())
            entry = -chance * confidence, next(order), token, parent, confidence, depth + 1, by_token[token]
            heapq.heappush(heap, entry)

    push_children(ROOT, 1.0, 0, matches)
    while heap and len(tokens) < (len(budget.prices) or budget.depth):
        negated, _, token, parent, confidence, depth, voters = heapq.heappop(heap)
        # The threshold is half the price, since agreement from another proposer may make a node pay.
        if budget.prices and tokens and -negated * budget.trust < budget.prices[len(tokens)] / 2:
            break
        tokens.append(token)
        parents.append(parent)
        confidences.append(confidence)
        push_children(len(tokens) - 1, -negated, depth, voters)
    return Tree(tuple(tokens), tuple(parents), tuple(confidences))
