"""Proposes from the text that a client expects, and finds its place again when the answer departs from it."""

from collections.abc import Mapping, Sequence

import numpy as np

from engine.contracts import Proposer
from engine.messages import Ask, Proposal
from engine.rounds.request import Request
from engine.tree import EMPTY, Tree

PREDICTION = "prediction"
_SURE_RUN = 12  # tokens in step, after which no other place is looked for
_BACKWARDS = 4  # how many times further a place counts if the answer has already passed it
_NEAR = 16  # tokens from where the answer left; a match within them counts as longer
_NEAR_RUN = 3  # by so many tokens


class Place:
    """Where an answer is in its prediction."""

    def __init__(self, prediction: Sequence[int]) -> None:
        self._prediction, self._array = prediction, np.array(prediction)
        self._answer: list[int] = []
        self._next = 0  # in the prediction
        self._run = 0  # tokens that match just before it
        self._left = 0  # where the answer was last surely in step

    def follow(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._answer.append(token)
            if self._next < len(self._prediction) and self._prediction[self._next] == token:
                self._next, self._run = self._next + 1, self._run + 1
                if self._run >= _SURE_RUN or self._run == len(self._answer):
                    self._left = self._next
            else:  # unless a better place is found, it took that token's place
                self._next, self._run = self._next + 1, 0
        if self._run < min(_SURE_RUN, len(self._answer)):
            self._search()

    def guess(self, depth: int) -> Tree:
        tokens = self._prediction[self._next : self._next + depth]
        run = self._run + _NEAR_RUN * (abs(self._next - self._left) <= _NEAR and self._run > 0)
        return Tree.chain(tokens, map(_confidence, range(run, run + len(tokens)))) if tokens else EMPTY

    def _search(self) -> None:
        """The longest match of the answer's ending wins, and the nearest of those that are as long."""
        ends, best = np.arange(1, len(self._array) + 1), -np.inf
        for run, token in enumerate(reversed(self._answer[-_SURE_RUN:]), 1):
            ends = ends[ends >= run]
            if not len(ends := ends[self._array[ends - run] == token]):
                break
            distances = np.where(ends >= self._left, ends - self._left, _BACKWARDS * (self._left - ends))
            if (worth := run - np.log2(1 + distances.min() / _NEAR) / 2) > best:
                best, self._next, self._run = worth, int(ends[distances.argmin()]), run


def _confidence(run: int) -> float:
    """A first guess at how often a run of this length goes on. The controller refines it."""
    return min(0.985, (run + 0.25) / (run + 1.25))


class Predictions(Proposer):
    def __init__(self, requests: Mapping[str, Request]) -> None:
        self._requests, self._places = requests, dict[str, Place]()

    def propose(self, asks: Sequence[Ask]) -> Proposal:
        for ask in asks:
            if not ask.start:
                self._places[ask.id] = Place(self._requests[ask.id].prediction)
            self._places[ask.id].follow(ask.tokens[max(0, ask.prompt_length - ask.start) :])
        return Proposal({ask.id: self._places[ask.id].guess(ask.budget.depth) for ask in asks})

    def release(self, ids: Sequence[str]) -> None:
        for request_id in ids:
            self._places.pop(request_id, None)
