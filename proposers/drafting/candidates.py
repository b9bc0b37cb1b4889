"""Turns a draft's logits into each node's top-k candidates, with the target's sampling rule and noise."""

from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from engine.grammar.matcher import GrammarCompiler, GrammarMatcher
from engine.messages import Ask, Budget
from engine.sampling.lease import SlotLease
from engine.sampling.logits_processors import SamplingRow
from engine.sampling.sampler import Sampler
from proposers.drafting import growth
from proposers.drafting.growth import DraftNode

_CHILDREN = 8
# A draft's top token matches the target's more often than its own softmax says.
_CONFIDENCE_TEMPERATURE = 0.8
_COMPILE_SECONDS = 0.02  # Drafting starts without a grammar that takes longer than this to compile.


class DraftRequest:
    """A request's committed tokens, sampling parameters and grammar, and the root of its draft tree."""

    def __init__(self, ask: Ask, grammars: GrammarCompiler | None) -> None:
        self.id, self.sampling, self.prompt_length = ask.id, ask.sampling, ask.prompt_length
        self.text = list(ask.tokens)
        self.lease = SlotLease()  # The sampler frees the slot when this request is forgotten.
        self.root = DraftNode(self.text[-1])
        self.budget = Budget(depth=0)
        self._compiling = None
        self._guide: GrammarMatcher | None = None
        if grammars and ask.sampling.grammar:
            begun = grammars.is_compiling(ask.sampling.grammar)  # If so, another choice has already waited.
            self._compiling = grammars.compiled(ask.sampling.grammar)
            wait([self._compiling], 0 if begun else _COMPILE_SECONDS)

    @property
    def matcher(self) -> GrammarMatcher | None:
        if not (self._compiling and self._compiling.done()) or self._compiling.exception():
            return None
        matcher = self._guide = self._guide or GrammarMatcher(self._compiling.result())
        matcher.follow(self.text[self.prompt_length :])
        return matcher

    def sampling_row(self, node: DraftNode) -> SamplingRow:
        path = node.path()
        # A grammar may finish compiling while passes are queued, and cannot follow their placeholders.
        matcher = self.matcher if self._compiling and min(path, default=0) >= 0 else None
        mask = matcher.mask(path) if matcher else None
        return SamplingRow(self.sampling, self.text, self.prompt_length, path, mask, 0, self.lease)


class CandidateBatch:
    """Collects the top-k candidates of expanded nodes, which stay on the device until `synchronize`."""

    def __init__(self, sampler: Sampler) -> None:
        self.tokens: torch.Tensor | None = None  # every candidate so far, [nodes * k]
        self._sampler = sampler
        self._rows: dict[DraftNode, int] = {}
        self._scores: list[torch.Tensor] = []

    def add(self, nodes: Sequence[tuple[DraftRequest, DraftNode]], logits: torch.Tensor) -> None:
        """Picks the candidates of `nodes` from `logits`, [nodes, vocab]."""
        if not nodes:
            return
        rows = [request.sampling_row(node) for request, node in nodes]
        tokens, scores = self._sampler.best(logits, rows, _CHILDREN, self.tokens)
        self.tokens = tokens.flatten() if self.tokens is None else torch.cat([self.tokens, tokens.flatten()])
        self._scores.append(scores)
        for _, node in nodes:
            self._rows[node] = len(self._rows)

    def placeholder(self, parent: DraftNode, rank: int, chance: float) -> DraftNode:
        """A child whose token is the complement of an index into `tokens`, for the device to look up."""
        node = parent.children[rank] = DraftNode(~(self._rows[parent] * _CHILDREN + rank), parent, rank)
        node.chance, node.depth = chance, parent.depth + 1
        return node

    def synchronize(self) -> None:
        """Waits for the device, then gives every node its candidates and every placeholder its token."""
        if self.tokens is None:
            return
        tokens, *scores = self._sampler.fetch([self.tokens, *self._scores])
        rows = tokens.reshape(len(self._rows), -1).tolist(), _confidences(np.concatenate(scores)).tolist()
        for node, candidates, confidences in zip(self._rows, *rows, strict=True):
            node.candidates, node.confidences = candidates, confidences
            for rank, child in node.children.items():
                child.token = candidates[rank]


def _confidences(scores: NDArray[np.float32]) -> NDArray[np.float32]:
    """A softmax over each row's top-k scores. A score that is not finite gets no confidence."""
    with np.errstate(invalid="ignore"):
        weights = np.exp((scores - scores[:, :1]) / _CONFIDENCE_TEMPERATURE)
        confidences: NDArray[np.float32] = np.fmax(weights / weights.sum(1, keepdims=True), 0)
    return confidences


def grow_by_path(
    requests: Sequence[DraftRequest],
    depth: int,
    logits_after: Callable[[Sequence[int], Sequence[int]], torch.Tensor],
    sampler: Sampler,
) -> None:
    """Grows whole trees level by level, with no further pass of the model.

    `logits_after` takes some nodes' places in a flattened [requests, depth], and their tokens.
    """
    _limit_budgets(requests, depth)
    first = {request: index * depth for index, request in enumerate(requests)}
    while nodes := [(r, node) for r in requests for node, _ in growth.frontier(r.root, r.budget)]:
        candidates, places = CandidateBatch(sampler), [first[r] + node.depth for r, node in nodes]
        candidates.add(nodes, logits_after(places, [node.token for _, node in nodes]))
        candidates.synchronize()


def _limit_budgets(requests: Sequence[DraftRequest], depth: int) -> None:
    for request in requests:
        request.budget = replace(request.budget, depth=min(request.budget.depth, depth), pass_price=0.0)


def grow_from_logits(requests: Sequence[DraftRequest], logits: torch.Tensor, sampler: Sampler) -> None:
    """Grows whole trees from [requests, depth, vocab] logits, which do not depend on the path."""
    depth = logits.shape[1]
    if any(request.matcher for request in requests):  # A grammar's mask does depend on the path.
        return grow_by_path(requests, depth, lambda places, _: logits.flatten(0, 1)[list(places)], sampler)
    _limit_budgets(requests, depth)
    rows = [
        SamplingRow(r.sampling, r.text, r.prompt_length, skipped=n, lease=r.lease)
        for r in requests
        for n in range(depth)
    ]
    tokens, scores = sampler.fetch(sampler.best(logits.flatten(0, 1), rows, _CHILDREN))
    levels = list(zip(tokens.tolist(), _confidences(scores).tolist(), strict=True))
    for index, request in enumerate(requests):
        while unexpanded := growth.frontier(request.root, request.budget):
            for node, _ in unexpanded:
                node.candidates, node.confidences = levels[index * depth + node.depth]
