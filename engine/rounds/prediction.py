"""Predicted outputs: drafts from the text that a client expects, and realigns when the answer departs."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice

import numpy as np
from numpy.typing import NDArray

from engine.contracts import Proposer
from engine.messages import Ask, Proposal
from engine.requests.request import Request
from engine.tree import EMPTY, Tree

PREDICTION = "prediction"
_SURE_RUN = 12  # After this many matching tokens, no other position is searched for.
_BACKWARDS = 4  # A position that the answer has already passed counts as this many times further away.
_NEAR = 16  # A match within this many tokens of the last sure position gets a bonus.
_NEAR_RUN = 3  # That bonus counts as this many more matching tokens.
PAGE_TOKENS = 2048  # A search covers the pages near the current position, and the far pages in rotation.
FAR_PAGES = 16  # far pages searched per round, shared among its requests; each gets at least one


class PredictionCursor:
    """Tracks which position in a request's prediction its answer has reached."""

    def __init__(self, prediction: Sequence[int]) -> None:
        self._prediction, self._array = prediction, np.empty(len(prediction), np.int64)
        self._pages, self._copied = range(-(-len(prediction) // PAGE_TOKENS)), set[int]()
        self._turns = cycle(self._pages)
        self._answer: list[int] = []
        self._next = 0  # the position in the prediction of the next expected token
        self._run = 0  # how many tokens match just before `_next`
        self._left = 0  # the last position at which the answer surely matched

    def follow(self, tokens: Sequence[int], far_pages: int = FAR_PAGES) -> None:
        for token in tokens:
            self._answer.append(token)
            if self._next < len(self._prediction) and self._prediction[self._next] == token:
                self._next, self._run = self._next + 1, self._run + 1
                if self._run >= _SURE_RUN or self._run == len(self._answer):
                    self._left = self._next
            else:  # The token is taken as a substitution, unless the search finds a better position.
                self._next, self._run = self._next + 1, 0
        if self._run < min(_SURE_RUN, len(self._answer)):
            self._search(far_pages)

    def guess(self, depth: int) -> Tree:
        tokens = self._prediction[self._next : self._next + depth]
        run = self._run + _NEAR_RUN * (abs(self._next - self._left) <= _NEAR and self._run > 0)
        return Tree.chain(tokens, map(_confidence, range(run, run + len(tokens)))) if tokens else EMPTY

    def _search(self, far_pages: int) -> None:
        """Moves to the best match of the answer's last tokens, preferring long matches and near positions."""
        left = self._left // PAGE_TOKENS
        pages = {left - 1, left, left + 1, self._next // PAGE_TOKENS, *islice(self._turns, far_pages)}
        ends = np.concatenate([self._ends(page) for page in sorted(pages) if page in self._pages])
        best = -np.inf
        for run, token in enumerate(reversed(self._answer[-_SURE_RUN:]), 1):
            ends = ends[ends >= run]
            if not len(ends := ends[self._array[ends - run] == token]):
                break
            distances = np.where(ends >= self._left, ends - self._left, _BACKWARDS * (self._left - ends))
            if (worth := run - np.log2(1 + distances.min() / _NEAR) / 2) > best:
                best, self._next, self._run = worth, int(ends[distances.argmin()]), run

    def _ends(self, page: int) -> NDArray[np.intp]:
        """Returns the positions on this page that follow an occurrence of the answer's last token."""
        start, end = page * PAGE_TOKENS, (page + 1) * PAGE_TOKENS
        if page not in self._copied:
            self._copied.add(page)
            reach = slice(max(0, start - _SURE_RUN), end)
            self._array[reach] = self._prediction[reach]
        return np.flatnonzero(self._array[start:end] == self._answer[-1]) + start + 1


def _confidence(run: int) -> float:
    """Estimates the chance that a match of this length continues. The controller calibrates it."""
    return min(0.985, (run + 0.25) / (run + 1.25))


class PredictionProposer(Proposer):
    """The proposer, built into the router, that drafts from each request's `prediction`."""

    def __init__(self, requests: Mapping[str, Request]) -> None:
        self._requests, self._cursors = requests, dict[str, PredictionCursor]()

    def propose(self, asks: Sequence[Ask]) -> Proposal:
        for ask in asks:
            if not ask.start:
                self._cursors[ask.id] = PredictionCursor(self._requests[ask.id].prediction)
            answered = ask.tokens[max(0, ask.prompt_length - ask.start) :]
            self._cursors[ask.id].follow(answered, max(1, FAR_PAGES // len(asks)))
        return Proposal({ask.id: self._cursors[ask.id].guess(ask.budget.depth) for ask in asks})

    def release(self, ids: Sequence[str]) -> None:
        for request_id in ids:
            self._cursors.pop(request_id, None)
